"""Results: printed as Markdown tables, and saved as JSON."""

import json
import platform
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal

from cpuinfo import get_cpu_info
from tabulate import tabulate

import fused_lstm as fl
from bench.harness import probe, threads

RESULTS = Path(__file__).parents[1] / "results"
_LIBRARIES = ("fused-lstm", "jax", "keras", "numpy", "onnxruntime", "openvino", "torch")


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its JSON file."""
    title: str
    mean: float | None = None
    """The goal for the geometric mean of the ratios."""
    worst: float | None = None
    """The goal for the worst ratio."""
    ratio: Literal["speed-up", "cost", "dearest"] | None = "speed-up"
    """Best peer over subject; subject over best peer; or worst peer over subject."""
    unit: Literal["s", "B", ""] = "s"
    format: str = "float32"
    """Whose peak the rate is compared with."""


@dataclass
class Row:
    case: str
    values: dict[str, float] = field(default_factory=dict)
    """Seconds or bytes for each contender. The first is the subject, the others are its peers."""
    settings: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    flops: float | None = None
    floor: dict[str, float] = field(default_factory=dict)
    """Seconds for each term of the floor model."""

    @property
    def value(self) -> float:
        return next(iter(self.values.values()))

    @property
    def less_accurate(self) -> bool:
        subject, *peers = self.errors.values()
        return any(peer < subject for peer in peers)

    def ratio(self, table: Table) -> float | None:
        subject, *peers = self.values.values()
        if not peers or table.ratio is None:
            return None
        if table.ratio == "dearest":
            return max(peers) / subject
        return min(peers) / subject if table.ratio == "speed-up" else subject / min(peers)


class Report:
    """The tables of one run."""

    def __init__(self) -> None:
        self.tables: dict[Table, list[Row]] = {}

    def add(self, table: Table, row: Row) -> None:
        self.tables.setdefault(table, []).append(row)

    def lines(self, details: bool) -> Iterator[str]:
        """With `details`, each peer's best setting and each contender's error too."""
        for table, rows in self.tables.items():
            peak = _peak(table, rows)
            yield ""
            yield table.title + (f" (peak {peak / 1e9:.0f} GFLOP/s)" if peak else "")
            yield ""
            yield _markdown([_cells(table, row, peak) for row in rows])
            if summary := _summary(table, rows):
                yield f"\n{summary}"
            if any(row.errors for row in rows) and (details or table.format != "float32"):
                yield "\nRelative error\n"
                yield _markdown([{"": row.case} | _formatted(row.errors, ".1e") for row in rows])
                if table.format != "float32":
                    worse = ", ".join(row.case for row in rows if row.less_accurate) or "none"
                    yield f"\nShapes on which a peer is more accurate: {worse}."
            if any(row.settings for row in rows) and details:
                yield "\nBest settings\n"
                yield _markdown([{"": row.case} | row.settings for row in rows])

    def save(self, directory: Path, command: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        context = {"command": command, "machine": _machine()}
        for table, rows in self.tables.items():
            content = {
                "table": asdict(table),
                "peak": _peak(table, rows),
                "rows": [asdict(row) for row in rows],
            }
            text = json.dumps(context | content, indent=1)
            (directory / f"{table.name}.json").write_text(text + "\n")


def _peak(table: Table, rows: list[Row]) -> float | None:
    return probe.product_rate(table.format) if any(row.flops for row in rows) else None


def _cells(table: Table, row: Row, peak: float | None) -> dict[str, str]:
    cells = {"": row.case} | {name: _amount(v, table.unit) for name, v in row.values.items()}
    if table.ratio == "dearest":
        cells |= {name: f"{value / row.value:.2f}" for name, value in [*row.values.items()][1:]}
    if row.flops and peak:
        rate = row.flops / row.value
        cells |= {"GFLOP/s": f"{rate / 1e9:.1f}", "of peak": f"{rate / peak:.0%}"}
    if table.ratio and (ratio := row.ratio(table)) is not None:
        cells[table.ratio] = f"{ratio:.2f}"
    if row.floor:
        cells |= {term: _amount(seconds, "s") for term, seconds in row.floor.items()}
        cells["floor / time"] = f"{max(row.floor.values()) / row.value:.2f}"
    return cells


def _summary(table: Table, rows: list[Row]) -> str:
    ratios = {row.case: ratio for row in rows if (ratio := row.ratio(table)) is not None}
    if not ratios:
        return ""
    sign = 1 if table.ratio == "speed-up" else -1

    def judged(ratio: float, goal: float | None) -> str:
        if goal is None:
            return f"{ratio:.2f}"
        return f"{ratio:.2f} (goal {goal:.3g}: {'met' if sign * (ratio - goal) >= 0 else 'MISSED'})"

    worst = min(ratios, key=lambda case: sign * ratios[case])
    mean = judged(statistics.geometric_mean(ratios.values()), table.mean)
    return f"Geometric mean {mean}. Worst: {worst}, {judged(ratios[worst], table.worst)}."


def _amount(value: float, unit: str) -> str:
    if not unit:
        return f"{value:.5g}"
    if unit == "B":
        return f"{value / 2**20:.2f} MiB"
    scale, name = (1e6, "µs") if value < 0.9995e-3 else (1e3, "ms") if value < 0.9995 else (1, "s")
    return f"{value * scale:.3g} {name}"


def _formatted(values: dict[str, float], specification: str) -> dict[str, str]:
    return {name: format(value, specification) for name, value in values.items()}


def _markdown(rows: list[dict[str, str]]) -> str:
    return str(tabulate(rows, "keys", "github", disable_numparse=True, stralign="right"))


def _machine() -> dict[str, Any]:
    cpu = get_cpu_info()
    installed = {package.name.lower(): package.version for package in distributions()}
    return {
        "cpu": f"{cpu.get('brand_raw', platform.machine())}, family {cpu.get('family')}",
        "threads": threads.DEFAULT,
        "isa": fl.info().isa,
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed},
    }
