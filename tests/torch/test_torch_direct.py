"""The plain interface, called on PyTorch's tensors."""

import pytest
import torch
from torch_support import assert_same, twins

import fused_lstm as fl


@pytest.fixture
def stock():
    return twins("LSTM", 3, 4, dtype=torch.float32)[0]


def test_tensors_in_tensors_out(stock):
    weights, x = fl.Weights.from_state_dict(stock.state_dict()), torch.randn(5, 2, 3)
    state = weights.zero_state(2)
    assert_same((fl.fused_lstm(x, weights, state), tuple(state)), stock(x))


def test_every_write_raises_a_version_counter(stock):
    weights, x = fl.Weights.from_state_dict(stock.state_dict()), torch.randn(5, 2, 3)
    state, out, cells = weights.zero_state(2), torch.empty(5, 2, 4), torch.empty(5, 1, 2, 4)
    table, ids = torch.randn(7, 4), torch.randint(7, (5, 2))
    embedding = {"ids": ids, "table": table, "p": 0.5, "batch_first": False}
    _, backward = fl.embedding_dropout_vjp(**embedding)
    writes = [
        (lambda: fl.fused_lstm(x, weights, state, out=out, cells=cells), (*state, out, cells)),
        (lambda: fl.fused_lstm(x.numpy(), weights, state), state),
        (lambda: fl.fused_lstm(x.numpy(), weights, (state.h.numpy(), state.c)), (state.c,)),
        (lambda: fl.fused_lstm(x.numpy(), weights, out=out), (out,)),
        (lambda: fl.fused_lstm_vjp(x, weights, final_state=state, out=out), (*state, out)),
        (lambda: fl.embedding_dropout(**embedding, out=out), (out,)),
        (lambda: fl.embedding_dropout_vjp(**embedding, out=out), (out,)),
        (lambda: backward(out).add_to(table), (table,)),
    ]
    for write, tensors in writes:
        before = [tensor._version for tensor in tensors]
        write()
        assert all(t._version == version + 1 for t, version in zip(tensors, before, strict=True))


def test_a_history_is_never_lost_silently(stock):
    learned = fl.Weights.from_state_dict(dict(stock.named_parameters()))
    weights, x = fl.Weights.from_state_dict(stock.state_dict()), torch.randn(5, 2, 3)
    state = [part.requires_grad_() for part in weights.zero_state(2)]
    calls = [
        lambda: fl.fused_lstm(x.clone().requires_grad_(), weights),
        lambda: fl.fused_lstm(x, learned),
        lambda: fl.fused_lstm_vjp(x, weights, state),
        lambda: fl.embedding_dropout([[1]], stock.weight_ih_l0, 0.1, batch_first=True),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="requires grad"):
            call()
    assert not state[0].any()
    with torch.no_grad():
        for call in calls:
            call()
    assert_same(fl.fused_lstm_vjp(x, learned)[0], stock(x)[0])
