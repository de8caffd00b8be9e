"""How memory grows with the size of a call, and that it does not with the number of calls."""

import contextlib
import threading
import time

import numpy as np
import pytest
from cases import Case, ones
from devices import Device
from processes import MIB, call_in_process, isolated, status
from tester import put

import fused_lstm as fl
from fused_lstm import _cpu


def print_peak_growth(steps, batch, train=False, tokens=False):
    """Of the resident memory during one call, in a process that has run a smaller one."""
    weights = fl.Weights.random(4, 16, 2, seed=0)

    def call(steps, batch):
        x = fl.Tokens(ones(steps, batch, dtype=np.int32), ones(2, 4)) if tokens else None
        x = x or ones(steps, batch, 4)
        if not train:
            return fl.fused_lstm(x, weights, lengths=np.full(batch, steps), output="last")
        y, backward = fl.fused_lstm_vjp(x, weights)
        return backward(y)

    call(10, 2)
    before = status("VmHWM")
    call(steps, batch)
    print(status("VmHWM") - before)


def peak_growth(**arguments):
    return int(call_in_process(print_peak_growth, arguments))


@pytest.mark.parametrize("tokens", [False, True])
def test_the_last_output_takes_no_more_memory_at_a_million_steps_than_at_a_thousand(tokens):
    """The margin is an allocator's noise: one byte per step and row would be twice as much."""
    short, long = (peak_growth(steps=n, batch=2, tokens=tokens) for n in (1000, 10**6))
    assert long <= short + MIB


def test_training_memory_grows_in_proportion():
    base = peak_growth(steps=500, batch=20, train=True)
    assert peak_growth(steps=5000, batch=20, train=True) <= 11 * base
    assert peak_growth(steps=500, batch=200, train=True) <= 11 * base


@isolated()
def test_freed_results_wait_for_reuse_until_they_are_released():
    weights = fl.Weights.random(1, 64, seed=0)
    kept = fl.fused_lstm(ones(100, 64, 1), weights)
    expected, before = kept.copy(), status("VmRSS")
    for steps in [*range(100, 1001, 100), *range(1000, 0, -100)]:
        fl.fused_lstm(-ones(steps, 64, 1), weights)
    largest = 10 * kept.nbytes
    assert status("VmHWM") <= before + largest + 6 * MIB

    fl.fused_lstm(ones(1000, 64, 1), weights)
    fl.release_memory()
    assert status("VmRSS") <= before + 6 * MIB
    np.testing.assert_array_equal(kept, expected)


@contextlib.contextmanager
def flat_memory_and_threads():
    memory, threads = status("VmRSS"), status("Threads")
    yield
    assert status("VmRSS") <= memory + 4 * MIB
    # Nobody joins the last teams, so on a busy machine they may not have had their turn to leave.
    deadline = time.monotonic() + 30
    while status("Threads") > threads and time.monotonic() < deadline:
        time.sleep(0.01)
    assert status("Threads") <= threads


@isolated()
def test_a_million_streaming_calls_leave_memory_flat():
    weights = fl.Weights.random(4, 8, seed=0)
    packed, state, x = weights.pack(), weights.zero_state(3), np.ones((1, 1, 4), np.float32)
    tokens = fl.Tokens([[1]], np.ones((2, 4), np.float32), 0.5)

    def stream(rounds):
        for _ in range(rounds):
            for _ in range(50):
                fl.fused_lstm(x, packed)
            y, backward = fl.fused_lstm_vjp(tokens, weights, state, slots=[1])
            backward(y)
            with contextlib.suppress(IndexError):
                fl.fused_lstm(x, packed, state, slots=[3])

    stream(100)
    with flat_memory_and_threads():
        stream(20_000)


@isolated(OMP_NUM_THREADS=2, OMP_WAIT_POLICY="passive", MALLOC_ARENA_MAX=2)
def test_thousands_of_short_lived_threads_leave_memory_and_thread_count_flat():
    x, weights, *_ = put(Device(), Case(steps=4, batch=4, hidden=64))[0]
    _cpu.force_plan(threads=2, pack=1)

    def come_and_go(count):
        for _ in range(count):
            thread = threading.Thread(target=fl.fused_lstm, args=(x, weights))
            thread.start()
            thread.join()

    come_and_go(100)
    with flat_memory_and_threads():
        come_and_go(2000)
