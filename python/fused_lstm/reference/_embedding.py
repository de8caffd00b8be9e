"""The embedding with word-type dropout, and its gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fused_lstm._arrays import Array
from fused_lstm._options import Scope, Seed, Tokens
from fused_lstm.reference import masks


@dataclass(frozen=True)
class SparseGradient:
    """The ascending rows of a table that were used and kept, and a gradient for each."""

    rows: Array
    values: Array

    def add_to(self, table: Array, scale: float = 1.0) -> None:
        table[self.rows] += scale * self.values


def swapped(sequence: Array, batch_first: bool) -> Array:
    """Between the caller's axis order and time-major order, either way."""
    return np.swapaxes(sequence, 0, 1) if batch_first else np.asarray(sequence)


def delivered(result: Array, out: Array | None) -> Array:
    if out is None:
        return result
    out[...] = result
    return out


def embed(
    tokens: Tokens, active: Array, streams: Array, step_offset: int
) -> tuple[Array, Callable[[Array], SparseGradient]]:
    """Gathers time-major tokens at their `active` steps, and gives zeros elsewhere."""
    ids, table = np.array(tokens.ids, np.int64), np.asarray(tokens.table)
    seed, scale = masks.seed_value(tokens.seed), masks.survivor_scale(tokens.p)
    kept = active & ~masks.dropped_words(ids, tokens.p, seed, tokens.scope, streams, step_offset)
    x = np.zeros((*ids.shape, table.shape[1]))
    x[kept] = scale * table[ids[kept]].astype(np.float64)
    learns = kept
    if tokens.padding_idx is not None:
        learns = kept & (ids != tokens.padding_idx % len(table))

    def backward(dx: Array) -> SparseGradient:
        rows, position = np.unique(ids[learns], return_inverse=True)
        values = np.zeros((len(rows), table.shape[1]))
        np.add.at(values, position, scale * dx[learns].astype(np.float64))
        return SparseGradient(rows, values)

    return x, backward


def embedding_dropout_vjp(
    ids: Array,
    table: Array,
    p: float,
    *,
    batch_first: bool,
    seed: Seed = None,
    scope: Scope = "sequence",
    padding_idx: int | None = None,
    out: Array | None = None,
) -> tuple[Array, Callable[[Array], SparseGradient]]:
    """As `fused_lstm.embedding_dropout_vjp`."""
    ids = swapped(ids, batch_first)
    tokens = Tokens(ids, table, p, seed, scope, padding_idx)
    x, backward = embed(tokens, np.ones(ids.shape, bool), np.arange(ids.shape[1]), 0)
    return delivered(swapped(x, batch_first), out), lambda dx: backward(swapped(dx, batch_first))


def embedding_dropout(
    ids: Array,
    table: Array,
    p: float,
    *,
    batch_first: bool,
    seed: Seed = None,
    scope: Scope = "sequence",
    padding_idx: int | None = None,
    out: Array | None = None,
) -> Array:
    """As `fused_lstm.embedding_dropout`."""
    return embedding_dropout_vjp(
        ids, table, p, batch_first=batch_first, seed=seed, scope=scope, padding_idx=padding_idx,
        out=out,
    )[0]  # fmt: skip
