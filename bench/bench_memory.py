"""The peak memory of training, beyond the weights and inputs, against `nn.LSTM`'s."""

import ctypes
import multiprocessing
import re
from pathlib import Path

import pytest

from bench.harness import Contender, Row, Shape, Table, passes, peers, shapes
from bench.harness.report import Report

TABLE = Table("memory", "Peak memory of forward and backward", worst=1.0, ratio="cost", unit="B")


def status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def peak_growth(name: str, shape: Shape) -> int:
    """How far the resident set rises over three steps. It needs a fresh process."""

    def contender(shape: Shape) -> Contender:
        problem = peers.Problem(shape)
        if name == "fused-lstm":
            return passes.fused(problem, "training")
        return list(passes.pytorch(problem, "training"))[-1]

    contender(shapes.named("4x4x16x16x2x2")).call()  # Loads the code, which is not to be counted.
    step = contender(shape).call
    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    before = status("VmRSS")
    for _ in range(3):
        step()
    return status("VmHWM") - before


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_peak(report: Report, shape: Shape) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.harness.passes"])
    row = Row(shape.name)
    for name in ("fused-lstm", "nn.LSTM"):
        with context.Pool(1) as process:
            row.values[name] = process.apply(peak_growth, (name, shape))
    report.add(TABLE, row)
