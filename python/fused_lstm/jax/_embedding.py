"""The embedding with word-type dropout."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fused_lstm import _cpu
from fused_lstm._arrays import NUMPY, Array
from fused_lstm._embedding import SparseGradient
from fused_lstm._options import Scope, Seed, Tokens
from fused_lstm._weights import stand_in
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


def write_dense(dtable: np.ndarray, gradient: SparseGradient) -> None:
    dtable.fill(0)
    gradient.add_to(dtable)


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
    def kernel(dtable: np.ndarray, arguments: Any) -> None:
        ids, seed, dx = arguments
        tokens = settings.tokens(ids, dtable, seed)
        gradient = SparseGradient(tokens, NUMPY)
        _cpu.embed_backward(tokens, batch_first, dx, gradient.buffers, None)
        write_dense(dtable, gradient)

    rows, ids, seed = residuals
    dtable = jax.ShapeDtypeStruct((len(rows), dx.shape[-1]), dx.dtype)
    return host_call(kernel, dtable, (ids, seed, dx)), None, None


_embed.defvjp(_forward, _backward)
