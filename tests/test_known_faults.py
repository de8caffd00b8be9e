"""Faults that other LSTM libraries have shipped, each ruled out by name on every back end.

Saturation is in test_extremes.py, huge tensors in test_limits.py, short-lived threads in
test_memory.py, and the faults that concern one framework are with its adapter.
"""

import numpy as np
import pytest
from cases import Case, build
from tester import assert_close, check, put, run_on

import fused_lstm as fl


def test_backward_after_a_carried_state_uses_the_state_from_before_the_call(device):
    check(device, Case(steps=1, state="in place"), backward=True)


def test_each_layer_and_direction_reads_its_own_slice_of_the_state(device):
    check(device, Case(layers=3, bidirectional=True), backward=True)


def test_strided_states_and_upstream_gradients(device):
    for seed in range(4):
        check(device, Case(seed, layers=2, cells=True, strided=True), backward=True)


def test_an_upstream_gradient_that_is_broadcast(device):
    """As `y.sum().backward()` gives."""
    x, weights, *_ = put(device, Case(hidden=19))[0]
    _, backward = fl.fused_lstm_vjp(x, weights)
    ones = device.put(np.ones((3, 2, 19), np.float32))
    broadcast = device.put_broadcast(np.ones(1, np.float32), ones.shape)
    np.testing.assert_array_equal(device.get(backward(broadcast).x), device.get(backward(ones).x))


def test_more_than_65535_steps(device):
    """The state forgets, so the end of a long run is that of a short one."""
    if device.effort < 1:
        pytest.skip("too long for a slow device")
    case = Case(steps=66_000, batch=1, input=2, hidden=3, upstream="y")
    call = build(case)
    tail = call._replace(x=call.x[-300:], upstream=(call.upstream[0][-300:], None, None))
    long, short = (run_on(device, case, backward=True, call=each) for each in (call, tail))
    for name in ("y", "grads.x"):
        assert_close(long[name][-100:], short[name][-100:], device.tolerance("float32"), name)


def test_the_tail_is_zeros_when_every_length_is_below_the_padded_length(device):
    case = Case(steps=6, bidirectional=True, out=True, cells=True)
    call = build(case)
    call.options["lengths"] = np.array([3, 2])
    results = run_on(device, case, backward=True, call=call)
    for name in ("y", "cells", "grads.x"):
        assert results[name][:2].all()
        np.testing.assert_array_equal(results[name][3:], 0)


def test_a_thousand_padding_ids_give_no_gradient(device):
    ids, table = device.put(np.full((50, 20), 2)), device.put(np.ones((4, 3), np.float32))
    x, backward = fl.embedding_dropout_vjp(ids, table, 0.0, batch_first=False, padding_idx=2)
    assert len(backward(x).rows) == 0
    weights = device.put_weights(fl.Weights.random(3, 2))
    y, backward = fl.fused_lstm_vjp(fl.Tokens(ids, table, padding_idx=2), weights)
    backward(y).x.add_to(table)
    np.testing.assert_array_equal(device.get(table), 1)


def test_dropout_that_is_reseeded_repeats_itself(device):
    x, weights, *_ = put(device, Case(layers=2))[0]
    first, other, again = (
        device.get(fl.fused_lstm(x, weights, dropout=fl.Dropout(0.5, 0.5, 0.5, 0.5, seed)))
        for seed in (1, 2, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_word_dropout_is_off_in_evaluation(device):
    tokens, weights, *_ = put(device, Case(vocabulary=5, words=0.9, layers=2))[0]
    y = fl.fused_lstm(tokens, weights, dropout=fl.Dropout(0.5, 0.5, 0.5, training=False))
    expected = fl.fused_lstm(tokens._replace(p=0.0), weights)
    np.testing.assert_array_equal(device.get(y), device.get(expected))
