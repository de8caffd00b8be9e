"""Sizes at and past the stated limits."""

import resource

import numpy as np
import pytest
from cases import ones
from processes import MIB, isolated, status
from tester import assert_close

import fused_lstm as fl
from fused_lstm import _cpu


@pytest.mark.parametrize("function", [fl.fused_lstm, fl.fused_lstm_vjp])
@pytest.mark.parametrize("shape", [(2**31, 1), (1, 2**31), (2**31, 0)])
def test_an_axis_past_the_limit_is_refused(function, shape):
    weights = fl.Weights.random(1, 1)
    with pytest.raises(ValueError, match="x must be at most 2147483647"):
        function(ones(*shape, 1), weights)


def test_weights_past_the_limit_are_refused():
    with pytest.raises(ValueError, match="weights must be at most 2147483647"):
        fl.Weights.from_state_dict({"weight_ih": ones(4, 2**31), "weight_hh": ones(4, 1)})


@isolated()
def test_past_a_cap_on_memory_calls_fail_and_the_process_lives_on():
    weights = fl.Weights.random(8, 512, 2, bidirectional=True, seed=0)
    state, small = weights.zero_state(1), ones(30, 1, 8)
    expected = fl.fused_lstm(small, weights)
    fl.fused_lstm(ones(30, 64, 8), weights)
    huge = fl.Weights.from_state_dict(
        {"weight_ih": ones(2**20, 8), "weight_hh": ones(2**20, 2**18)}
    )
    ids, table = ones(2**20, 2**10, dtype=np.int32), ones(4, 8)
    most = 2**31 - 1
    requests = [
        lambda: fl.fused_lstm(ones(10**6, 1, 8), weights, state),
        lambda: fl.fused_lstm(ones(10**6, 1, 8), weights, state, output="none"),
        lambda: fl.fused_lstm(ones(most, 2**26, 8), weights, output="none"),
        lambda: fl.fused_lstm(ones(1, most, 8), weights, output="none"),
        lambda: fl.fused_lstm_vjp(ones(10**6, 1, 8), weights, state, output="none"),
        lambda: fl.embedding_dropout(ids, table, 0.5, batch_first=True),
        lambda: weights.zero_state(10**6),
        lambda: huge.pack(),
    ]
    cap = status("VmSize") + 256 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for request in requests:
        with pytest.raises(MemoryError):
            request()
        assert not state.c.any()
    np.testing.assert_array_equal(fl.fused_lstm(small, weights), expected)


def test_offsets_past_2_to_the_31(tmp_path):
    """Rows far apart in a sparse file, of which only a few pages ever exist."""
    memory = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(3, 2**30 + 64))
    x, out, dy, table = (memory[:, at : at + 16] for at in range(0, 64, 16))
    x[...], dy[...], table[...] = np.random.default_rng(0).random((3, 3, 16))
    weights = fl.Weights.random(16, 16, seed=0)
    for axis in (0, 1):
        far_x, far_out, far_dy = (np.expand_dims(array, axis) for array in (x, out, dy))
        y, backward = fl.fused_lstm_vjp(far_x.copy(), weights)
        _, far_backward = fl.fused_lstm_vjp(far_x, weights, out=far_out)
        assert_close(far_out, y, 1e-6)
        assert_close(far_backward(far_dy).x, backward(far_dy.copy()).x, 1e-6)

    gathered, backward = fl.embedding_dropout_vjp([[2]], table, 0.0, batch_first=True)
    np.testing.assert_array_equal(gathered[0, 0], table[2])
    backward(gathered).add_to(table, -1)
    assert not table[2].any()


@pytest.mark.slow
@isolated()
def test_an_output_of_more_than_2_to_the_31_elements():
    """Takes 9 GB. Each row sees the same input, so the last must equal a run of its own."""
    weights = fl.Weights.random(1, 16, seed=0)
    y = fl.fused_lstm(ones(2**13 + 1, 2**14, 1), weights)
    assert y.size > 2**31
    assert_close(y[:, -1:], fl.fused_lstm(ones(2**13 + 1, 1, 1), weights), 1e-6)
    assert_close(y[-1], np.tile(y[-1, 0], (2**14, 1)), 1e-6)


@pytest.mark.slow
@isolated()
def test_a_tape_of_more_than_2_to_the_31_elements():
    """Takes 10 GB."""
    weights = fl.Weights.random(1, 16, seed=0)
    steps = 2**31 // (_cpu.tape_width(16, 0, 1, 1) * 2**12) + 8

    def dx(batch):
        y, backward = fl.fused_lstm_vjp(ones(steps, batch, 1), weights, output="last")
        return backward(y).x

    assert_close(dx(2**12)[:, -1:], dx(1), 1e-6)
