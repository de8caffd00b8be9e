"""What the tests of fused_lstm.torch share."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fused_lstm.torch as flt

on_each_device = pytest.mark.parametrize(
    "place",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
            ],
        ),
    ],
)


def twins(kind, *args, dtype=torch.float64, **kwargs):
    """A stock module and a fused one with its checkpoint."""
    torch.manual_seed(0)
    stock = getattr(torch.nn, kind)(*args, dtype=dtype, **kwargs)
    fused = getattr(flt, kind)(*args, dtype=dtype, **kwargs)
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def converted(model):
    return flt.convert(copy.deepcopy(model))


def floats(results):
    return [t for t in tree_leaves(results) if torch.is_tensor(t) and t.is_floating_point()]


def loss_of(results):
    """Depends on every element, each in its own way."""
    return sum(
        (t * torch.arange(t.numel(), device=t.device).view(t.shape).cos()).sum()
        for t in floats(results)
    )


def with_gradients(module, *args, **kwargs):
    """The results of a call, then the gradients of its arguments and of the parameters."""
    results = module(*args, **kwargs)
    wanted = [t for t in floats([args, kwargs, list(module.parameters())]) if t.requires_grad]
    return results, torch.autograd.grad(loss_of(results), wanted, materialize_grads=True)


def assert_same(actual, expected, **tolerances):
    if not tolerances and all(t.dtype == torch.float64 for t in floats(expected)):
        tolerances = {"rtol": 1e-11, "atol": 1e-11}
    torch.testing.assert_close(actual, expected, **tolerances)


def randn(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
