"""The embedding with word-type dropout."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fused_lstm import _cpu
from fused_lstm._arrays import Array, stand_in
from fused_lstm._native import SparseBuffers
from fused_lstm._options import Scope, Seed, Tokens
from fused_lstm.jax._host import host_call, indices, integer, varying_together, widened, words


class Settings(NamedTuple):
    """The part of `Tokens` that is fixed at trace time."""

    p: float
    scope: Scope
    padding_idx: int | None

    def tokens(self, ids: np.ndarray, table: np.ndarray, seed: np.ndarray | None) -> Tokens:
        return Tokens(ids, table, self.p, integer(seed), self.scope, self.padding_idx)


def embedding_dropout(
    ids: Array,
    table: Array,
    p: float,
    *,
    batch_first: bool,
    seed: Seed = None,
    scope: Scope = "sequence",
    padding_idx: int | None = None,
) -> jax.Array:
    """`fused_lstm.embedding_dropout` for JAX. The table's gradient is dense.

    `seed` is an integer or a `jax.random` key, and may be traced. It is needed unless `p` is 0.
    """
    settings = Settings(float(p), scope, padding_idx)
    seed = words(seed, "seed") if p else None
    x: jax.Array = _run(settings, batch_first, table, indices(ids, "ids"), seed)
    return x


class Rows(NamedTuple):
    """A table's gradient on its way out of a kernel. Unused entries name a row past the end."""

    rows: Array
    values: Array

    @classmethod
    def room(cls, ids: Array, vocabulary: int, features: int, dtype: Any) -> "Rows":
        capacity = min(ids.size, vocabulary)
        rows = jax.ShapeDtypeStruct((capacity,), ids.dtype)
        return cls(rows, jax.ShapeDtypeStruct((capacity, features), dtype))

    @contextmanager
    def written(self) -> Iterator[SparseBuffers]:
        """The native side writes int64 rows, which JAX does not have by default."""
        rows, count = np.empty(len(self.rows), np.int64), np.empty(1, np.int64)
        yield SparseBuffers(rows, self.values, count)
        rows[count[0] :] = np.iinfo(self.rows.dtype).max
        self.rows[:] = rows

    def dense(self, vocabulary: int) -> Array:
        zeros = jnp.zeros((vocabulary, self.values.shape[1]), self.values.dtype)
        return zeros.at[self.rows].set(self.values, mode="drop")


@partial(jax.jit, static_argnums=(0, 1))
def _run(settings: Settings, batch_first: bool, table: Array, ids: Array, seed: Array) -> Any:
    arguments = varying_together((widened(table), ids, seed))
    return _embed(settings, batch_first, *arguments).astype(table.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _embed(settings: Settings, batch_first: bool, table: Array, ids: Array, seed: Array) -> Any:
    def kernel(x: np.ndarray, arguments: Any) -> None:
        _cpu.embed(settings.tokens(*arguments), batch_first, x, None)

    # Embedding no ids at all refuses bad arguments here, while JAX traces.
    no_ids = stand_in(ids)[:0] if ids.ndim == 2 else stand_in(ids)
    _cpu.embed(settings.tokens(no_ids, stand_in(table), None), batch_first, None, None)
    x = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.dtype)
    return host_call(kernel, x, (ids, table, seed))


def _forward(settings: Settings, batch_first: bool, table: Array, ids: Array, seed: Array) -> Any:
    # An empty slice keeps the number of rows and nothing else of the table.
    return _embed(settings, batch_first, table, ids, seed), (table[:, :0], ids, seed)


def _backward(settings: Settings, batch_first: bool, residuals: Any, dx: Array) -> Any:
    def kernel(dtable: Rows, arguments: Any) -> None:
        ids, seed, dx = arguments
        with dtable.written() as buffers:
            _cpu.embed_backward(settings.tokens(ids, table, seed), batch_first, dx, buffers, None)

    empty, ids, seed = residuals
    table = stand_in(jax.ShapeDtypeStruct((len(empty), dx.shape[-1]), dx.dtype))
    dtable = host_call(kernel, Rows.room(ids, len(table), dx.shape[-1], dx.dtype), (ids, seed, dx))
    return dtable.dense(len(table)), None, None


_embed.defvjp(_forward, _backward)
