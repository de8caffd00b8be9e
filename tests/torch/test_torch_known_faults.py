"""Faults that other LSTM libraries have shipped, ruled out through the modules too."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_support import (
    assert_same,
    floats,
    randn,
    twins,
    with_gradients,
)

import fused_lstm.torch as flt


def test_strided_inputs_states_and_upstream_gradients():
    stock, fused = twins("LSTM", 3, 4, 2)
    x, h, c = randn(3, 2, 5).permute(2, 1, 0), randn(2, 2, 8)[..., ::2], randn(4).expand(2, 2, 4)
    negated = torch.randn(5, 2, 4, dtype=torch.complex128).conj().imag
    for dy in (randn(4, 2, 5).permute(2, 1, 0), randn(1).expand(5, 2, 4), negated):
        found = [torch.autograd.grad(m(x, (h, c))[0], (x, h, c), dy) for m in (fused, stock)]
        assert_same(*found)
    assert_same(fused(negated[..., :3]), stock(negated[..., :3]))
    assert not torch.autograd.grad(fused(x)[0].sgn().sum(), x)[0].any()


def test_lengths_below_the_padded_length_leave_zeros():
    stock, fused = twins("LSTM", 3, 4, bidirectional=True)
    x, lengths = randn(6, 2, 3), [2, 4]
    packed, state = stock(pack_padded_sequence(x, lengths, enforce_sorted=False))
    assert_same(fused(x, lengths=lengths), (pad_packed_sequence(packed, total_length=6)[0], state))


@pytest.mark.parametrize("hidden", [16, 19])
def test_saturated_gates_are_zero_and_not_nan(hidden):
    module = flt.LSTM(1, hidden)
    nn.init.constant_(module.bias_ih_l0, -100)
    for tensor in floats(with_gradients(module, torch.zeros(3, 2, 1))):
        assert tensor.abs().max() < 1e-30


def test_more_than_65535_steps():
    stock, fused = twins("LSTM", 1, 2, dtype=torch.float32)
    x = torch.randn(70_000, 1, 1, requires_grad=True)
    y, _ = fused(x)
    tail = stock(x[-200:])[0][-10:]
    assert_same(y[-10:], tail)
    assert_same(*(torch.autograd.grad(part.sum(), x)[0] for part in (y[-10:], tail)))


@pytest.mark.slow
@torch.no_grad()
def test_more_than_2_to_the_31_elements():
    stock, fused = twins("LSTM", 2**15, 1, dtype=torch.float32)
    x = (torch.randn(2**15) / 200).expand(2**16 + 1, 1, -1)
    assert_same(fused(x)[0][-1], stock(x[:300])[0][-1], rtol=0, atol=1e-4)
