"""Who owns the memory of results and of the graph."""

import weakref

import pytest
import torch
from torch_support import (
    assert_same,
    floats,
    randn,
    twins,
    with_gradients,
)

import fused_lstm as fl
import fused_lstm.torch as flt


def test_recycled_memory_is_not_reused_while_a_result_holds_it():
    stock, fused = twins("LSTM", 96, 96, batch_first=True)
    fused.weight_hh_l0.data = fused.weight_hh_l0.data.T.contiguous().T
    inputs = [randn(40, 10, 96) for _ in range(3)]
    found = [with_gradients(fused, x) for x in inputs]
    assert found[0][0][0].nbytes >= fl._cpu.LEAST_RECYCLED
    assert [g.stride() for g in found[0][1][1:]] == [p.stride() for p in fused.parameters()]
    assert_same(found, [with_gradients(stock, x) for x in inputs])


@pytest.mark.parametrize("batch", [2, 2000])
def test_results_have_the_stock_layout_and_may_be_edited(batch):
    stock, fused = twins("LSTM", 5, 7, batch_first=True)
    x = randn(batch, 3, 5)
    assert [t.stride() for t in floats(fused(x))] == [t.stride() for t in floats(stock(x))]
    y, (h, c) = fused(x)
    h.detach_(), c.zero_()
    (expected,) = torch.autograd.grad(stock(x)[0].relu().sum(), x)
    assert_same(torch.autograd.grad(y.relu_().sum(), x)[0], expected)
    for part in flt.LSTMCell(5, 7, dtype=torch.float64)(x[0]):
        assert not part.detach_().requires_grad


def test_a_graph_is_freed_without_the_garbage_collector():
    module, saved = flt.LSTM(3, 4, 2, dropout=0.1), []

    def keep(tensor):
        saved.append(weakref.ref(copied := tensor.detach()))
        return copied

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        results = module(torch.zeros(5, 2, 3), module.zero_state(2), inplace=True)
    assert all(reference() is not None for reference in saved)
    del results
    assert saved
    assert all(reference() is None for reference in saved)
