"""Weights packed as bfloat16, float16 and int8."""

import numpy as np
import pytest
from cases import ALL_OPTIONS, INFERENCE_OPTIONS, Case, build, draw
from devices import SPACING
from tester import assert_close, check, put, run, run_on, seeds

import fused_lstm as fl
from fused_lstm import reference


@pytest.fixture(params=SPACING)
def pack(request, device):
    return request.param


def test_combinations_of_options(device, pack):
    for seed in seeds(device, 40):
        case = draw(device, seed, sometimes=ALL_OPTIONS, dtype="float32", pack=pack)
        check(device, case, tolerance=4 * SPACING[pack])


def test_values_that_the_format_holds_exactly_lose_nothing(device, pack):
    """A loose tolerance would hide one wrong term in a long sum, and this does not."""
    for seed, depth in enumerate([*device.widths, *device.depths]):
        case = draw(
            device, seed, dtype="float32", pack=pack, steps=1, layers=1, input=depth,
            state="in place",
        )  # fmt: skip
        call, rng = build(case), np.random.default_rng(seed)
        matrices = [array for array in call.weights.arrays() if array.ndim == 2]
        for scale, arrays in ((2.0**-7, [call.x, call.state.h]), (2.0**-10, matrices)):
            for array in arrays:
                array[...] = rng.integers(-127, 128, array.shape) * scale
                array[..., ::32], array[..., 1::32] = 127 * scale, -127 * scale
        actual, expected = run_on(device, case, call=call), run(reference, call)
        for name in expected:
            assert_close(
                actual[name], expected[name], device.tolerance("float32"), f"{name}: {case}"
            )


@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (-1, -1, -1, -1), (1, 1, -1, -1), (-1, 1, 1, -1)])
def test_neighbouring_int8_products_of_full_range_do_not_saturate(cpu, signs):
    weights = fl.Weights.random(64, 40, biases=0, seed=0)
    weights.cells[0].weight_ih[...] = np.sign(weights.cells[0].weight_ih) / 64
    x = np.resize(np.float32([*signs, 1, -1, 1, -1]), (1, 7, 64))
    y = fl.fused_lstm(x, weights.pack("int8"))
    assert_close(y, reference.fused_lstm(x, weights), cpu.tolerance("float32"))


def test_the_error_over_a_long_sequence_stays_near_one_rounding(device, pack):
    case = Case(steps=int(10 + 200 * device.effort), batch=3, input=48, hidden=64, layers=2)
    actual, expected = run_on(device, case.but(pack=pack))["y"], run(reference, build(case))["y"]
    assert np.linalg.norm(actual - expected) <= SPACING[pack] * np.linalg.norm(expected)


@pytest.mark.parametrize("neighbour", [0, 1e4, np.inf, np.nan])
def test_a_row_does_not_depend_on_the_others(device, pack, neighbour):
    for seed in seeds(device, 4):
        case = draw(
            device, seed, sometimes=["static", "projection", "zoneout", "reset"], dtype="float32",
            pack=pack, batch=5, batch_first=False, state="in place",
        )  # fmt: skip
        call = build(case)
        clean = run_on(device, case, call=call)
        call.x[:, 1:] *= neighbour
        y = run_on(device, case, call=call)["y"]
        np.testing.assert_array_equal(y[:, 0], clean["y"][:, 0], err_msg=f"{case}")
        assert np.isnan(y[:, 1:]).all() or not np.isnan(neighbour), case
        assert np.isfinite(y).all() or not np.isfinite(neighbour), case


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_accuracy_does_not_depend_on_the_scale_of_the_input(device, pack, scale):
    case = Case(input=33, hidden=17, pack=pack)
    call = build(case)
    call.x[...] *= scale
    call.weights.cells[0].weight_ih[...] /= scale
    assert_close(run_on(device, case, call=call)["y"], run(reference, call)["y"], 2 * SPACING[pack])


def test_weights_of_zero_give_zero(device, pack):
    weights = device.put_weights(fl.Weights.random(5, 7, scale=0)).pack(pack)
    np.testing.assert_array_equal(device.get(fl.fused_lstm(put(device, Case())[0].x, weights)), 0)


@pytest.mark.parametrize(("pack", "share"), [("bfloat16", 2), ("float16", 2), ("int8", 4)])
def test_a_pack_takes_its_share_of_the_bytes(pack, share):
    weights = fl.Weights.random(256, 256, seed=0)
    assert weights.pack(pack).nbytes == pytest.approx(weights.pack().nbytes / share, rel=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_pack_to_the_same_bits_as_their_widened_copy(cpu, dtype):
    for seed in seeds(cpu, 12):
        case = draw(cpu, seed, sometimes=INFERENCE_OPTIONS, dtype="float32")
        call = build(case)
        narrow = call.weights.to(dtype=dtype)
        if seed % 3 == 0:
            narrow = narrow.map(np.asfortranarray)
        x = np.random.default_rng(seed).normal(size=(3, 4, narrow.input_size)).astype("float32")
        direct, widened = (w.pack(dtype) for w in (narrow, narrow.to(dtype="float32")))
        np.testing.assert_array_equal(fl.fused_lstm(x, direct), fl.fused_lstm(x, widened))
