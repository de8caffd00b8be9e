"""fused_lstm.keras against the stock layers. Each back end needs a process of its own."""

import importlib.util
import os
import subprocess
import sys
from contextlib import nullcontext

import keras
import numpy as np
import pytest

import fused_lstm as fl
import fused_lstm.keras as fused
from fused_lstm import layouts
from fused_lstm.keras import _backend

# Keras says this of its own recurrent layers too.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

BACKEND = keras.backend.backend()
BATCH, STEPS, INPUT, UNITS = 4, 5, 3, 6
# A full row, padding at either end with a hole, and a row with no step at all.
MASK = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X = normal(BATCH, STEPS, INPUT)
STATE = [normal(BATCH, UNITS, seed=seed) for seed in range(4)]


def to_numpy(tensor):
    return keras.ops.convert_to_numpy(tensor)


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(
            to_numpy(ours), to_numpy(theirs), rtol=tolerance, atol=tolerance, strict=True
        )


def differentiate(layer, call, *arrays):
    """The results of `call(run, *arrays)`, and gradients for the arrays and the layer's weights."""
    variables = layer.trainable_variables
    tensors = [keras.ops.convert_to_tensor(array) for array in arrays]

    def loss(results):
        return sum(keras.ops.sum(keras.ops.sin(each)) for each in keras.tree.flatten(results))

    if BACKEND == "jax":
        import jax

        def pure(values):
            def run(*args, **kwargs):
                others = layer.non_trainable_variables
                return layer.stateless_call(values[len(arrays) :], others, *args, **kwargs)[0]

            results = call(run, *values[: len(arrays)])
            return loss(results), results

        values = tensors + [variable.value for variable in variables]
        return jax.jit(jax.grad(pure, has_aux=True))(values)[::-1]
    if BACKEND == "torch":
        import torch

        results = call(layer, *(tensor.requires_grad_() for tensor in tensors))
        sources = tensors + [variable.value for variable in variables]
        return results, torch.autograd.grad(loss(results), sources)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(tensors)
        results = call(layer, *tensors)
        total = loss(results)
    return results, [tf.convert_to_tensor(g) for g in tape.gradient(total, tensors + variables)]


def pair(wrap=lambda layer: layer, **settings):
    """A fused layer and a stock one, with the same weights."""
    layers = [
        wrap(kind(UNITS, kernel_initializer="zeros", recurrent_initializer="zeros", **settings))
        for kind in (fused.LSTM, keras.layers.LSTM)
    ]
    for layer in layers:
        layer.build(X.shape)
        layer.set_weights([normal(*v.shape, seed=n) / 2 for n, v in enumerate(layer.weights)])
    return layers


@pytest.fixture
def native_calls(monkeypatch):
    """What the layers hand to the kernels, whether it runs at once or is traced."""
    calls = []
    for name in ("lstm", "embed"):
        native = getattr(_backend._module, name)

        def counted(*arguments, native=native, name=name):
            calls.append(name)
            return native(*arguments)

        monkeypatch.setattr(_backend._module, name, counted)
    return calls


@pytest.mark.parametrize(
    ("settings", "masked"),
    [
        ({"return_sequences": True}, False),
        ({"go_backwards": True, "use_bias": False}, False),
        ({}, True),
        ({"return_sequences": True}, True),
        ({"return_sequences": True, "go_backwards": True}, True),
        ({"zero_output_for_mask": True, "go_backwards": True}, True),
        ({"return_sequences": True, "wrap": keras.layers.Bidirectional}, False),
        ({"return_sequences": True, "wrap": keras.layers.Bidirectional}, True),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else f"masked={value}",
)
def test_matches_the_stock_layer(native_calls, settings, masked):
    def call(run, x, *state):
        mask = keras.ops.convert_to_tensor(MASK) if masked else None
        return run(x, initial_state=list(state), mask=mask, training=masked)

    state = STATE if "wrap" in settings else STATE[:2]
    layers = pair(return_state=True, **settings)
    assert_close(*(differentiate(layer, call, X, *state) for layer in layers))
    assert native_calls


def both_ways(**arguments):
    def wrap(layer):
        layers = fused if isinstance(layer, fused.LSTM) else keras.layers
        return layers.Bidirectional(layer, **arguments)

    return wrap


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("settings", "arguments", "count"),
    [
        ({"return_sequences": True, "return_state": True}, {}, 1),
        ({"return_state": True, "use_bias": False}, {}, 1),
        ({}, {}, 1),
        ({"return_sequences": True}, {"merge_mode": "sum"}, 2),
    ],
)
def test_bidirectional_matches_the_stock_wrapper(native_calls, settings, arguments, count, masked):
    def call(run, x, *state):
        mask = keras.ops.convert_to_tensor(MASK) if masked else None
        return run(x, initial_state=list(state) or None, mask=mask)

    state = STATE if settings else []
    layers = pair(both_ways(**arguments), **settings)
    assert_close(*(differentiate(layer, call, X, *state) for layer in layers))
    assert len(native_calls) == count


