"""What a call costs beyond its arithmetic: time, and allocations."""

import ctypes
import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np
import pytest

import fused_lstm as fl
from bench.harness import Compare, Contender, Row, Shape, Table, compiler, peers, shapes
from bench.harness.report import Report

TIME = Table("overhead", "A call on one unit for one step (goal for the first: 2 µs)", ratio=None)
ALLOCATIONS = Table("allocations", "For each packed call with out= (goal: 0)", ratio=None, unit="")


@pytest.mark.parametrize("case", ["packed, out=", "packed", "unpacked", "slots", "tokens"])
def bench_empty_call(compare: Compare, case: str) -> None:
    problem = peers.Problem(shapes.named("1x1x1x1x1x1"))
    x, packed, state, out = problem.x, problem.packed, problem.state, problem.results()[0]
    slots, tokens = np.zeros(1, np.int64), fl.Tokens(np.zeros((1, 1), np.int64), x[0])
    calls: dict[str, Any] = {
        "packed, out=": lambda: fl.fused_lstm(x, packed, state, out=out),
        "packed": lambda: fl.fused_lstm(x, packed, state),
        "unpacked": lambda: fl.fused_lstm(x, problem.weights, state),
        "slots": lambda: fl.fused_lstm(x, packed, state, slots=slots),
        "tokens": lambda: fl.fused_lstm(tokens, packed, state),
    }
    compare(TIME, case, Contender("fused-lstm", calls[case]), [])


@pytest.fixture(scope="module")
def counted(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Executor]:
    """A process whose allocations are counted."""
    library = compiler.shared_library("allocations", tmp_path_factory.mktemp("allocations"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(library))
            process.submit(int).result()  # Starts it.
        yield process


def count_allocations(shape: Shape) -> dict[str, float]:
    """Page faults show memory that was mapped without the allocator."""
    call, counter, calls = (
        peers.packed(peers.Problem(shape)).call,
        ctypes.CDLL(None).allocations,
        10,
    )
    # The first calls start the threads, measure how they meet, and size their scratch memory.
    for _ in range(3 + int(2e9 / shape.flops)):
        call()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    before = counter()
    for _ in range(calls):
        call()
    allocations = counter() - before
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    return {"allocations": allocations / calls, "page faults": faults / calls}


def bench_allocations(report: Report, counted: Executor, shape: Shape) -> None:
    report.add(ALLOCATIONS, Row(shape.name, counted.submit(count_allocations, shape).result()))
