"""Weights in the memory order of Keras and Flax, which have their own paths in the CPU kernels."""

import numpy as np
import pytest

import fused_lstm as fl
from fused_lstm import _cpu, reference
from fused_lstm._native import GradientBuffers, Options, Upstream


@pytest.fixture(params=_cpu.instruction_sets())
def isa(request):
    before = _cpu.instruction_set()
    _cpu.use_instruction_set(request.param)
    yield
    _cpu.use_instruction_set(before)
    _cpu.force_plan()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", range(12))
def test_column_major_weights_and_gradients(seed):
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
    _cpu.force_plan(threads, int(rng.integers(1, threads + 1)), pack=seed % 4 == 3)
    options, dweights = Options(static=static), weights.map(lambda array: array * np.nan)
    y, tape = _cpu.forward(x, weights._native, None, None, options, None, None, True, None)
    buffers = GradientBuffers(np.empty_like(x), dweights.cells, None, np.empty_like(static))
    _cpu.backward(x, weights._native, options, tape, Upstream(y), buffers, None)

    dx, truths, _, dstatic = backward(expected)
    for ours, truth in zip(
        [y, buffers.x, buffers.static, *dweights.arrays()],
        [expected, dx, dstatic, *truths.arrays()],
        strict=True,
    ):
        bound = 100 * np.finfo(kind).eps * np.abs(truth).max()
        np.testing.assert_allclose(ours, truth, rtol=0, atol=bound)
