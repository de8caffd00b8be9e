"""A model of fused_lstm.keras layers against the same of stock layers, on $KERAS_BACKEND or JAX.

Most times are those of `predict_on_batch` and `train_on_batch`, so they include Keras's own work
for each call, and in training the loss and a step of SGD.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np
import pytest

import fused_lstm as fl
import fused_lstm.keras
from bench.harness import Compare, Contender, Shape, Table

BACKEND = keras.backend.backend()
GOAL = 2.0 if BACKEND == "jax" else None
INFERENCE = Table(f"keras-{BACKEND}-inference", f"Keras on {BACKEND}, predict_on_batch", mean=GOAL)
LAYERS = Table("keras-jax-layers", "Keras on jax, the layers under jax.jit", mean=GOAL)
TRAINING = Table(f"keras-{BACKEND}-training", f"Keras on {BACKEND}, train_on_batch", mean=GOAL)
DROPOUT = Table(f"keras-{BACKEND}-dropout", f"Keras on {BACKEND}, training with recurrent_dropout")


def models(shape: Shape, **settings: Any) -> Iterator[tuple[str, Any]]:
    """Ours and then the stock one, with the same weights."""
    weights = [array for layer in fl.layouts.to_keras(shape.weights()) for array in layer]
    for name, layers in (("fused-lstm", fused_lstm.keras), ("stock", keras.layers)):
        model = keras.Sequential([keras.Input(batch_shape=(shape.batch, shape.steps, shape.input))])
        for _ in range(shape.layers):
            layer = layers.LSTM(
                shape.hidden, return_sequences=True, recurrent_initializer="zeros", **settings
            )
            model.add(layers.Bidirectional(layer) if shape.directions == 2 else layer)
        model.set_weights(weights)
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        yield name, model


def predictors(shape: Shape) -> Iterator[tuple[str, Any]]:
    """A single step is one of a stream. From zeros it would need no recurrent product."""
    for name, model in models(shape, stateful=shape.steps == 1):
        if shape.steps == 1:
            for layer, *state in zip(model.layers, *shape.state(), strict=True):
                for variable, value in zip(layer.states, state, strict=True):
                    variable.assign(value)
        yield name, model


def bench_inference(compare: Compare, shape: Shape) -> None:
    x = shape.x().swapaxes(0, 1).copy()
    ours, stock = (
        Contender(name, partial(model.predict_on_batch, x), read=lambda y: [y])
        for name, model in predictors(shape)
    )
    state = [part.astype(float) for part in shape.state()] if shape.steps == 1 else None
    weights = shape.weights().to(dtype=float)
    expected = fl.fused_lstm(x.astype(float), weights, state, batch_first=True)
    compare(INFERENCE, shape.name, ours, [stock], expected=[expected], flops=shape.flops)


@pytest.mark.skipif(BACKEND != "jax", reason="stateless_call under jax.jit")
def bench_layers(compare: Compare, shape: Shape) -> None:
    """The layers alone, without what `predict_on_batch` adds to both sides."""
    x = jax.device_put(shape.x().swapaxes(0, 1))

    def contender(name: str, model: Any) -> Contender:
        function = jax.jit(model.stateless_call)
        variables = model.trainable_variables, model.non_trainable_variables
        values = [[variable.value for variable in group] for group in variables]
        return Contender(name, lambda: [function(*values, x)[0].block_until_ready()])

    ours, stock = (contender(name, model) for name, model in predictors(shape))
    compare(LAYERS, shape.name, ours, [stock], expected=stock.call(), flops=shape.flops)


def training(shape: Shape, **settings: Any) -> list[Contender]:
    x = shape.x().swapaxes(0, 1).copy()
    target = np.full((shape.batch, shape.steps, shape.directions * shape.hidden), 0.5, np.float32)
    return [
        Contender(name, partial(model.train_on_batch, x, target))
        for name, model in models(shape, **settings)
    ]


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_training(compare: Compare, shape: Shape) -> None:
    ours, stock = training(shape)
    compare(TRAINING, shape.name, ours, [stock])


@pytest.mark.shapes(keep=lambda shape: shape.name in ("rl", "forecast", "ptb-small"))
def bench_recurrent_dropout(compare: Compare, shape: Shape) -> None:
    ours, stock = training(shape, recurrent_dropout=0.25)
    compare(DROPOUT, shape.name, ours, [stock])
