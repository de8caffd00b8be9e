"""Threads, the cores that they may use, forks and signals."""

import functools
import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from cases import OPTIONS, Case, draw
from devices import Cpu
from processes import call_in_process, execute, isolated
from tester import assert_same_bits, check, put, run, run_on

import fused_lstm as fl
from fused_lstm import _cpu

CPU = Cpu(_cpu.instruction_set())
# Enough work that the plan takes every thread that it may.
LARGE = Case(steps=12, batch=16, input=64, hidden=160, layers=2, recurrent=0.25)


def print_digest():
    """Of calls under the default plan, and under plans that are forced to four threads."""
    plans = [{"threads": 4, "unit_slices": slices, "chunk_tokens": 16} for slices in (1, 2, 4)]
    cases = [draw(CPU, seed, sometimes=OPTIONS, plan=plans[seed % 3]) for seed in range(12)]
    digest = hashlib.sha256()
    for case in [LARGE, LARGE.but(vocabulary=50, bidirectional=True), *cases]:
        for result in run_on(CPU, case, backward=True).values():
            digest.update(result.tobytes())
    print(digest.hexdigest())


def test_the_same_bits_however_many_threads_turn_up():
    limits = [{}, {"OMP_THREAD_LIMIT": 1}, {"OMP_THREAD_LIMIT": 3}, {"OMP_DYNAMIC": "true"}]
    assert len({call_in_process(print_digest, OMP_NUM_THREADS=4, **each) for each in limits}) == 1


def test_eight_callers_at_once_train_and_validate_on_the_same_weights():
    weights = put(CPU, LARGE)[0].weights
    packed = weights.pack()

    def work(caller):
        call = put(CPU, LARGE.but(seed=caller))[0]
        call = call._replace(weights=packed if caller % 4 == 1 else weights)
        return [run(fl, call, backward=caller % 2 == 0) for _ in range(3)][-1]

    alone = list(map(work, range(8)))
    with ThreadPoolExecutor(8) as pool:
        for actual, expected in zip(pool.map(work, range(8)), alone, strict=True):
            assert_same_bits(actual, expected)


def test_other_threads_run_during_a_call():
    """Only a thread that runs in the middle of the call can see a half-written output."""
    weights, out = fl.Weights.random(1, 32, seed=0), np.zeros((200_000, 1, 32), np.float32)
    half_written = False
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fl.fused_lstm, np.ones((len(out), 1, 1), np.float32), weights, out=out)
        while not call.done() and not half_written:
            half_written = out[0, 0, 0] != 0 and out[-1, 0, 0] == 0
            time.sleep(1e-4)
    assert half_written


@pytest.mark.skipif(_cpu.max_threads() == 1, reason="one thread is all there is")
def test_threadpoolctl_limits_the_threads():
    with threadpoolctl.threadpool_limits(1, "openmp"):
        assert fl.info().threads == 1
    assert fl.info().threads > 1


@isolated(OMP_NUM_THREADS=2)
def test_fork_after_use():
    def use():
        check(CPU, LARGE, backward=True)

    def use_and_fork(generations):
        use()
        if generations:
            child = multiprocessing.get_context("fork").Process(
                target=use_and_fork, args=[generations - 1]
            )
            child.start()
            child.join(300)
            child.kill()
            assert child.exitcode == 0
            use()

    use_and_fork(2)


@isolated(OMP_NUM_THREADS=4, OMP_WAIT_POLICY=None)
def test_threads_that_share_one_core_do_not_spin_their_time_away():
    """Waiting out one time slice per step would take a minute of CPU time."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    case = Case(steps=10_000, batch=1, hidden=64, upstream="y")
    start = time.process_time()
    run_on(CPU, case.but(plan={"threads": 4, "unit_slices": 4}), backward=True)
    assert time.process_time() - start < 10
    check(CPU, LARGE, backward=True)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_containers_cpu_quota_limits_the_threads(files, threads, tmp_path):
    """A mock of the cgroup files, mounted where only the test's own process sees it."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount --bind "$0" /sys/fs/cgroup'
    if subprocess.run([*private, mount, tmp_path], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    python = [sys.executable, "-c", "import fused_lstm; print(fused_lstm.info().threads)"]
    output = execute(*private, mount + ' && exec "$@"', tmp_path, *python, OMP_NUM_THREADS=8)
    assert int(output) == threads


@pytest.mark.parametrize(
    "kind", ["one thread", "two threads", "one slice done", "recording", "backward"]
)
@isolated()
def test_ctrl_c_ends_a_long_call_within_a_second_and_leaves_the_state_whole(kind):
    """Counted in CPU time, which a loaded machine does not stretch."""
    hidden, steps = {"one thread": (8, 10**9), "two threads": (512, 10**7)}.get(kind, (2048, 1000))
    shapes = {"weight_ih": (4 * hidden, 1), "weight_hh": (4 * hidden, hidden)}
    arrays = {key: np.full(shape, 1e-4, np.float32) for key, shape in shapes.items()}
    weights = fl.Weights.from_state_dict(arrays)
    x, state = np.broadcast_to(np.float32(1), (steps, 1, 1)), weights.zero_state(1)
    function = fl.fused_lstm_vjp if kind == "recording" else fl.fused_lstm
    call = functools.partial(function, x, weights, state, output="last")
    if kind == "backward":
        y, backward = fl.fused_lstm_vjp(x[:500], weights, output="last")
        call = functools.partial(backward, y)
    if kind == "one slice done":
        _cpu.force_plan(threads=2)
        x, state = np.ones((10**4, 2, 1), np.float32), weights.zero_state(2)
        call = functools.partial(
            fl.fused_lstm, x, weights, state, lengths=[1, 10**4], output="last"
        )

    signal.signal(signal.SIGPROF, signal.default_int_handler)
    start = time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, 0.2)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.thread_time() - start < 0.2 + 0.5
    assert not any(part.any() for part in state)
    check(CPU, LARGE, backward=True)


@pytest.mark.parametrize(("steps", "given"), [(1, "x"), (100_000, "x"), (1, "SlowToExport()")])
def test_the_process_exits_cleanly_while_daemon_threads_are_in_calls(steps, given):
    script = f"""
import threading, time, numpy as np, fused_lstm as fl
weights, x = fl.Weights.random(64, 64), np.ones(({steps}, 4, 64), "float32")
class SlowToExport:
    __dlpack_device__ = x.__dlpack_device__
    def __dlpack__(self, **options):
        time.sleep(1e-3)
        return x.__dlpack__(**options)
def serve():
    while True:
        fl.fused_lstm({given}, weights, output="none")
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
time.sleep(0.3)
"""
    execute(sys.executable, "-c", script)
