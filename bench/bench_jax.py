"""fused_lstm.jax against a jitted `lax.scan` whose input product is hoisted out of the loop.

Both take their weights as arguments of the jitted function, and neither packs them ahead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fused_lstm as fl
import fused_lstm.jax
from bench.harness import Compare, Contender, Shape, Table

INFERENCE = Table("jax-inference", "JAX, inference", mean=2.0)
TRAINING = Table("jax-training", "JAX, forward and backward", mean=2.0)
EMBEDDING = Table("jax-embedding", "JAX, word-type dropout on 10,000 words")

Lstm = Callable[[Any, Any, Any], Any]


def scanned(x: Any, layers: Any, state: Any, unroll: int, transposed: bool) -> Any:
    """`layers` has a (weight_ih, weight_hh, bias) for each direction of each layer."""

    def product(rows: Any, matrix: Any) -> Any:
        return jnp.tensordot(rows, matrix, (-1, 0 if transposed else 1))

    def step(weight_hh: Any, carry: Any, projected: Any) -> Any:
        i, f, g, o = jnp.split(projected + product(carry[0], weight_hh), 4, axis=-1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    finals: list[Any] = []
    for layer in layers:
        outputs = []
        for direction, (weight_ih, weight_hh, bias) in enumerate(layer):
            carry = state[0][len(finals)], state[1][len(finals)]
            projected = product(x, weight_ih) + bias
            final, y = jax.lax.scan(
                partial(step, weight_hh), carry, projected, reverse=direction == 1, unroll=unroll
            )
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, axis=-1)
    return x, [jnp.stack(parts) for parts in zip(*finals, strict=True)]


def race(compare: Compare, table: Table, shape: Shape, task: Callable[[Lstm], Lstm]) -> None:
    """`task` gives the function to time. Its first result must not depend on the layout."""
    keras_layers = fl.layouts.to_keras(shape.weights())
    x, state = jax.device_put((shape.x(), shape.state()))

    def contender(name: str, lstm: Lstm, weights: Any, setting: str = "") -> Contender:
        function, weights = jax.jit(task(lstm)), jax.device_put(weights)

        def call() -> Any:
            return function(x, weights, state)[0].block_until_ready()

        return Contender(name, call, setting, read=lambda first: [first])

    def scan(unroll: int, transposed: bool) -> Contender:
        layers = [
            [
                [array if transposed else array.T.copy() for array in layer[start : start + 3]]
                for start in range(0, len(layer), 3)
            ]
            for layer in keras_layers
        ]
        lstm = partial(scanned, unroll=unroll, transposed=transposed)
        layout = "[input, gates]" if transposed else "[gates, input]"
        return contender("lax.scan", lstm, layers, f"{layout}, unroll={unroll}")

    subject = contender(
        "fused-lstm", fused_lstm.jax.fused_lstm, fl.layouts.from_keras(keras_layers)
    )
    peers = [scan(1, True), scan(1, False), *[scan(4, True)] * (shape.steps > 1)]
    flops = shape.flops * (3 if table is TRAINING else 1)
    compare(table, shape.name, subject, peers, expected=[np.array(peers[0].call())], flops=flops)


def bench_inference(compare: Compare, shape: Shape) -> None:
    race(compare, INFERENCE, shape, lambda lstm: lstm)


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_training(compare: Compare, shape: Shape) -> None:
    """The gradients of x and of the weights."""

    def task(lstm: Lstm) -> Lstm:
        return jax.grad(lambda *arguments: jnp.square(lstm(*arguments)[0]).sum(), (0, 1))

    race(compare, TRAINING, shape, task)


@pytest.mark.parametrize("direction", ["forward", "gradient"])
@pytest.mark.shapes(keep=lambda shape: shape.name in ("ptb-small", "ptb-large"))
def bench_embedding(compare: Compare, shape: Shape, direction: str) -> None:
    """Against a gather, and a draw keyed by sequence and word for each token."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    table = jax.device_put(rng.standard_normal((10_000, shape.input), np.float32))
    ids = jax.device_put(rng.integers(len(table), size=(shape.steps, shape.batch)))

    def fused(table: Any, ids: Any, key: Any) -> Any:
        return fused_lstm.jax.embedding_dropout(ids, table, 0.1, batch_first=False, seed=key)

    def plain(table: Any, ids: Any, key: Any) -> Any:
        def kept(word: Any) -> Any:
            return jax.random.bernoulli(jax.random.fold_in(key, word), 0.9)

        mask = jnp.vectorize(kept)(ids + len(table) * jnp.arange(shape.batch))
        return table[ids] * (mask / 0.9)[..., None]

    def contender(name: str, embed: Any) -> Contender:
        gradient = jax.grad(lambda *arguments: jnp.square(embed(*arguments)).sum())
        function = jax.jit(embed if direction == "forward" else gradient)
        return Contender(name, lambda: function(table, ids, key).block_until_ready())

    ours, theirs = contender("fused-lstm", fused), contender("jax.numpy", plain)
    compare(EMBEDDING, f"{shape.name}, {direction}", ours, [theirs])
