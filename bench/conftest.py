"""The command line of the benchmarks, and the fixtures `shape`, `compare`, `report` and `text`."""

import secrets
import shlex
from pathlib import Path

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness import Compare, Shape, shapes
from bench.harness.report import RESULTS, Report
from wordlm import corpus

_REPORT = pytest.StashKey[Report]()
_SHAPES = pytest.StashKey[list[Shape]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fused-lstm").addoption
    add("--shapes", help="names in shapes.csv or sizes such as 35x20x650x650x2x1, with commas")
    add("--random", type=int, default=0, metavar="N", help="use N freshly drawn shapes instead")
    add("--seed", type=int, default=secrets.randbelow(10**6), help="repeats a draw of --random")
    add("--rounds", type=int, default=7, help="turns for each contender (default 7)")
    add("--turn", type=float, default=0.02, help="seconds in a turn (default 0.02)")
    add("--alone", action="store_true", help="leave the other libraries out, for tuning")
    add("--details", action="store_true", help="print best settings and errors too")
    add("--data", type=Path, metavar="DIR", help="the text, as for the language model")
    add("--checkpoint", type=Path, metavar="FILE", help="a language model trained on that text")
    add("--save", action="store_true", help="write each table as JSON")
    add("--results", type=Path, default=RESULTS, metavar="DIR", help="where (bench/results)")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "shapes(keep): only the shapes for which keep(shape) holds")
    config.stash[_REPORT] = Report()
    names = config.option.shapes.split(",") if config.option.shapes else []
    try:
        chosen = [
            *map(shapes.named, names),
            *shapes.drawn(config.option.random, config.option.seed),
        ]
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_SHAPES] = chosen or list(shapes.listed().values())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "shape" in metafunc.fixturenames:
        filters = [mark.kwargs["keep"] for mark in metafunc.definition.iter_markers("shapes")]
        kept = [s for s in metafunc.config.stash[_SHAPES] if all(keep(s) for keep in filters)]
        metafunc.parametrize("shape", kept, ids=[shape.name for shape in kept])


@pytest.fixture
def report(pytestconfig: pytest.Config) -> Report:
    """For rows that are not timings."""
    return pytestconfig.stash[_REPORT]


@pytest.fixture
def compare(benchmark: BenchmarkFixture, report: Report, pytestconfig: pytest.Config) -> Compare:
    return Compare(benchmark, report, pytestconfig.option.rounds, pytestconfig.option.turn)


@pytest.fixture(scope="session")
def text(pytestconfig: pytest.Config) -> corpus.Corpus:
    return corpus.load(pytestconfig.option.data)


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    report = config.stash[_REPORT]
    for line in report.lines(config.option.details):
        terminalreporter.write_line(line)
    if config.option.random:
        terminalreporter.write_line(f"\nThese shapes were drawn with --seed={config.option.seed}.")
    if config.option.save:
        report.save(config.option.results, shlex.join(["pytest", *config.invocation_params.args]))
