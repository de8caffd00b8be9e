"""The plan, on pretend copies of several cards."""

import itertools

import pytest

AMPERE = {"major": 8, "largest_cluster": 0, "ptx_version": 80}
CARDS = {
    "H100": {"processors": 132, "largest_cluster": 16},
    "H100 PCIe": {"processors": 114, "largest_cluster": 16},
    "H100 MIG 1g": {"processors": 16, "largest_cluster": 8},
    "H100, built for sm_80": {"processors": 132, "largest_cluster": 16, "ptx_version": 80},
    "H100, not cooperative": {"processors": 132, "largest_cluster": 16, "cooperative": False},
    "A100": AMPERE | {"processors": 108, "shared_bytes": 163 << 10},
    "RTX 4090": AMPERE | {"minor": 9, "processors": 128, "shared_bytes": 99 << 10},
}


def plan_on(emulated, card, hidden, dtype="float16", steps=100, batch=16, **options):
    with emulated.on(emulated.emulator.Card(**CARDS[card])):
        return emulated.plan(steps, batch, hidden, hidden, dtype=dtype, settle=False, **options)


@pytest.mark.parametrize(
    ("card", "dtype", "tiers"),
    [
        ("H100", "float16", "block block cluster cluster grid grid steps"),
        ("H100", "float32", "block cluster cluster grid grid steps steps"),
        ("H100", "float64", "steps steps steps steps steps steps steps"),
        ("H100 PCIe", "bfloat16", "block block cluster cluster grid steps steps"),
        ("H100 MIG 1g", "float16", "block block cluster steps steps steps steps"),
        ("H100, built for sm_80", "float16", "block block grid grid grid grid steps"),
        ("H100, not cooperative", "float16", "block block cluster cluster steps steps steps"),
        ("A100", "float16", "block block grid grid grid steps steps"),
        ("RTX 4090", "float16", "block block grid grid grid grid steps"),
    ],
)
def test_the_tier_by_hidden_size(emulated, card, dtype, tiers):
    sizes = (18, 128, 200, 512, 650, 1500, 1537)
    assert [plan_on(emulated, card, hidden, dtype)["tier"] for hidden in sizes] == tiers.split()


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("tier", [None, "block", "cluster", "grid"])
def test_every_plan_covers_the_call_and_fits_the_card(emulated, card, tier):
    limits = emulated.emulator.Card(**CARDS[card])
    emulated.native.force_tier(tier)
    for hidden, batch, directions, dtype, backward in itertools.product(
        (1, 64, 65, 200, 512, 650, 1024, 1536), (1, 2, 9, 20, 257, 10**6), (1, 2),
        ("float16", "float32"), (False, True),
    ):  # fmt: skip
        plan = plan_on(emulated, card, hidden, dtype, 100, batch, directions=directions,
                       backward=backward)  # fmt: skip
        if plan["tier"] == "steps":
            continue
        assert tier in (None, plan["tier"])
        assert hidden <= plan["blocks"] * plan["units"] <= plan["reach"]
        assert plan["teams"] // directions * plan["rows"] >= batch
        assert plan["rows"] * plan["units"] <= 256
        assert plan["shared_bytes"] <= limits.shared_bytes
        if plan["tier"] == "grid":
            assert plan["teams_per_launch"] * plan["blocks"] <= limits.processors
        if plan["tier"] == "cluster":
            assert plan["blocks"] <= limits.largest_cluster


def test_both_directions_share_a_launch_if_they_fit(emulated):
    both, apart = (plan_on(emulated, "H100", hidden, directions=2) for hidden in (650, 1500))
    assert (both["teams"], both["teams_per_launch"]) == (2, 2)
    assert (apart["teams"], apart["teams_per_launch"]) == (2, 1)


def test_a_batch_spreads_over_idle_processors(emulated):
    assert [plan_on(emulated, "H100", 64, batch=n)["rows"] for n in (132, 133, 500)] == [1, 2, 4]


def test_a_large_batch_of_a_large_model_goes_to_cublas(emulated):
    assert plan_on(emulated, "H100", 1500, batch=256)["tier"] == "steps"


def test_a_single_step_has_its_own_kernel_for_a_small_batch(emulated):
    assert plan_on(emulated, "H100", 640, steps=1, batch=8)["tier"] == "single"
    assert plan_on(emulated, "H100", 640, steps=1, batch=512)["tier"] == "steps"
    assert plan_on(emulated, "H100, not cooperative", 640, steps=1)["tier"] == "steps"


def test_a_card_older_than_ampere_is_refused(emulated):
    with (
        emulated.on(emulated.emulator.Card(7, 5)),
        pytest.raises(RuntimeError, match=r"7\.5.* 8\.0"),
    ):
        emulated.plan(1, 1, 1, 1)
