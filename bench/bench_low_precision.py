"""The bfloat16, int8 and float16 packs: their speed, and their error beside their peers'."""

from dataclasses import replace

import pytest

from bench.harness import Compare, Contender, Row, Shape, Table, floor, peers
from bench.harness.race import relative_error

BFLOAT16 = Table("inference-bfloat16", 'pack("bfloat16")', mean=2.0, worst=1.1, format="bfloat16")
INT8 = Table("inference-int8", 'pack("int8")', mean=2.0, worst=1.1, format="int8")
FLOAT16 = Table("inference-float16", 'pack("float16")', format="float16")


def race(compare: Compare, table: Table, problem: peers.Problem, others: list[Contender]) -> Row:
    shape, subject = problem.shape, peers.packed(problem, table.format)
    row = compare(
        table,
        shape.name,
        subject,
        others,
        expected=problem.expected,
        tolerance=0.1,  # Only to catch a wrong result: the table gives the errors.
        flops=shape.flops,
    )
    row.floor = floor.inference(shape, table.format)
    return row


def bench_bfloat16(compare: Compare, shape: Shape, pytestconfig: pytest.Config) -> None:
    problem = peers.Problem(shape)
    libraries = () if pytestconfig.option.alone else (peers.pytorch, peers.open_vino)
    others = [contender for library in libraries for contender in library(problem, "bfloat16")]
    race(compare, BFLOAT16, problem, others)


def bench_int8(compare: Compare, shape: Shape, pytestconfig: pytest.Config) -> None:
    problem = peers.Problem(shape)
    others = [] if pytestconfig.option.alone else list(peers.onnx_runtime(problem, "int8"))
    race(compare, INT8, problem, others)


def bench_half(compare: Compare, shape: Shape, pytestconfig: pytest.Config) -> None:
    """No peer is fast in float16 on most CPUs, so PyTorch gives only the error to beat."""
    problem = peers.Problem(shape)
    row = race(compare, FLOAT16, problem, [replace(peers.packed(problem), name="float32 pack")])
    del row.errors["float32 pack"]
    if not pytestconfig.option.alone:
        *_, pytorch = peers.pytorch(problem, "float16")
        row.errors["PyTorch"] = relative_error(pytorch.result(), problem.expected)
