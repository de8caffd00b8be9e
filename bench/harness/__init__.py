"""What the suites share. A suite describes contenders; the `compare` fixture races them."""

from bench.harness.race import Compare, Contender
from bench.harness.report import Row, Table
from bench.harness.shapes import Shape

__all__ = ["Compare", "Contender", "Row", "Shape", "Table"]