def test_bidirectional_draws_masks_for_each_direction(native_calls):
    layer = fused.Bidirectional(fused.LSTM(64, dropout=0.5))
    layer.build((1, 1, 64))
    layer.backward_layer.set_weights(layer.forward_layer.get_weights())
    x = normal(1, 1, 64)
    np.testing.assert_array_equal(*np.split(to_numpy(layer(x)), 2, axis=1))
    assert not np.allclose(*np.split(to_numpy(layer(x, training=True)), 2, axis=1))
    assert len(native_calls) == 2


@pytest.mark.parametrize("settings", [{"activation": "relu"}, {"unroll": True}])
def test_other_settings_use_the_loop_of_keras(native_calls, settings):
    assert_close(*(layer(X[:, :2]) for layer in pair(**settings)))
    assert not native_calls


def test_a_mask_reaches_through_a_stack():
    layers = [fused.LSTM(UNITS, return_sequences=True), fused.LSTM(UNITS)]
    for layer in layers:
        layer.supports_masking = True
    model = keras.Sequential([fused.EmbeddingDropout(9, INPUT, mask_zero=True), *layers])
    assert_close(model(np.array([[0, 1, 0, 2, 0]])), model(np.array([[1, 2]])), 1e-7)


def test_unfused(native_calls):
    ours, stock = pair()
    with fused.unfused():
        assert_close(ours(X), stock(X))
    assert not native_calls
    assert_close(ours(X), stock(X))
    assert native_calls


def test_mixed_precision():
    narrow, wide = pair(dtype="mixed_bfloat16")[0], pair()[0]
    (y, gradients), expected = (
        differentiate(layer, lambda run, x: run(x), X) for layer in (narrow, wide)
    )
    assert keras.backend.standardize_dtype(y.dtype) == "bfloat16"
    assert_close((keras.ops.cast(y, "float32"), gradients), expected, 0.03)


def test_stateful_training_follows_the_stock_layer():
    outcomes = []
    for layer in pair(stateful=True, return_sequences=True):
        model = keras.Sequential([keras.Input(batch_shape=X.shape), layer])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        losses = [model.train_on_batch(x, normal(BATCH, STEPS, UNITS)) for x in (X, -X, X)]
        outcomes.append((np.float32(losses), layer.get_weights(), [*map(to_numpy, layer.states)]))
    assert_close(*outcomes)


def test_dropout_is_the_kernels(native_calls):
    ours, stock = pair(dropout=0.3, recurrent_dropout=0.5, return_sequences=True, seed=7)
    weights = layouts.from_keras([ours.get_weights()])
    dropout = fl.Dropout(input=0.3, recurrent=0.5, seed=7 << 32)
    y, backward = fl.fused_lstm_vjp(X, weights, batch_first=True, dropout=dropout)
    expected = backward(np.cos(y))
    actual = differentiate(ours, lambda run, x: run(x, training=True), X)
    assert_close(actual, (y, expected.x, layouts.to_keras(expected.weights)))

    first, second = (to_numpy(ours(X, training=True)) for _ in range(2))
    assert not np.allclose(first, second)
    assert_close(ours(X), stock(X))


def test_embedding_is_the_kernels():
    ids, table = np.arange(BATCH * STEPS).reshape(BATCH, STEPS) % 3, normal(9, INPUT)
    layer = fused.EmbeddingDropout(9, INPUT, rate=0.5, seed=7, weights=table)
    x, backward = fl.embedding_dropout_vjp(ids, table, 0.5, batch_first=True, seed=7 << 32)
    dtable = np.zeros_like(table)
    backward(np.cos(x)).add_to(dtable)
    assert_close(differentiate(layer, lambda run: run(ids, training=True)), (x, dtable))
    assert_close(layer(ids), table[ids])


