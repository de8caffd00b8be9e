"""Weights from and to other frameworks. Keras's and ONNX's own tests run theirs as well."""

import numpy as np
import pytest
import torch

import fused_lstm as fl
from fused_lstm import layouts

X = np.random.default_rng(0).standard_normal((6, 2, 3), np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


ROUND_TRIPS = {
    "pytorch": lambda w: fl.Weights.from_state_dict(w.state_dict()),
    "keras": lambda w: layouts.from_keras(layouts.to_keras(w)),
    "onnx": lambda w: layouts.from_onnx(layouts.to_onnx(w)),
    "linen": lambda w: layouts.from_flax(layouts.to_flax(w), w.bidirectional),
    "nnx": lambda w: layouts.from_flax(layouts.to_flax(w, "nnx"), w.bidirectional),
    "optimized": lambda w: layouts.from_flax(layouts.to_flax(w, "nnx-optimized"), w.bidirectional),
}


@pytest.mark.parametrize("through", ROUND_TRIPS)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("biases", [0, 1, 2])
def test_round_trips_keep_the_outputs(through, bidirectional, biases):
    weights = fl.Weights.random(3, 5, 2, bidirectional, biases=biases, seed=0)
    back = ROUND_TRIPS[through](weights)
    assert_close(fl.fused_lstm(X, back), fl.fused_lstm(X, weights))
    assert all(array.flags.c_contiguous for array in back.arrays())
    if through != "pytorch":
        assert not any(np.shares_memory(a, b) for a in back.arrays() for b in weights.arrays())


def test_peepholes_survive_onnx():
    (cell,) = fl.Weights.random(3, 2, seed=0).cells
    peepholes = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    (node,) = layouts.to_onnx(fl.Weights([cell._replace(peepholes=peepholes)]))
    np.testing.assert_array_equal(node["P"], [[1, 2, 5, 6, 3, 4]])
    np.testing.assert_array_equal(layouts.from_onnx([node]).cells[0].peepholes, peepholes)


def test_weights_of_a_pytorch_module_convert():
    module = torch.nn.LSTM(3, 5, 2, bidirectional=True)
    back = ROUND_TRIPS["keras"](fl.Weights.from_state_dict(dict(module.named_parameters())))
    assert_close(fl.fused_lstm(X, back), module(torch.tensor(X))[0].detach())


@pytest.mark.parametrize("kind", ["LSTMCell", "OptimizedLSTMCell"])
def test_flax_linen(kind):
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")
    weights = fl.Weights.random(3, 5, seed=0)
    rnn = linen.RNN(getattr(linen, kind)(5), time_major=True, return_carry=True)
    (params,) = layouts.to_flax(weights)
    own = jax.eval_shape(rnn.init, jax.random.key(0), X)["params"]["cell"]
    assert jax.tree.structure(params) == jax.tree.structure(own)

    (c, h), y = jax.jit(rnn.apply)({"params": {"cell": params}}, X)
    state = weights.zero_state(2)
    assert_close(fl.fused_lstm(X, layouts.from_flax([params]), state), y)
    assert_close(state, [[h], [c]])


@pytest.mark.parametrize(
    ("kind", "style"), [("LSTMCell", "nnx"), ("OptimizedLSTMCell", "nnx-optimized")]
)
def test_flax_nnx(kind, style):
    nnx = pytest.importorskip("flax.nnx")
    weights = fl.Weights.random(3, 5, seed=0)
    cell = nnx.eval_shape(lambda: getattr(nnx, kind)(3, 5, rngs=nnx.Rngs(0)))
    nnx.update(cell, layouts.to_flax(weights, style)[0])
    h, c = X[1, :, :1].repeat(5, 1), X[2, :, :1].repeat(5, 1)
    (final_c, final_h), _ = cell((c, h), X[0])

    state = h[None], c[None]
    fl.fused_lstm(X[:1], layouts.from_flax([nnx.to_pure_dict(nnx.state(cell, nnx.Param))]), state)
    assert_close(state, [[final_h], [final_c]])


@pytest.mark.parametrize("forget_bias", [0.0, 1.0])
def test_tensorflow_1(forget_bias):
    """Against the equations. TensorFlow's own kernel for this cell is in test_keras.py."""
    rng = np.random.default_rng(1)
    kernel, bias = rng.standard_normal((3 + 5, 20)), rng.standard_normal(20)
    h = c = np.zeros((2, 5))
    for x in X:
        i, j, f, o = np.split(np.hstack([x, h]) @ kernel + bias, 4, axis=1)
        c = c / (1 + np.exp(-f - forget_bias)) + np.tanh(j) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    weights = layouts.from_tf1([(kernel, bias)], forget_bias=forget_bias)
    assert_close(fl.fused_lstm(X.astype(float), weights, output="last"), h)


PROJECTED = fl.Weights.random(3, 5, proj_size=2)
KERNELS = [np.ones((3, 8)), np.ones((2, 8))]


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda: layouts.to_keras(PROJECTED), "Keras's LSTM has no place for weight_hr"),
        (lambda: layouts.to_onnx(PROJECTED), "ONNX's LSTM has no place for weight_hr"),
        (lambda: layouts.to_flax(PROJECTED), "Flax's LSTM has no place for weight_hr"),
        (lambda: layouts.to_flax(PROJECTED, "haiku"), "style must be one of"),
        (lambda: layouts.from_keras(KERNELS), r"takes \[layer.get_weights\(\), ...\]"),
        (lambda: layouts.from_keras([]), "at least one layer"),
        (lambda: layouts.from_keras([KERNELS, KERNELS * 2]), "1 direction or all 2"),
        (lambda: layouts.from_keras([[np.ones((3, 6)), np.ones((2, 6))]]), r"shape \[2, 8\]"),
        (lambda: layouts.from_onnx({"W": 0, "R": 0}), "a list with a mapping"),
        (
            lambda: layouts.from_onnx([{"W": None, "R": np.ones((1, 8, 2))}]),
            "a list with a mapping",
        ),
        (lambda: layouts.from_onnx([{"W": np.ones((8, 3)), "R": np.ones((1, 8, 2))}]), "W must"),
        (lambda: layouts.from_flax([{"params": {}}]), r"got \['params'\]"),
        (lambda: layouts.from_flax([{"dense_i": {}, "dense_h": {}}]), "'dense_i' .* a 'kernel'"),
        (lambda: layouts.from_tf1([(np.ones((5, 8)), np.ones(12))], forget_bias=1), "kernel must"),
    ],
)
def test_mistakes_are_named(convert, cause):
    with pytest.raises(ValueError, match=cause):
        convert()
