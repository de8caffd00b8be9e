"""float32 is float32: about as close to float64 as PyTorch's result."""

import functools

import numpy as np
import pytest
import torch
from cases import Case, build
from peer import run_pytorch
from tester import run, run_on

import fused_lstm as fl
from fused_lstm import reference

MODEL = Case(steps=20, batch=6, input=40, hidden=72, layers=2, biases=0, upstream="y h c")


@functools.cache
def yardsticks(scale):
    """A call whose activations are about `scale`, its exact results, and PyTorch's in float32."""
    call = build(MODEL)
    for array in (call.x, *call.state):
        array *= scale
    call = call.map(lambda array, _: array.astype(np.float32))
    exact = run(reference, call.map(lambda array, _: array.astype(np.float64)), backward=True)
    return call, exact, run_pytorch(call)


@pytest.mark.parametrize("scale", [4, 1, 1e-3, 1e-10])
def test_float32_is_about_as_close_to_float64_as_pytorch(device, scale):
    call, exact, peer = yardsticks(scale)
    ours = run_on(device, MODEL, backward=True, call=call)
    packed = run_on(device, MODEL.but(pack="float32"), call=call)
    for name, result in [*ours.items(), *packed.items()]:
        error, allowed = (np.linalg.norm(r - exact[name]) for r in (result, peer[name]))
        assert error <= 2 * allowed, name


def test_fading_gradients_are_flushed_and_the_callers_mode_is_restored():
    weights = fl.Weights.random(4, 16, seed=0)
    y, backward = fl.fused_lstm_vjp(np.ones((400, 2, 4), np.float32), weights, output="last")
    dx = np.abs(backward(y).x)
    assert dx[-1].all()
    assert not dx[0].any()
    assert not ((dx > 0) & (dx < np.finfo(np.float32).tiny)).any()
    # PyTorch computes on the very threads that the kernels used.
    assert (torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32).all()
