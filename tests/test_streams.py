"""State carried from call to call: chunks, a server's slots, and validation during training."""

import itertools

import numpy as np
import pytest
from cases import OPTIONS, build, draw
from tester import assert_close, put, run_on, seeds

import fused_lstm as fl

BY_STEP = ("mask", "reset", "cells")


def test_chunks_match_the_whole(device, dtype):
    """With one seed and the right step_offset, every kind of dropout carries over too."""
    for seed in seeds(device, 20):
        case = draw(
            device, seed, sometimes=OPTIONS, dtype=dtype, steps=9, bidirectional=False,
            batch_first=False, state="in place", output="all", out=False, strided=False,
        )  # fmt: skip
        case = case.but(pack=dtype if seed % 2 else None)
        whole = run_on(device, case)

        call, state = build(case), put(device, case)[0].state
        cuts = [0, *np.sort(np.random.default_rng(seed).integers(0, 10, 3)).tolist(), 9]
        for start, stop in list(itertools.pairwise(cuts))[:: -1 if case.reverse else 1]:
            x, weights, _, options, _ = put(device, case, chunk(call, start, stop))[0]
            y = fl.fused_lstm(x, weights.pack() if case.pack else weights, state, **options)
            assert_close(device.get(y), whole["y"][start:stop], device.tolerance(dtype), f"{case}")
        for name, part in state._asdict().items():
            assert_close(
                device.get(part), whole[f"state.{name}"], device.tolerance(dtype), f"{case}"
            )


def chunk(call, start, stop):
    x, options = call.x, dict(call.options)
    x = x._replace(ids=x.ids[start:stop]) if isinstance(x, fl.Tokens) else x[start:stop]
    options |= {name: options[name][start:stop] for name in BY_STEP if name in options}
    if "lengths" in options:
        options["lengths"] = np.clip(options["lengths"] - start, 0, stop - start)
    if dropout := options.get("dropout"):
        options["dropout"] = dropout._replace(step_offset=dropout.step_offset + start)
    return call._replace(x=x, options=options)


def test_a_server_advances_any_subset_of_its_streams(device):
    """A stream's masks follow its slot, not its place in the batch."""
    rng = np.random.default_rng(0)
    weights = device.put_weights(fl.Weights.random(5, 9, 2, seed=0))
    x = rng.standard_normal((4, 6, 5), np.float32)
    dropout = fl.Dropout(input=0.3, recurrent=0.3, seed=1)
    expected = device.get(fl.fused_lstm(device.put(x), weights, dropout=dropout))

    state, position, y = weights.zero_state(6), np.zeros(6, int), np.zeros_like(expected)
    while len(waiting := np.flatnonzero(position < 4)):
        slots = rng.permutation(waiting)[: rng.integers(1, 5)]
        frames = device.put(x[position[slots], slots][None])
        step = fl.fused_lstm(frames, weights, state, slots=device.put(slots), dropout=dropout)
        y[position[slots], slots] = device.get(step)[0]
        position[slots] += 1
    assert_close(y, expected, device.tolerance("float32"))


def test_a_reset_is_a_fresh_start_that_no_gradient_crosses(device):
    weights = device.put_weights(fl.Weights.random(3, 5, 2, seed=0))
    x = np.random.default_rng(0).standard_normal((6, 1, 3), np.float32)
    reset = np.arange(6)[:, None] == 4
    y, backward = fl.fused_lstm_vjp(device.put(x), weights, reset=device.put(reset))
    fresh = fl.fused_lstm(device.put(x[4:]), weights)
    assert_close(device.get(y)[4:], device.get(fresh), device.tolerance("float32"))

    dy = np.ones((6, 1, 5), np.float32)
    dy[:4] = 0
    dx = device.get(backward(device.put(dy)).x)
    assert not dx[:4].any()
    assert dx[4:].all()


def test_validation_repeats_itself_and_leaves_training_bit_identical():
    def held_out():
        """A stream of unknown length, whose last batch is short in steps and in rows."""
        rng = np.random.default_rng(1)
        yield from (rng.integers(0, 50, (7, 4)) for _ in range(3))
        yield rng.integers(0, 50, (2, 3))

    def validate(weights, table):
        state, total = weights.zero_state(4), 0.0
        for ids in held_out():
            y = fl.fused_lstm(fl.Tokens(ids, table), weights, state, slots=range(ids.shape[1]))
            total += float(np.square(y).sum())
        return total

    def train(validating):
        rng = np.random.default_rng(0)
        weights, table = fl.Weights.random(8, 24, 2, seed=0), rng.random((50, 8), np.float32)
        state, scores = weights.zero_state(5), set()
        for step in range(6):
            tokens = fl.Tokens(rng.integers(0, 50, (7, 5)), table, 0.2, seed=step)
            dropout = fl.Dropout(0.2, 0.2, 0.2, seed=step)
            y, backward = fl.fused_lstm_vjp(tokens, weights, state, dropout=dropout)
            if validating:
                score = validate(weights, table)
                assert validate(weights, table) == score
                scores.add(score)
            grads = backward(y)
            grads.x.add_to(table, -0.1)
            for array, gradient in zip(weights.arrays(), grads.weights.arrays(), strict=True):
                array -= 0.1 * gradient
        assert len(scores) == 6 * validating
        return [table, *state, *weights.arrays()]

    for actual, expected in zip(train(True), train(False), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("rows", [[0, 2], (0, 2), np.array([True, False, True]), slice(0, 3, 2)])
def test_zeroing_some_rows_of_a_state_leaves_its_copy_alone(rows):
    state = fl.State(np.ones((2, 3, 4)), np.ones((2, 3, 5)))
    copy = state.copy()
    assert state.zero_(rows) is state
    for part, copied in zip(state, copy, strict=True):
        np.testing.assert_array_equal(part.max(axis=(0, 2)), [0, 1, 0])
        assert copied.all()
    assert not any(part.any() for part in copy.zero_())
