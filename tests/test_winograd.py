"""Winograd's product is as accurate as the plain one, also on operands that do not suit it."""

import numpy as np
import pytest
from devices import Cpu

import fused_lstm as fl
from fused_lstm import _cpu, reference

pytestmark = pytest.mark.skipif(
    "avx512_winograd" not in _cpu.instruction_sets(), reason="needs AVX-512"
)

# Large enough for every product to take it, with two blocks of k and a ragged last panel.
STEPS, BATCH, WIDTH = 16, 16, 296
NAMES = ("y", "packed y", "dx", "dw_ih", "dw_hh")


class Model:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.weights = fl.Weights.random(WIDTH, WIDTH, biases=0, seed=0)
        self.w_ih, self.w_hh = self.weights.arrays()
        self.x, self.dy = self.rng.standard_normal((2, STEPS, BATCH, WIDTH), np.float32)

    def results(self, isa):
        with Cpu(isa).selected(), Cpu(isa).planned({"threads": 1}):  # One order of backward's sums.
            y, backward = fl.fused_lstm_vjp(self.x, self.weights)
            grads = backward(self.dy)
            packed = fl.fused_lstm(self.x, self.weights.pack())
        return dict(zip(NAMES, (y, packed, grads.x, *grads.weights.arrays()), strict=True))

    def exact(self):
        y, backward = reference.fused_lstm_vjp(self.x.astype(float), self.weights.to(dtype=float))
        grads = backward(self.dy.astype(float))
        return dict(zip(NAMES, (y, y, grads.x, *grads.weights.arrays()), strict=True))


def ordinary(model):
    pass


def rectified_input(model):
    np.maximum(model.x, 0, out=model.x)


def constant_input(model):
    model.x[...] = 1


def positive_weights(model):
    np.abs(model.w_ih, out=model.w_ih)


def one_hot_input(model):
    model.x[...] = np.eye(WIDTH)[model.rng.integers(WIDTH, size=(STEPS, BATCH))]


def identity_recurrence(model):
    model.w_hh[...] = np.tile(np.eye(WIDTH), (4, 1))


def features_in_any_units(model):
    units = np.exp(4 * model.rng.standard_normal(WIDTH, np.float32))
    model.x *= units
    model.w_ih /= units


def two_large_features_that_pair_up(model):
    """The first block has 150 features, and pairs each of the first 50 with the one 50 later."""
    model.x *= 0.01
    model.x[..., [3, 53]] *= 1000


def a_large_feature_that_every_other_unit_ignores(model):
    model.x[..., 7] *= 1e4
    model.w_ih[::2, 7] = 0


def a_quiet_group_of_units_with_its_own_inputs(model):
    quiet = np.arange(WIDTH) < 64
    for matrix in (model.w_ih, model.w_hh):
        matrix[np.tile(quiet, 4)[:, None] != quiet] = 0
    model.x[..., quiet] *= 1e-6


def a_loss_on_the_last_step(model):
    model.dy[:-1] = 0


def tiny_activations(model):
    model.x *= 1e-12


def fading_gradients(model):
    model.dy *= np.logspace(-30, 0, BATCH, dtype=np.float32)[:, None]


@pytest.mark.parametrize(
    "change",
    [
        ordinary,
        rectified_input,
        constant_input,
        positive_weights,
        one_hot_input,
        identity_recurrence,
        features_in_any_units,
        two_large_features_that_pair_up,
        a_large_feature_that_every_other_unit_ignores,
        a_quiet_group_of_units_with_its_own_inputs,
        a_loss_on_the_last_step,
        tiny_activations,
        fading_gradients,
    ],
)
def test_errors_are_those_of_the_plain_product(change):
    """Over a whole result, and by unit, feature and sequence, however small beside the rest."""
    model = Model()
    change(model)
    exact, ours, plain = model.exact(), model.results("avx512_winograd"), model.results("avx512")
    for name in NAMES:
        squares = (
            (ours[name] - exact[name]) ** 2,
            (plain[name] - exact[name]) ** 2,
            exact[name] ** 2,
        )
        error, yardstick, size = (np.sqrt(each.sum()) for each in squares)
        assert error <= 1.5 * yardstick, name
        usual = yardstick / size
        for others in [(0, 1), (0, 2)] if exact[name].ndim == 3 else [0, 1]:
            error, yardstick, size = (np.sqrt(each.sum(others)) for each in squares)
            # Some lines hang on a single rounding error, so a few are unlucky with either product.
            worse = error > 3 * np.maximum(yardstick, usual * size)
            assert worse.mean() < 0.1, (name, others)


def test_ordinary_operands_do_take_it():
    """One block of k, so that the plain products on either instruction set would be equal."""
    weights = fl.Weights.random(200, 64, seed=0).pack
    x = np.random.default_rng(0).standard_normal((1, 16, 200), np.float32)
    results = []
    for isa in ("avx512_winograd", "avx512"):
        with Cpu(isa).selected():
            results.append([fl.fused_lstm(rows, weights()) for rows in (x, x[:, :2])])
    (tall, short), (plain_tall, plain_short) = results
    assert (tall != plain_tall).mean() > 0.5
    np.testing.assert_array_equal(short, plain_short)


def test_zeros_stay_exact():
    model = Model()
    model.x[..., 5] = model.w_ih[:, 9] = 0
    model.x[:, 2] = model.dy[:, 4] = 0
    results = model.results("avx512_winograd")
    for zeros in (results["dw_ih"][:, 5], results["dx"][..., 9], results["dx"][:, 4]):
        assert not zeros.any()
    assert not results["y"][:, 2].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e-35, 0])
def test_a_sequence_changes_no_bit_of_the_others(value):
    model = Model()
    before = model.results("avx512_winograd")
    model.x[:, 3] *= abs(value) < 1
    model.x[:, 3] *= value if abs(value) < 1 else 1
    model.x[4, 3, 10] = value
    after, plain = model.results("avx512_winograd"), model.results("avx512")
    for name in ("y", "packed y", "dx"):
        np.testing.assert_array_equal(*(np.delete(each[name], 3, 1) for each in (after, before)))
    np.testing.assert_allclose(after["y"][:, 3], plain["y"][:, 3], rtol=1e-3, atol=1e-6)
