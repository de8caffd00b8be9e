"""What users do to a module: copy it, convert it, wrap or edit its weights, and share it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch_support import (
    assert_same,
    converted,
    loss_of,
    randn,
    twins,
    with_gradients,
)

import fused_lstm.torch as flt


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell"])
def test_pickle_and_deepcopy(kind):
    stock, fused = twins(kind, 3, 4)
    x, file = randn(2, 3), io.BytesIO()
    fused(x)
    torch.save(fused, file)
    file.seek(0)
    clones = torch.load(file, weights_only=False), copy.deepcopy(fused)
    fused.reset_parameters()
    for clone in clones:
        assert type(clone) is type(fused)
        assert_same(with_gradients(clone, x), with_gradients(stock, x))


def test_convert_keeps_modules_parameters_and_hooks():
    class Custom(nn.LSTM):
        pass

    shared, calls, x = nn.LSTM(3, 4, 2), [], torch.randn(5, 2, 3)
    shared.register_forward_hook(lambda *_: calls.append(1))
    model = nn.ModuleList([shared, nn.Sequential(nn.LSTMCell(3, 4)), shared, Custom(3, 4)]).eval()
    parameters, expected = list(model.parameters()), (shared(x), model[1](x[0]))
    assert flt.convert(model) is model
    assert [type(m) for m in (shared, model[1][0], model[3])] == [flt.LSTM, flt.LSTMCell, Custom]
    assert model[0] is model[2] is shared
    assert not shared.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same((shared(x), model[1](x[0])), expected)
    assert len(calls) == 2
    assert type(converted(nn.LSTM(3, 4))) is flt.LSTM


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_masks(reentrant):
    model = flt.LSTM(3, 4, 2, dropout=0.5, dtype=torch.float64)
    parametrize.register_parametrization(model, "weight_hh_l0", nn.Dropout(0.5))
    x, gradients = randn(5, 2, 3), []
    for wrapper in (lambda f, x, **_: f(x), checkpoint):
        torch.manual_seed(0)
        model.zero_grad()
        loss_of(wrapper(lambda x: model(x)[0], x, use_reentrant=reentrant)).backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_same(*gradients)


class Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, weight):
        return weight * self.mask


@pytest.mark.parametrize("how", ["parametrize", "convert", "attribute", "prune"])
def test_weight_dropout(how):
    stock, fused = twins("LSTM", 3, 4)
    mask = (torch.rand(16, 4) < 0.5).double()
    x, raw = randn(5, 2, 3), fused.weight_hh_l0
    if how == "convert":
        fused = copy.deepcopy(stock)
        raw = fused.weight_hh_l0
    if how in ("parametrize", "convert"):
        parametrize.register_parametrization(fused, "weight_hh_l0", Masked(mask))
        assert isinstance(flt.convert(fused), flt.LSTM)
    elif how == "attribute":  # As AWD-LSTM does it.
        del fused._parameters["weight_hh_l0"]
        fused.weight_hh_l0 = raw * mask
    else:
        prune.custom_from_mask(fused, "weight_hh_l0", mask)
    fused.flatten_parameters()
    stock.weight_hh_l0.data *= mask
    for module in (stock, fused):
        loss_of(module(x)).backward()
    assert_same(raw.grad, stock.weight_hh_l0.grad * mask)
    if how in ("parametrize", "convert"):
        assert_same(copy.deepcopy(fused.to("cpu"))(x), stock(x))
        parametrize.remove_parametrizations(fused, "weight_hh_l0")
        assert type(fused) is flt.LSTM
        assert_same(fused(x), stock(x))


def test_edits_to_the_weights_are_seen():
    stock, fused = twins("LSTM", 3, 4)
    x = randn(5, 2, 3)
    fused(x)
    for module in (stock, fused):
        module.weight_hh_l0.data.mul_(2)
        module.bias_ih_l0.data = module.bias_ih_l0.data + 1
        module.weight_ih_l0 = nn.Parameter(module.weight_ih_l0.detach().T.contiguous().T * 3)
        module.bias_hh_l0.requires_grad_(False)
    assert_same(with_gradients(fused, x), with_gradients(stock, x))
    others = {name: torch.randn_like(p) for name, p in stock.named_parameters()}
    assert_same(*(torch.func.functional_call(m, others, (x,)) for m in (fused, stock)))


def test_editing_a_weight_before_backward_is_an_error():
    module = flt.LSTM(3, 4)
    y, _ = module(torch.zeros(5, 2, 3))
    with torch.no_grad():
        module.weight_hh_l0 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_threads_share_a_module():
    stock, fused = twins("LSTM", 3, 4)
    inputs = [randn(steps, 2, 3) for steps in range(1, 9)] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(partial(with_gradients, fused), inputs))
    assert_same(found, [with_gradients(stock, x) for x in inputs])
