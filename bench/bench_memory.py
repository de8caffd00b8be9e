"""The peak memory of training, beyond the weights and inputs, against `nn.LSTM`'s."""

import ctypes
import multiprocessing
import re
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.harness import Contender, Row, Shape, Table, passes, peers, shapes
from bench.harness.report import Report
from fused_lstm.torch import convert

VJP = Table("memory", "Peak memory of forward and backward", worst=1.0, ratio="cost", unit="B")
MODULE = Table("memory-module", "The same through the module", worst=1.0, ratio="cost", unit="B")


def status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def converted(module: torch.nn.LSTM, x: torch.Tensor, state: Any) -> torch.Tensor:
    return passes.stock(convert(module), x, state)


def peak_growth(name: str, shape: Shape) -> int:
    """How far the resident set rises over three steps. It needs a fresh process."""

    def contender(shape: Shape) -> Contender:
        problem = peers.Problem(shape)
        if name == "fused_lstm_vjp":
            return passes.fused(problem, "training")
        forward = passes.stock if name == "nn.LSTM" else converted
        return list(passes.pytorch(problem, "training", forward=forward))[-1]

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
    context.set_forkserver_preload(["bench.harness.passes", "fused_lstm.torch"])

    def measured(name: str) -> int:
        with context.Pool(1) as process:
            return process.apply(peak_growth, (name, shape))

    stock = measured("nn.LSTM")
    for table, name in [(VJP, "fused_lstm_vjp"), (MODULE, "fused_lstm.torch.LSTM")]:
        report.add(table, Row(shape.name, {name: measured(name), "nn.LSTM": stock}))
