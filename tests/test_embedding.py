"""The embedding with word-type dropout."""

import numpy as np
import pytest
from tester import assert_close, put_strided, seeds

import fused_lstm as fl
from fused_lstm import reference

SENTENCE = [0, 1, 2, 0, 3]  # the dog and the cat


def kept(device, ids, p, **options):
    """Which of the [batch, steps] ids survive."""
    table = device.put(np.ones((np.max(ids) + 1, 1)), "float32")
    x = fl.embedding_dropout(device.put(np.array(ids)), table, p, batch_first=True, **options)
    return device.get(x)[..., 0] != 0


def test_matches_the_reference(device, dtype):
    for seed in seeds(device, 60):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, *device.batches], 2))
        vocabulary, features = int(rng.choice([1, 4, 30, 999])), rng.choice([0, *device.widths])
        p = rng.choice([0, 0.1, 0.5, 0.9, 1])
        options = {
            "batch_first": bool(rng.integers(2)),
            "seed": int(rng.integers(-(2**63), 2**63)),
            "scope": str(rng.choice(["sequence", "batch", "token"])),
            "padding_idx": rng.choice([None, 0, -1]),
        }

        def put(array, dtype=None, rng=rng):
            strided = rng.random() < 0.3
            return put_strided(device, array, dtype, rng) if strided else device.put(array, dtype)

        ids = put(rng.integers(0, vocabulary, shape, rng.choice(["int32", "int64"])))
        table = put(rng.standard_normal((vocabulary, features)), dtype)
        dx = put(rng.standard_normal((*shape, features)), dtype)
        out = put(np.full((*shape, features), np.nan), dtype) if rng.integers(2) else None
        expected_table = device.get(table).astype(np.float64)
        expected_x, expected_backward = reference.embedding_dropout_vjp(
            device.get(ids), expected_table, p, **options
        )
        expected = expected_backward(device.get(dx))
        expected.add_to(expected_table, -0.5)

        with device.planned(device.draw_plan(rng)):
            plain = device.get(fl.embedding_dropout(ids, table, p, **options))
            x, backward = fl.embedding_dropout_vjp(ids, table, p, out=out, **options)
            gradient = backward(dx)
            gradient.add_to(table, -0.5)
        assert out is None or x is out
        np.testing.assert_array_equal(plain, device.get(x))
        np.testing.assert_array_equal(device.get(gradient.rows), expected.rows, f"seed {seed}")
        tolerance = device.tolerance(dtype) / 4
        assert_close(plain, expected_x, tolerance, f"seed {seed}: x")
        assert_close(
            device.get(gradient.values), expected.values, tolerance, f"seed {seed}: values"
        )
        assert_close(device.get(table), expected_table, tolerance, f"seed {seed}: table")


def test_in_the_dog_and_the_cat_both_the_go_or_stay(device):
    survivors = kept(device, [SENTENCE] * 200, 0.5, seed=1)
    np.testing.assert_array_equal(survivors[:, 0], survivors[:, 3])
    # Rows draw on their own, and so do words: all 16 outcomes of the 4 word types turn up.
    assert len(np.unique(survivors, axis=0)) == 16


def test_the_batch_scope_ties_the_rows_together(device):
    survivors = kept(device, [list(range(40)) * 2] * 5, 0.5, seed=1, scope="batch")
    np.testing.assert_array_equal(survivors, np.tile(survivors[0, :40], (5, 2)))
    assert 0 < survivors.mean() < 1


def test_the_token_scope_ties_nothing(device):
    assert len(np.unique(kept(device, [SENTENCE] * 400, 0.5, seed=1, scope="token"), axis=0)) == 32


def test_chunks_with_one_seed_drop_the_same_words(device):
    ids = np.random.default_rng(0).integers(0, 9, (4, 30))
    chunks = [kept(device, chunk, 0.5, seed=3) for chunk in np.split(ids, 3, axis=1)]
    np.testing.assert_array_equal(np.hstack(chunks), kept(device, ids, 0.5, seed=3))


def test_a_fresh_seed_is_drawn_for_each_call_and_reused_by_backward(device):
    ids, table = device.put(np.arange(200)[None]), device.put(np.ones((200, 1)), "float32")
    x, backward = fl.embedding_dropout_vjp(ids, table, 0.5, batch_first=True)
    other = fl.embedding_dropout(ids, table, 0.5, batch_first=True)
    assert not np.array_equal(device.get(x), device.get(other))
    np.testing.assert_array_equal(device.get(backward(x).rows), np.flatnonzero(device.get(x)))


def test_a_dropped_word_is_zero_whatever_its_row_holds(device):
    table = device.put(np.full((1, 19), np.nan), "float32")
    x = fl.embedding_dropout(device.put(np.zeros((2, 2), int)), table, 1.0, batch_first=True)
    np.testing.assert_array_equal(device.get(x), 0)


@pytest.mark.parametrize("bad", [-1, 10, 2**40])
def test_an_id_out_of_range_is_named_and_nothing_is_written(device, bad):
    ids, table = device.put(np.array([[1, bad]])), device.put(np.ones((10, 3)), "float32")
    out = device.put(np.zeros((1, 2, 3)), "float32")
    with pytest.raises(IndexError, match=rf"ids .* {bad}\b"):
        fl.embedding_dropout(ids, table, 0.5, batch_first=True, out=out)
    np.testing.assert_array_equal(device.get(out), 0)


def test_batch_first_has_no_default():
    with pytest.raises(TypeError, match="batch_first"):
        fl.embedding_dropout([[0]], np.ones((1, 1)), 0.5)


def test_cost_does_not_depend_on_the_vocabulary():
    """Anything that walks or mirrors a table of 10^15 rows would never return."""
    table = np.broadcast_to(np.ones(8, np.float32), (10**15, 8))
    ids = np.array([[3, 10**15 - 1], [2**32 + 3, 3]])
    x, backward = fl.embedding_dropout_vjp(ids, table, 0.0, batch_first=False)
    gradient = backward(x)
    np.testing.assert_array_equal(gradient.rows, [3, 2**32 + 3, 10**15 - 1])
    np.testing.assert_array_equal(gradient.values[:, 0], [2, 1, 1])

    y, backward = fl.fused_lstm_vjp(fl.Tokens(ids, table), fl.Weights.random(8, 4, seed=0))
    np.testing.assert_array_equal(backward(y).x.rows, gradient.rows)


def test_backward_survives_edits_to_the_ids_and_sees_edits_to_its_values():
    ids, table = np.array([[1, 2, 1]]), np.zeros((4, 2))
    x, backward = fl.embedding_dropout_vjp(ids, table, 0.0, batch_first=True)
    ids[...] = 99
    gradient = backward(np.ones_like(x))
    gradient.values[...] *= 10
    gradient.add_to(table)
    np.testing.assert_array_equal(table[:, 0], [0, 20, 10, 0])
