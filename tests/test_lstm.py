"""Seeded property tests: every back end against the reference, element by element."""

import itertools

import pytest
from cases import ALL_OPTIONS, INFERENCE_OPTIONS, OPTIONS, Case, draw
from tester import check, seeds


@pytest.fixture(params=["plain", "packed", "backward"])
def check_in_mode(request, device):
    def check_in_mode(case):
        pack = case.dtype if request.param == "packed" else None
        check(device, case.but(pack=pack), backward=request.param == "backward")

    return check_in_mode


def test_sizes_around_every_tile_edge(device, dtype, check_in_mode):
    for seed, hidden in zip(seeds(device, 18), itertools.cycle(device.widths)):
        check_in_mode(draw(device, seed, dtype=dtype, hidden=hidden))


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_alone(device, option, check_in_mode):
    for seed in seeds(device, 3, start=1 + list(OPTIONS).index(option)):
        check_in_mode(draw(device, seed, always=[option]))


def test_combinations_of_options(device, dtype, check_in_mode):
    for seed in seeds(device, 40, start=100):
        check_in_mode(draw(device, seed, sometimes=OPTIONS, dtype=dtype))


@pytest.mark.parametrize("option", INFERENCE_OPTIONS)
def test_variants_of_the_cell(device, option):
    for seed in seeds(device, 12, start=101):
        case = draw(device, seed, always=[option], sometimes=ALL_OPTIONS)
        check(device, case.but(pack=case.dtype if seed % 2 else None))


@pytest.mark.parametrize("axis", ["input", "hidden", "static", "projection", "steps", "batch"])
def test_one_long_axis(device, axis, check_in_mode):
    for seed in seeds(device, 1, start=102):
        for size in device.depths[seed % 2 :: 2] or device.depths:
            case = draw(device, seed + size, sometimes=OPTIONS, layers=1, bidirectional=False)
            check_in_mode(case.but(**{axis: size}))


@pytest.mark.parametrize("axis", ["steps", "batch", "input"])
def test_an_empty_axis(device, axis, check_in_mode):
    for seed in seeds(device, 6, start=103):
        check_in_mode(draw(device, seed, sometimes=OPTIONS, **{axis: 0}))


def test_a_tape_that_is_written_past_the_cache(cpu):
    """10 MB of it."""
    check(cpu, Case(steps=20, batch=200, hidden=100, layers=1, upstream="y"), backward=True)
