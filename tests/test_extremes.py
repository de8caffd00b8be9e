"""Tiny, huge and undefined values."""

import numpy as np
import pytest
from cases import OPTIONS, Case, build, draw
from tester import assert_close, run_on, seeds

import fused_lstm as fl
from fused_lstm import reference
from fused_lstm._arrays import widened


def one_step(device, dtype, pre_activations, c):
    """h and c after one step from [batch, 4, hidden] pre-activations: x goes in as it is."""
    batch, _, hidden = pre_activations.shape
    arrays = {"weight_ih": np.eye(4 * hidden), "weight_hh": np.zeros((4 * hidden, hidden))}
    weights = fl.Weights.from_state_dict(arrays)
    x = device.put(pre_activations.reshape(1, batch, -1), dtype)
    state = fl.State(np.zeros((1, batch, hidden)), np.full((1, batch, hidden), float(c)))
    placed = device.put(state.h, dtype), device.put(state.c, widened(dtype))
    fl.fused_lstm(x, device.put_weights(weights, dtype), placed)
    reference.fused_lstm(device.get(x), weights, state)
    return [device.get(part) for part in placed], state


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gate", range(4), ids=list("ifgo"))
def test_each_activation_keeps_its_relative_accuracy(device, dtype, gate):
    magnitudes = np.geomspace(1e-20, 30, 19 * int(1 + 20 * device.effort))
    values = np.concatenate([magnitudes, -magnitudes]).reshape(-1, 19)
    pre_activations = np.ones((len(values), 4, 19))
    pre_activations[:, 2] = 0 if gate == 1 else 1
    pre_activations[:, gate] = values
    allowed = 8 * np.finfo(dtype).eps
    for actual, expected in zip(*one_step(device, dtype, pre_activations, gate == 1), strict=True):
        np.testing.assert_array_less(np.abs(actual / expected - 1)[0], allowed)


@pytest.mark.parametrize("size", [100, 1000, 6e4, 1e30])
def test_huge_pre_activations_saturate_in_full_vectors_and_in_tails(device, dtype, size):
    signs = np.array(np.meshgrid(*[[-1.0, 1.0]] * 4)).reshape(4, 16).T
    size = min(size, 6e4) if dtype == "float16" else size
    pre_activations = np.repeat(signs[..., None], 19, axis=2) * size
    for actual, expected in zip(*one_step(device, dtype, pre_activations, 50), strict=True):
        assert_close(actual, expected, device.tolerance(dtype) / 8)
        assert np.abs(actual[np.abs(expected) < 1e-40]).max() < 1e-30


def test_saturated_gates_have_finite_gradients(device):
    call = build(Case(hidden=19, layers=2))
    call.x[...] *= 1e6
    results = run_on(device, Case(), backward=True, call=call)
    assert all(np.isfinite(result).all() for result in results.values())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_own_sequence(device, poison):
    for seed in seeds(device, 12):
        case = draw(
            device, seed, sometimes=OPTIONS, vocabulary=0, slots=False,
            batch=5, batch_first=False, output="all", state="in place", upstream="y h c cells",
        )  # fmt: skip
        call = build(case)
        clean = run_on(device, case, backward=True, call=call)
        for array in (call.x, *call.state, call.upstream[0]):
            array[:, 2] = poison
        for name, result in run_on(device, case, backward=True, call=call).items():
            if not name.startswith(("grads.weight", "grads.bias")):
                others = (np.delete(array, 2, axis=-2) for array in (result, clean[name]))
                np.testing.assert_array_equal(*others, err_msg=f"{name} of {case}")


def test_nan_is_not_swallowed(device, dtype):
    call = build(Case())
    call.x[1, 0, 0] = np.nan
    y = run_on(device, Case(dtype=dtype), call=call)["y"]
    np.testing.assert_array_equal(np.isnan(y).all(axis=2), [[0, 0], [1, 0], [1, 0]])


def test_a_reset_clears_nan(device):
    case = Case(reset=True, layers=2)
    call = build(case)
    call.options["reset"][...] = [[False], [True], [False]]
    clean = run_on(device, case, call=call)
    call.x[0] = np.nan
    np.testing.assert_array_equal(run_on(device, case, call=call)["y"][1:], clean["y"][1:])
