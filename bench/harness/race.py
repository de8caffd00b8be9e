"""Times contenders against each other.

They take turns, round after round, so that a slow spell of the machine falls on all of them. A turn
waits for the previous contender's threads to sleep, warms up, and takes a few samples. A
contender's time is the median of all its samples.
"""

import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness import threads
from bench.harness.report import Report, Row, Table

WARM_UP = 0.01  # Seconds: enough to wake the threads and fill the caches.
LONG_CALL = 0.1  # Seconds. Past this, a call needs no warming up.
SAMPLES_PER_TURN = 5
CLOSE = 1.15  # A setting this near its library's best in the heats also runs in the final.


@dataclass(frozen=True)
class Contender:
    """One way to do the work. Those that share a name are settings, and the fastest one counts."""

    name: str
    call: Callable[[], Any]
    setting: str = ""
    threads: int = threads.DEFAULT
    """The size of the OpenMP team during its turns."""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around each turn, as for `torch.inference_mode`."""
    read: Callable[[Any], Sequence[ArrayLike]] = lambda result: result
    """From the result of the first `call` to the arrays that are checked."""

    def result(self) -> list[NDArray[Any]]:
        """Copies of the arrays of one call, for others to be checked against."""
        with self.context():
            return [np.asarray(array).copy() for array in self.read(self.call())]


class _Lane:
    """A contender, its error, and its samples in seconds per call."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.samples: list[float] = []
        self.error: float | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        threads.settle()
        threads.use(self.contender.threads)
        with self.contender.context():
            yield
        threads.use(threads.DEFAULT)

    def start(self, expected: Sequence[ArrayLike] | None) -> None:
        """Makes the first call, which may compile or allocate, and measures its error."""
        with self._entered():
            started = time.perf_counter()
            result = self.contender.call()
            self.estimate = time.perf_counter() - started
            if expected is not None:
                self.error = relative_error(self.contender.read(result), expected)

    @contextmanager
    def warmed_up(self) -> Iterator[None]:
        with self._entered():
            if self.estimate < LONG_CALL:
                started, calls = time.perf_counter(), 0
                while (elapsed := time.perf_counter() - started) < WARM_UP:
                    self.contender.call()
                    calls += 1
                self.estimate = elapsed / max(calls, 1)
            yield

    def split(self, turn: float) -> tuple[int, int]:
        """The samples in a turn of that many seconds, and the calls in each."""
        calls = max(1, round(turn / self.estimate))
        samples = min(calls, SAMPLES_PER_TURN)
        return samples, calls // samples

    def take_turn(self, turn: float) -> None:
        with self.warmed_up():
            samples, calls = self.split(turn)
            totals = timeit.repeat(self.contender.call, repeat=samples, number=calls)
        self.samples += [total / calls for total in totals]
        self.estimate = min(totals) / calls


def relative_error(arrays: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest, over the arrays, of the error's norm divided by the expected array's."""
    errors = []
    for array, truth in zip(arrays, expected, strict=True):
        wanted = np.asarray(truth, np.float64)
        difference = np.asarray(array, np.float64).reshape(wanted.shape) - wanted
        errors.append(np.sqrt(np.square(difference).sum() / np.square(wanted).sum()))
    return float(np.max(errors))


@dataclass(frozen=True)
class Compare:
    """The `compare` fixture."""

    benchmark: BenchmarkFixture
    report: Report
    rounds: int
    turn: float

    def __call__(
        self,
        table: Table,
        case: str,
        subject: Contender,
        peers: Sequence[Contender],
        *,
        expected: Sequence[ArrayLike] | None = None,
        tolerance: float = 1e-5,
        flops: float | None = None,
    ) -> Row:
        """Races `subject` against `peers`, and adds the row `case` to `table`.

        With `expected`, every contender must first return it to a `relative_error` of `tolerance`.
        """
        row = self.race(subject, peers, expected, tolerance)
        row.case, row.flops = case, flops
        self.report.add(table, row)
        return row

    def race(
        self,
        subject: Contender,
        peers: Sequence[Contender],
        expected: Sequence[ArrayLike] | None = None,
        tolerance: float = 0,
    ) -> Row:
        """The race alone, for a suite that makes its own row."""
        lanes = [_Lane(contender) for contender in (subject, *peers)]
        for lane in lanes:
            lane.start(expected)
            if lane.error is not None and not lane.error <= tolerance:
                name = f"{lane.contender.name} {lane.contender.setting}".strip()
                raise AssertionError(f"{name} is off by {lane.error:.2g}")

        first, finalists = lanes[0], self._heats(lanes[1:])
        self._final(first, finalists)

        row = Row("")
        for name in dict.fromkeys(lane.contender.name for lane in lanes):
            settings = (lane for lane in (first, *finalists) if lane.contender.name == name)
            best = min(settings, key=lambda lane: lane.seconds)
            row.values[name] = best.seconds
            if best.contender.setting:
                row.settings[name] = best.contender.setting
            if best.error is not None:
                row.errors[name] = best.error
        self.benchmark.extra_info.update(row.values)
        return row

    def _heats(self, lanes: list[_Lane]) -> list[_Lane]:
        """Keeps the one or two best settings of each peer."""
        finalists = []
        for name in dict.fromkeys(lane.contender.name for lane in lanes):
            settings = [lane for lane in lanes if lane.contender.name == name]
            for margin, places in ((2.0, len(settings)), (CLOSE, 2)):
                if len(settings) == 1:
                    break
                for lane in settings:
                    lane.take_turn(self.turn / 2)
                settings.sort(key=lambda lane: min(lane.samples))
                limit = margin * min(settings[0].samples)
                settings = [lane for lane in settings[:places] if min(lane.samples) <= limit]
            finalists += settings
        for lane in finalists:
            lane.samples.clear()
        return finalists

    def _final(self, subject: _Lane, peers: list[_Lane]) -> None:
        """pytest-benchmark samples the subject, and the peers run between its turns."""
        subject.take_turn(self.turn / 2)
        samples, calls = subject.split(self.turn)
        taken = itertools.count(1)
        with ExitStack() as turn:

            def after_sample() -> None:
                if next(taken) % samples == 0:
                    turn.close()
                    for peer in peers:
                        peer.take_turn(self.turn)
                    turn.enter_context(subject.warmed_up())

            turn.enter_context(subject.warmed_up())
            self.benchmark.pedantic(  # type: ignore[no-untyped-call]
                subject.contender.call,
                teardown=after_sample,
                rounds=self.rounds * samples,
                iterations=calls,
            )
        subject.samples = self.benchmark.stats.stats.data  # type: ignore[union-attr]
