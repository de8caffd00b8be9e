"""Small cells, whose steps go through one kernel that has a variant for each width."""

import pytest
from cases import draw
from devices import SPACING
from tester import assert_same_bits, check, run_on

# Every number of vectors up to the widest run, with whole and with ragged last panels.
HIDDEN = [*range(1, 13), *range(14, 25, 2), 27, 32, 33, 40, 43, 48]
IN_RUNS = ["slots", "reverse", "output", "out", "between_layers", "input_dropout"]


def cases(cpu, **fixed):
    for hidden in HIDDEN:
        case = draw(cpu, hidden, sometimes=IN_RUNS, hidden=hidden, batch=3, **fixed)
        # The widest input is projected beforehand.
        features = (0, 1, hidden, 21, 600)[hidden % 5]
        yield case.but(
            input=features, plan=(case.plan or {}) | {"runs": 1, "pack": 1, "winograd": 0}
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_width_matches_the_reference(cpu, dtype):
    for case in cases(cpu, dtype=dtype):
        check(cpu, case, backward=True)


@pytest.mark.parametrize("pack", SPACING)
def test_every_width_of_each_small_pack(cpu, pack):
    for case in cases(cpu, dtype="float32", pack=pack):
        check(cpu, case, tolerance=4 * SPACING[pack])


@pytest.mark.parametrize("pack", ["float32", *SPACING])
def test_a_row_gives_the_same_bits_alone_and_in_a_pair(cpu, pack):
    for case in cases(cpu, dtype="float32", pack=pack):
        plans = (case.plan | {"threads": threads, "wavefront": 0} for threads in (1, 6))
        assert_same_bits(*(run_on(cpu, case.but(plan=plan)) for plan in plans))
