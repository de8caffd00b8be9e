"""Weights in the memory order of Keras and Flax, which have their own paths in the CPU kernels."""

import numpy as np
import pytest
from tester import assert_close

import fused_lstm as fl
from fused_lstm import _cpu, reference
from fused_lstm._native import GradientBuffers, Options, Upstream


@pytest.mark.parametrize("seed", range(12))
def test_column_major_weights_and_gradients(cpu, seed):
    rng = np.random.default_rng(seed)
    steps, batch, features, extra, hidden = map(int, rng.integers(1, [4, 11, 80, 12, 150]))
    kind, projection = ("float32", "float64")[seed % 2], (0, 0, 70)[seed % 3]
    weights = fl.Weights.random(
        features + extra, hidden, 2, True, projection, dtype=kind, seed=seed
    )
    weights = weights.map(np.asfortranarray)
    x, static = (
        rng.normal(size=s).astype(kind) for s in ((steps, batch, features), (batch, extra))
    )
    expected, backward = reference.fused_lstm_vjp(x, weights, static=static)

    threads = int(rng.integers(1, 4))
    plan = {"threads": threads, "unit_slices": int(rng.integers(1, threads + 1))}
    options, dweights = Options(static=static), weights.map(lambda array: array * np.nan)
    buffers = GradientBuffers(np.empty_like(x), dweights.cells, None, np.empty_like(static))
    with cpu.planned(plan | {"pack": seed % 4 == 3}):
        y, tape = _cpu.forward(x, weights._native, None, None, options, None, None, True, None)
        _cpu.backward(x, weights._native, options, tape, Upstream(y), buffers, None)

    dx, truths, _, dstatic = backward(expected)
    for ours, truth in zip(
        [y, buffers.x, buffers.static, *dweights.arrays()],
        [expected, dx, dstatic, *truths.arrays()],
        strict=True,
    ):
        assert_close(ours, truth, 100 * np.finfo(kind).eps, floor=0)
