"""An embedding gather fused with word-type dropout (Gal and Ghahramani, 2016)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fused_lstm import _cpu
from fused_lstm._arrays import Array, Runtime, dtype_name, runtime_of
from fused_lstm._autograd_guard import guard_autograd
from fused_lstm._indices import NUMPY_INDICES, as_indices
from fused_lstm._native import SparseBuffers, backend
from fused_lstm._options import Scope, Seed, Tokens, settled


class SparseGradient:
    """The gradient of a table: the distinct rows that were used and kept, and a value for each."""

    def __init__(self, tokens: Tokens, runtime: Runtime) -> None:
        vocabulary, features = tokens.table.shape
        capacity = min(math.prod(tokens.ids.shape), vocabulary)
        self.shape = (vocabulary, features)
        self.buffers = SparseBuffers(
            runtime.empty((capacity,), "int64"),
            runtime.empty((capacity, features), dtype_name(tokens.table)),
            runtime.empty((1,), "int64"),
        )
        self._runtime = runtime

    @property
    def rows(self) -> Array:
        """int64 [count], ascending."""
        return self._runtime.export(self.buffers.rows[: int(self.buffers.count[0])])

    @property
    def values(self) -> Array:
        """[count, features]. Edits to it, such as clipping, are seen by `add_to`."""
        return self._runtime.export(self.buffers.values[: int(self.buffers.count[0])])

    def add_to(self, table: Array, scale: float = 1.0) -> None:
        """Does `table[rows] += scale * values` in place, touching no other row."""
        shape = tuple(getattr(table, "shape", self.shape))
        if shape != self.shape:
            raise ValueError(f"add_to: table must have shape {self.shape}, got {shape}")
        guard_autograd((table,))
        backend(self._runtime).add_rows(table, self.buffers, scale, self._runtime)


def numpy_tokens(ids: Array, table: Array) -> bool:
    """Whether the native side takes these as they are, which saves a short call a microsecond."""
    return (
        type(ids) is type(table) is np.ndarray and ids.dtype in NUMPY_INDICES and ids.flags.aligned
    )


def prepared(tokens: tuple[Any, ...], runtime: Runtime, copy: bool = False) -> Tokens:
    """Tokens as the native side takes them. With `copy`, later edits to the ids do no harm."""
    ids, table, p, seed, scope, padding_idx = tokens
    ids = as_indices(ids, "ids", runtime, copy)
    return Tokens._make((ids, table, p, settled(seed, copy), scope, padding_idx))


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
    """Returns `table[ids]` with whole word types zeroed and the survivors scaled by 1/(1-p).

    Args:
        ids: Integers, [steps, batch], or [batch, steps] with `batch_first`.
        table: [vocabulary, features].
        p: The probability of dropping a word. Pass 0 to evaluate.
        batch_first: Which axis holds the sequences. It has no default, since a wrong guess would
            silently tie the masks across the wrong axis.
        seed: Calls with one seed drop the same words. None draws a fresh one.
        scope: Which occurrences of a word go or stay together: those in one "sequence", those in
            the whole "batch", or none, with each "token" drawing for itself.
        padding_idx: A row that gets no gradient.
        out: Receives the result.
    """
    if numpy_tokens(ids, table) and (out is None or type(out) is np.ndarray):
        plain: Any = ids, table, p, settled(seed), scope, padding_idx
        return _cpu.embed(plain, batch_first, out, None)
    runtime = runtime_of(table)
    tokens = prepared((ids, table, p, seed, scope, padding_idx), runtime)
    guard_autograd((out,), (table,))
    x = backend(runtime).embed(tokens, batch_first, out, runtime)
    return runtime.export(x) if out is None else out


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
    """`embedding_dropout`, and a function from the result's gradient to the table's."""
    runtime = runtime_of(table)
    native = backend(runtime)
    tokens = prepared((ids, table, p, seed, scope, padding_idx), runtime, copy=True)
    guard_autograd((out,))
    x = native.embed(tokens, batch_first, out, runtime)

    def backward(dx: Array) -> SparseGradient:
        gradient = SparseGradient(tokens, runtime)
        native.embed_backward(tokens, batch_first, dx, gradient.buffers, runtime)
        return gradient

    return runtime.export(x) if out is None else out, backward