@pytest.mark.parametrize("scope", ["sequence", "batch", "token"])
@pytest.mark.parametrize("context", [fused.unfused, nullcontext])
def test_embedding_scopes(scope, context):
    ids = np.broadcast_to(np.arange(400), (2, 2, 400)).copy()  # Each row has each word twice.
    table = np.ones((400, 1), np.float32)
    layer = fused.EmbeddingDropout(400, 1, rate=0.75, scope=scope, seed=0, weights=table)
    with context():
        x = to_numpy(layer(ids, training=True))[..., 0]
    assert set(x.ravel()) == {0, 4}
    assert abs(np.mean(x == 0) - 0.75) < 0.08
    assert np.array_equal(x[:, 0], x[:, 1]) == (scope != "token")
    assert np.array_equal(x[0], x[1]) == (scope == "batch")


def test_embedding_refuses_bad_settings():
    with pytest.raises(ValueError, match="rate must be between 0 and 1"):
        fused.EmbeddingDropout(9, 3, rate=1.5)
    with pytest.raises(ValueError, match="scope must be one of"):
        fused.EmbeddingDropout(9, 3, scope="word")


def test_a_model_fits_saves_and_trades_weights_with_the_stock_one(tmp_path, native_calls):
    def build(embedding, kind):
        recurrent = both_ways()(kind(UNITS, recurrent_dropout=0.1))
        layers = [keras.Input((None,), dtype="int32"), embedding, recurrent, keras.layers.Dense(1)]
        return keras.Sequential(layers)

    keras.utils.set_random_seed(0)
    ids = np.random.default_rng(0).integers(9, size=(32, STEPS))
    model = build(fused.EmbeddingDropout(9, 8, 0.1, mask_zero=True), fused.LSTM)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    target = np.float32(ids[:, :1] % 2)
    losses = model.fit(ids, target, epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert {"lstm", "embed"} == set(native_calls)

    expected = model.predict_on_batch(ids)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[1].backward_layer) is fused.LSTM
    assert loaded.layers[0].rate == 0.1
    assert_close(loaded.predict_on_batch(ids), expected)

    stock = build(keras.layers.Embedding(9, 8, mask_zero=True), keras.layers.LSTM)
    stock.set_weights(model.get_weights())
    assert_close(stock.predict_on_batch(ids), expected)


def test_layouts():
    weights = fl.Weights.random(INPUT, UNITS, 2, bidirectional=True, seed=0)
    y, layers = X, []
    for arrays in layouts.to_keras(weights):
        layers.append(keras.layers.Bidirectional(keras.layers.LSTM(UNITS, return_sequences=True)))
        layers[-1].build(y.shape)
        layers[-1].set_weights(arrays)
        y = layers[-1](y)
    back = layouts.from_keras([layer.get_weights() for layer in layers])
    for each in (weights, back):
        assert_close(fl.fused_lstm(X, each, batch_first=True), y)


if BACKEND == "tensorflow":

    def test_weights_of_tensorflow_1():
        import tensorflow as tf

        kernel, bias = normal(INPUT + UNITS, 4 * UNITS), normal(4 * UNITS)
        x, zeros, no_peephole = X.swapaxes(0, 1), STATE[0] * 0, bias[:UNITS] * 0
        *_, y = tf.raw_ops.BlockLSTM(
            seq_len_max=STEPS, x=x, cs_prev=zeros, h_prev=zeros, w=kernel, b=bias, forget_bias=0.7,
            wci=no_peephole, wcf=no_peephole, wco=no_peephole, cell_clip=-1,
        )  # fmt: skip
        assert_close(fl.fused_lstm(x, layouts.from_tf1([(kernel, bias)], forget_bias=0.7)), y)

    def test_xla_and_export_use_the_loop_of_keras(tmp_path, native_calls):
        import tensorflow as tf

        ours, stock = pair()
        assert_close(tf.function(ours, jit_compile=True)(X), stock(X))
        assert not native_calls
        model = keras.Sequential([keras.Input(X.shape[1:]), ours])
        with pytest.raises(ValueError, match=r"use `with fused_lstm\.keras\.unfused"):
            model.export(tmp_path, verbose=False)
        native_calls.clear()
        with fused.unfused():
            model.export(tmp_path, verbose=False)
        exported = tf.saved_model.load(tmp_path)
        assert_close(exported.serve(X), stock(X))
        assert not native_calls


if BACKEND == "jax":

    @pytest.mark.parametrize("backend", ["torch", "tensorflow"])
    def test_on_another_back_end(backend):
        if importlib.util.find_spec(backend) is None:
            pytest.skip(f"{backend} is not installed")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}, check=True)
