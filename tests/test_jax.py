"""fused_lstm.jax against a `lax.scan`, and against the reference for the other options."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fused_lstm as fl
import fused_lstm.jax as fused
from fused_lstm import layouts, reference

STEPS, BATCH, INPUT, HIDDEN = 5, 3, 4, 6
WEIGHTS = fl.Weights.random(INPUT, HIDDEN, 2, bidirectional=True, seed=0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def flags(*shape, seed=0):
    return normal(*shape, seed=seed) > -0.5


X = normal(STEPS, BATCH, INPUT)
STATE = fl.State(normal(4, BATCH, HIDDEN), normal(4, BATCH, HIDDEN, seed=1))
TABLE = normal(7, INPUT)
IDS = np.random.default_rng(0).integers(7, size=(STEPS, BATCH))


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def scanned(x, weights, state):
    finals = []
    for layer in range(weights.num_layers):
        outputs = []
        for direction in range(weights.directions):
            index = layer * weights.directions + direction
            w_ih, w_hh, b_ih, b_hh, *_ = weights.cells[index]

            def step(carry, z, w_hh=w_hh):
                i, f, g, o = jnp.split(z + carry[0] @ w_hh.T, 4, axis=-1)
                c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (h, c), h

            carry = state[0][index], state[1][index]
            final, y = jax.lax.scan(step, carry, x @ w_ih.T + b_ih + b_hh, reverse=direction == 1)
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, axis=-1)
    return x, fl.State(*map(jnp.stack, zip(*finals, strict=True)))


def loss_of(function):
    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(results))

    return loss


def with_gradients(function, *arguments):
    gradient = jax.grad(loss_of(function), range(len(arguments)))
    return jax.jit(lambda *each: (function(*each), gradient(*each)))(*arguments)


def test_matches_a_scan():
    expected = with_gradients(scanned, X, WEIGHTS, STATE)
    assert_close(with_gradients(fused.fused_lstm, X, WEIGHTS, STATE), expected)
    assert_close(fused.fused_lstm(X, WEIGHTS, STATE), expected[0])
    assert_close(fused.fused_lstm(X, WEIGHTS.pack(), STATE), expected[0])
    for argument, gradient in enumerate(expected[1]):  # Eagerly, and each without the others.
        assert_close(jax.grad(loss_of(fused.fused_lstm), argument)(X, WEIGHTS, STATE), gradient)


def test_float64():
    with jax.enable_x64():
        arguments = jax.tree.map(np.float64, (X, fl.Weights(WEIGHTS.cells[:1]), STATE))
        arguments = *arguments[:2], jax.tree.map(lambda part: part[:1], arguments[2])
        actual = with_gradients(fused.fused_lstm, *arguments)
        assert_close(actual, with_gradients(scanned, *arguments), 1e-12)
        with pytest.raises(TypeError, match="x must be float32 to go with float32 weights"):
            fused.fused_lstm(arguments[0], WEIGHTS)


def test_bfloat16_is_computed_in_float32():
    narrow = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (X, WEIGHTS, STATE))
    actual = with_gradients(fused.fused_lstm, *narrow)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"bfloat16"}
    wide = partial(jax.tree.map, np.float32)
    assert_close(wide(actual[0]), fused.fused_lstm(*wide(narrow)), 2**-8)


DROPOUT = fl.Dropout(0.2, 0.3, 0.4, 0.1, seed=2**63 + 5, step_offset=2**32 + 7)


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [5, 0, 2], "reverse": True, "output": "last"},
        {"mask": flags(STEPS, BATCH), "reset": ~flags(STEPS, BATCH, seed=1), "output": "none"},
        {"dropout": DROPOUT},
        {"dropout": DROPOUT._replace(training=False, seed=None), "batch_first": True},
    ],
)
@pytest.mark.parametrize("tokens", [False, True])
def test_options_match_the_reference(options, tokens):
    weights = fl.Weights.random(INPUT + 2, HIDDEN, 2, True, proj_size=3, biases=1, seed=1)
    state, static = fl.State(STATE.h[..., :3].copy(), STATE.c.copy()), normal(BATCH, 2)
    ids, x = (each.swapaxes(0, 1) if "batch_first" in options else each for each in (IDS, X))

    def source(array):
        return fl.Tokens(ids, array, 0.3, 11, padding_idx=2) if tokens else array

    def function(array, weights, state, static):
        x = source(array)
        return fused.fused_lstm(x, weights, state, static=static, return_cells=True, **options)

    array = TABLE if tokens else x
    results, gradients = with_gradients(function, array, weights, state, static)

    cells = np.empty((STEPS, 4, BATCH, HIDDEN))
    y, backward = reference.fused_lstm_vjp(
        source(array), weights, state, static=static, cells=cells, **options
    )
    assert_close(results, (y, state, cells))
    expected = backward(*jax.tree.map(np.cos, (y, state, cells)))
    dx = expected.x
    if tokens:
        dx = np.zeros(TABLE.shape)
        expected.x.add_to(dx)
    assert_close(gradients, (dx, *expected[1:]))


def test_a_plain_call_does_not_enter_python():
    (cell,) = fl.Weights.random(INPUT, HIDDEN, seed=0).cells
    weights = fl.Weights([cell._replace(peepholes=normal(3, HIDDEN))])
    options = {"clip": 0.3, "coupled": True, "reverse": True}
    function = jax.jit(partial(fused.fused_lstm, **options))
    assert "callback" not in function.lower(X, weights).as_text()
    assert_close(function(X, weights)[0], reference.fused_lstm(X, weights, **options))


def test_the_state_is_the_carry_of_a_scan():
    weights = fl.Weights.random(INPUT, HIDDEN, 4, seed=0)

    def in_steps(x, weights, state):
        @jax.checkpoint
        def chunk(state, x):
            return fused.fused_lstm(x[None], weights, state)[::-1]

        state, y = jax.lax.scan(chunk, state, x)
        return y[:, 0], state

    arguments = X, weights, tuple(STATE)
    assert_close(with_gradients(in_steps, *arguments), with_gradients(fused.fused_lstm, *arguments))


@pytest.mark.parametrize("batch_first", [False, True])
def test_vmap_over_sequences_is_one_call(batch_first):
    x, mask = normal(STEPS, STEPS, 2, INPUT), flags(2, STEPS, STEPS)
    state = fl.State(normal(4, STEPS, HIDDEN), normal(4, STEPS, HIDDEN, 2))

    def one(x, weights, state, mask):
        options = {"mask": mask, "batch_first": batch_first, "return_cells": True}
        return fused.fused_lstm(x, weights, state, lengths=[5, 4, 3, 2, 1], **options)

    def mapped(x, weights, state):
        return jax.vmap(one, (2, None, fl.State(None, 3), 0))(x, weights, state, mask)

    def looped(x, weights, state):
        each = [one(x[:, :, n], weights, (state.h, state.c[..., n]), mask[n]) for n in range(2)]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *each)

    assert_close(*(with_gradients(each, x, WEIGHTS, state) for each in (mapped, looped)))
    program = jax.jit(jax.grad(loss_of(mapped), 1)).lower(x, WEIGHTS, state).as_text()
    assert program.count("custom_call") == 2  # Forward and backward.
    assert "while" not in program


def test_vmap_over_models_seeds_and_gradients():
    def one(weights, x, seed):
        return fused.fused_lstm(x, weights, output="last", dropout=fl.Dropout(0.5, seed=seed))

    models = [WEIGHTS, WEIGHTS.map(np.negative)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *models)
    both = jax.jit(lambda *arguments: (one(*arguments), jax.grad(loss_of(one))(*arguments)))
    xs, keys = np.stack([X, -X]), jax.random.split(jax.random.key(0))
    for axes, arguments, second in [
        ((0, None, None), (stacked, X, keys[0]), (models[1], X, keys[0])),
        ((None, 0, None), (WEIGHTS, xs, keys[0]), (WEIGHTS, -X, keys[0])),
        ((None, None, 0), (WEIGHTS, X, keys), (WEIGHTS, X, keys[1])),
    ]:
        results = jax.jit(jax.vmap(both, axes))(*arguments)
        assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[1], results), both(*second))


def test_shard_map_sums_the_gradients_of_replicated_weights():
    def local(table, weights, ids):
        x = fused.embedding_dropout(ids, table, 0, batch_first=False)
        return loss_of(fused.fused_lstm)(x, weights)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:BATCH], "rows")
    assert mesh.size == BATCH

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P(None, "rows")), out_specs=jax.P())
    def sharded(*arguments):
        return jax.lax.psum(local(*arguments), "rows")

    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(TABLE, WEIGHTS, IDS) for f in (sharded, local)))


def test_weights_are_a_pytree_of_anything():
    assert "weight_hh=(24, 6)" in repr(jax.tree.map(np.shape, WEIGHTS))
    path, _ = jax.tree.leaves_with_path(WEIGHTS)[5]
    assert jax.tree_util.keystr(path) == ".cells[1].weight_hh"
    assert jax.tree.map(np.float64, WEIGHTS).dtype == "float64"


def test_flax_parameters_can_be_trained_in_their_own_layout():
    weights = fl.Weights.random(INPUT, HIDDEN, biases=1, seed=0)
    in_flax = jax.grad(loss_of(lambda cells: fused.fused_lstm(X, layouts.from_flax(cells))))
    direct = jax.grad(loss_of(partial(fused.fused_lstm, X)))
    assert_close(
        jax.jit(in_flax)(layouts.to_flax(weights)),
        jax.jit(lambda w: layouts.to_flax(direct(w)))(weights),
    )


def test_trained_weights_serve_the_numpy_interface(tmp_path):
    trained = jax.tree.map(jnp.asarray, WEIGHTS)
    trained.save(tmp_path / "lstm")
    for weights in (trained, trained.pack(), trained.to(), fl.Weights.load(tmp_path / "lstm")):
        assert_close(
            fl.fused_lstm(X, weights, weights.zero_state(BATCH)), fl.fused_lstm(X, WEIGHTS)
        )


@pytest.mark.parametrize("scope", ["sequence", "batch", "token"])
def test_embedding(scope):
    options = {"batch_first": True, "scope": scope, "padding_idx": 3}
    x, backward = reference.embedding_dropout_vjp(IDS, TABLE, 0.4, seed=-9, **options)
    dtable = np.zeros(TABLE.shape)
    backward(np.cos(x)).add_to(dtable)

    def embed(table):
        return fused.embedding_dropout(IDS, table, 0.4, seed=jnp.int32(-9), **options)

    assert_close(with_gradients(embed, TABLE), (x, dtable))
    assert_close(jax.vmap(embed)(np.stack([TABLE, -TABLE])), np.stack([x, -x]))


def test_keys_choose_the_masks():
    ids = np.arange(70).reshape(10, 7) % 7
    embed = jax.jit(
        lambda key: fused.embedding_dropout(ids, TABLE, 0.5, batch_first=True, seed=key)
    )
    for make in (jax.random.key, jax.random.PRNGKey):
        np.testing.assert_array_equal(embed(make(0)), embed(make(0)))
        assert not np.array_equal(embed(make(0)), embed(make(1)))
    np.testing.assert_array_equal(
        fused.embedding_dropout(ids, TABLE, 0, batch_first=True), TABLE[ids]
    )


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"x": X[..., 1:]}, ValueError, "x must have shape"),
        ({"x": X[0]}, ValueError, "x must have shape"),
        ({"x": X.astype(int)}, TypeError, "x must be float32"),
        ({"weights": WEIGHTS.state_dict()}, TypeError, "weights must be Weights"),
        ({"state": STATE.h}, TypeError, r"state must be an \(h, c\) pair"),
        ({"state": (STATE.h, STATE.c[1:])}, ValueError, "state.c must have shape"),
        ({"lengths": [1.0, 2.0, 3.0]}, TypeError, "lengths must hold integers"),
        ({"mask": flags(BATCH, STEPS)}, ValueError, "mask must have shape"),
        ({"output": "first"}, ValueError, "output must be one of"),
        (
            {"dropout": fl.Dropout(0.5)},
            TypeError,
            "dropout.seed must be an integer or a jax.random",
        ),
        ({"dropout": fl.Dropout(1.5, seed=0)}, ValueError, "between 0 and 1"),
        ({"x": fl.Tokens(IDS, TABLE, 0.5)}, TypeError, "the seed of Tokens must be"),
    ],
)
def test_mistakes_are_refused_while_tracing(changes, error, cause):
    with pytest.raises(error, match=cause):
        jax.eval_shape(lambda: fused.fused_lstm(**{"x": X, "weights": WEIGHTS, **changes}))


def test_what_has_no_gradient_says_so():
    with pytest.raises(TypeError, match="packed weights are for inference"):
        jax.grad(loss_of(fused.fused_lstm))(X, WEIGHTS.pack())
    with pytest.raises(ValueError, match="have no gradient"):
        jax.grad(loss_of(partial(fused.fused_lstm, clip=1.0)))(X, WEIGHTS)


def test_a_bad_index_is_reported_when_the_call_runs():
    with pytest.raises(Exception, match=r"fused_lstm: lengths"):
        jax.block_until_ready(fused.fused_lstm(X, WEIGHTS, lengths=[1, STEPS + 1, 1]))
    with pytest.raises(Exception, match=r"IndexError.*ids"):
        fused.embedding_dropout(IDS + 1, TABLE, 0, batch_first=True).block_until_ready()


@pytest.mark.parametrize("sizes", [(0, BATCH), (STEPS, 0)])
def test_empty_axes(sizes):
    x, state = normal(*sizes, INPUT), jax.tree.map(lambda part: part[:, : sizes[1]], STATE)
    (y, final), (_, dweights, _) = with_gradients(fused.fused_lstm, x, WEIGHTS, state)
    assert y.shape == (*sizes, 2 * HIDDEN)
    assert_close((final, dweights), (state, WEIGHTS.map(np.zeros_like)))
