"""A call that has to share the cores, against the same call on one thread in the same conditions.

Contention shows as rare long stalls, which a median would hide, so these tables give means.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pytest

from bench.harness import Compare, Contender, Row, Shape, Table, peers
from bench.harness.report import Report

pytestmark = pytest.mark.shapes(keep=lambda shape: shape.flops < 1e10)

NUMPY = Table("contention-numpy", "Alternating with NumPy products", worst=1.3, ratio="cost")
PROCESS = Table("contention-process", "Beside a busy process", worst=1.3, ratio="cost")
TURN = 0.06  # Seconds: several of the scheduler's time slices.


def contended(compare: Compare, shape: Shape, between: Callable[[], object]) -> Row:
    """Times each call apart from what runs between them."""
    call = peers.packed(peers.Problem(shape)).call
    call()
    times: dict[str, list[float]] = {"fused-lstm": [], "one thread": []}

    def timed(samples: list[float]) -> Callable[[], None]:
        def step() -> None:
            between()
            started = time.perf_counter()
            call()
            samples.append(time.perf_counter() - started)

        return step

    subject, alone = (Contender(name, timed(samples)) for name, samples in times.items())
    replace(compare, turn=max(compare.turn, TURN)).race(subject, [replace(alone, threads=1)])
    return Row(shape.name, {name: statistics.fmean(samples) for name, samples in times.items()})


def bench_numpy(compare: Compare, report: Report, shape: Shape) -> None:
    matrix = np.ones((384, 384), np.float32)  # Large enough for BLAS to use its threads.
    report.add(NUMPY, contended(compare, shape, lambda: matrix @ matrix))


def bench_process(compare: Compare, report: Report, shape: Shape) -> None:
    # It stops by itself if this process is killed.
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
        try:
            report.add(PROCESS, contended(compare, shape, lambda: None))
        finally:
            neighbour.kill()
