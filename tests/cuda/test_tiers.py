"""Each persistent kernel at the sizes it is for, and the trial that it must pass first."""

import ctypes
import warnings

import numpy as np
import pytest
from cases import OPTIONS, Case, draw
from devices import EPSILON
from gpu_devices import Emulated, Gpu
from tester import check, put, run_on, seeds

import fused_lstm as fl

PERSISTENT = ("block", "cluster", "grid")
FORMATS = {
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "tf32": {"dtype": "float32", "precision": "tf32"},
    "float32": {"dtype": "float32"},
}
# For each tiling, by the bits of its elements: its tier, a hidden size, and the reach to be picked.
TILINGS = {
    16: [("block", 18, 64), ("block", 128, 128), ("cluster", 200, 256), ("cluster", 300, 512),
         ("grid", 200, 512), ("grid", 650, 1024), ("grid", 1500, 1536)],
    32: [("block", 18, 64), ("cluster", 128, 128), ("cluster", 200, 256), ("grid", 200, 256),
         ("grid", 300, 512), ("grid", 650, 768), ("grid", 1001, 1024)],
}  # fmt: skip


def tolerance(device, case):
    """TF32 has the precision of float16."""
    return device.tolerance("float16" if case.precision else case.dtype)


def plan_of(device, case, backward):
    sizes = case.steps, case.batch, case.input, case.hidden, 1 + case.bidirectional
    return device.plan(*sizes, case.dtype, bool(case.precision), backward)


@pytest.mark.parametrize("format", FORMATS)
def test_the_shared_cases_reach_the_tier_that_they_force(tier, format):
    if tier.tier == "cluster" and tier.plan(3, 1, 1, 1, settle=False)["tier"] == "steps":
        assert not isinstance(tier, Emulated)
        pytest.skip("this card or this build has no clusters")
    for hidden in (min(tier.widths), max(tier.widths)):
        case = Case(steps=tier.steps[0], batch=max(tier.batches), hidden=hidden, **FORMATS[format])
        assert plan_of(tier, case, False)["tier"] == tier.tier
        assert plan_of(tier, case, True)["tier"] == tier.tier.replace("single", "steps")


def test_combinations_of_options_in_tf32(tier):
    for seed in seeds(tier, 40, start=200):
        case = draw(tier, seed, sometimes=OPTIONS, **FORMATS["tf32"])
        check(tier, case, backward=True, tolerance=tolerance(tier, case))


def test_tf32_is_used_only_when_it_is_named(tier):
    if tier.tier == "single":
        pytest.skip("a single step has no use for tensor cores")
    case = Case(steps=3, batch=32, input=64, hidden=64)
    exact, coarse = (run_on(tier, case.but(precision=name))["y"] for name in (None, "tf32"))
    assert 64 * EPSILON["float32"] < np.abs(exact - coarse).max() < 8 * EPSILON["float16"]


def sized(format, hidden, batch, bidirectional):
    return Case(
        steps=3, batch=batch, hidden=hidden, bidirectional=bidirectional, lengths=True, reset=True,
        recurrent=0.25, **FORMATS[format],
    )  # fmt: skip


def tilings(keep=lambda *_: True):
    return [
        (format, *tiling)
        for format in FORMATS
        for index, tiling in enumerate(TILINGS[16 if "16" in format else 32])
        if keep(format, index)
    ]


# The two formats of one width share their indexing, so they take the large tilings in turns.
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("format", "name", "hidden", "reach"),
    tilings(lambda format, index: index < 3 or index % 2 != (format in ("float16", "tf32"))),
)
def test_every_tiling_emulated(format, name, hidden, reach):
    device, case = Emulated(name), sized(format, hidden, 3, hidden <= 128)
    # With processors to spare, a small model would take thinner slices of a larger tiling.
    card = {"processors": 132 if hidden > 512 else 32, "largest_cluster": 16}
    with device.selected(), device.on(device.emulator.Card(**card)):
        for plan in (plan_of(device, case, backward) for backward in (False, True)):
            assert (plan["tier"], plan["reach"]) == (name, reach)
        check(device, case, backward=True, tolerance=tolerance(device, case))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "name", "hidden", "reach"), tilings())
def test_every_tiling_on_a_card(format, name, hidden, reach):
    device = Gpu(name)
    with device.selected():
        best = device.plan(3, 1, 5, hidden, dtype=FORMATS[format]["dtype"], settle=False)
        if best["tier"] != name:
            pytest.skip("too large for this card")
        for batch in (1, 20, 70):
            case = sized(format, hidden, batch, batch < 70)
            assert [plan_of(device, case, back)["tier"] for back in (False, True)] == [name] * 2
            check(device, case, backward=True, tolerance=tolerance(device, case))


@pytest.mark.emulated
@pytest.mark.parametrize("format", ["float16", "float32"])
@pytest.mark.parametrize(("name", "hidden"), [("block", 40), ("cluster", 100), ("grid", 100)])
def test_full_teams_in_several_waves_under_many_schedules(name, hidden, format):
    device = Emulated(name)
    case = Case(steps=6, batch=47, hidden=hidden, bidirectional=True, **FORMATS[format])
    with device.selected():
        plan = plan_of(device, case, True)
        assert plan["teams"] * plan["blocks"] > device.emulator.Card().processors
        assert plan["rows"] > 256 // plan["units"] - 2
        check(device, case, backward=True)
        first, second = (run_on(device, case.but(plan=seed), backward=True) for seed in (2, 3))
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


@pytest.mark.emulated
@pytest.mark.parametrize("name", PERSISTENT)
def test_a_kernel_that_fails_its_trial_warns_once_and_never_serves(name):
    device, case = Emulated(name), Case(hidden=20)
    with device.selected(), device.on(device.emulator.Card(faulty_mma=True)):
        with pytest.warns(RuntimeWarning, match=f"{name} kernel for float32 .* failed") as caught:
            check(device, case, backward=True)
        assert len(caught) == 2  # One for each pass.
        with warnings.catch_warnings(action="error"):
            check(device, case, backward=True)
        assert plan_of(device, case, False)["tier"] == "steps"


@pytest.mark.parametrize(("status", "error"), [(3, MemoryError), (1, RuntimeError)])
def test_a_trial_does_not_blame_its_kernel_when_cublas_cannot_start(emulated, status, error):
    refusal = ctypes.c_int.in_dll(emulated.emulator.library(), "emulator_cublas_start_status")
    with emulated.on(emulated.emulator.Card(processors=10 + status)):
        refusal.value = status
        try:
            with pytest.raises(error, match="cuBLAS could not start"):
                plan_of(emulated, Case(), False)
        finally:
            refusal.value = 0
        assert plan_of(emulated, Case(), False)["tier"] == "block"


@pytest.mark.emulated
def test_a_trial_is_held_once_and_never_during_capture():
    device = Emulated("block")
    with device.selected(), device.on(device.emulator.Card(processors=5)):
        x, weights, *_ = put(device, Case(steps=9))[0]

        def counted(run):
            with device.emulator.counting() as counts:
                run(lambda: fl.fused_lstm(x, weights))
            return counts.kernels, counts.waits

        with Emulated("steps").selected():
            per_step = counted(lambda call: call())
        assert counted(device.capture) == per_step == (10, 0)
        assert counted(lambda call: call())[1] > 0
        assert counted(lambda call: call()) == counted(device.capture) == (2, 0)
