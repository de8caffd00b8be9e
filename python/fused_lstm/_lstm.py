"""The LSTM call and its gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fused_lstm import _cpu
from fused_lstm._arrays import Array, Runtime, runtime_of
from fused_lstm._autograd_guard import guard_autograd
from fused_lstm._embedding import SparseGradient, numpy_tokens, prepared
from fused_lstm._indices import NUMPY_INDICES, as_flags, as_indices
from fused_lstm._native import GradientBuffers, Options, Upstream, backend
from fused_lstm._options import Dropout, Output, Tokens, settled
from fused_lstm._packed import PackedWeights
from fused_lstm._state import State
from fused_lstm._weights import Weights

_BOOL = np.dtype(bool)


class Gradients(NamedTuple):
    """The gradient of each input of one call. No two share memory."""

    x: Array | SparseGradient
    """Like `x`; for `Tokens`, the sparse gradient of their table."""
    weights: Weights
    state: State
    """Of the state before the call. With `slots`, one row per row of the batch."""
    static: Array | None


class Backward(Protocol):
    def __call__(
        self, dy: Array | None, dstate: Sequence[Array] | None = None, dcells: Array | None = None
    ) -> Gradients:
        """Takes the gradients of `y`, of the final state and of `cells`. None means zeros."""


def fused_lstm(
    x: Array | Tokens,
    weights: Weights | PackedWeights,
    state: Sequence[Array] | None = None,
    *,
    final_state: Sequence[Array] | None = None,
    slots: Array | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Array | None = None,
    mask: Array | None = None,
    reset: Array | None = None,
    static: Array | None = None,
    output: Output = "all",
    cells: Array | None = None,
    dropout: Dropout | None = None,
    precision: str | None = None,
    clip: float | None = None,
    coupled: bool = False,
    out: Array | None = None,
) -> Array:
    """Runs every step of every layer, and advances `state` in place.

    Args:
        x: [steps, batch, input], or `Tokens`.
        weights: Plain or packed.
        state: An (h, c) pair, updated in place. None starts from zeros and keeps nothing.
        final_state: Receives the final state instead, leaving `state` untouched.
        slots: [batch] distinct rows of a larger state.
        batch_first: Swaps the first two axes of `x`, `y`, `mask` and `reset`; never the state's.
        reverse: Runs from the last step to the first. Results stay in the order of `x`.
        lengths: [batch]. A row stops at its length, and its later outputs are zero.
        mask: [steps, batch]. False skips a step: the state passes through, the output is zero.
        reset: [steps, batch]. True zeroes the state between steps t - 1 and t.
        static: [batch, features], as if appended to `x` at every step.
        output: "all" steps, each direction's "last" output, or "none".
        cells: Receives every cell state, [steps, layers * directions, batch, hidden].
        dropout: Dropout and zoneout.
        precision: "tf32" allows TF32 products on a GPU.
        clip: Bounds the pre-activation of each gate, as in ONNX.
        coupled: Uses 1 - input gate as the forget gate, as in ONNX.
        out: Receives the result.

    Returns:
        [steps, batch, width] for "all", [batch, width] for "last" and None for "none", where width
        is directions * (proj_size or hidden).
    """
    # A plain tuple, and no helper calls in the common case: a streaming call takes microseconds.
    options: tuple[Any, ...] = (
        slots, lengths, mask, reset, static, batch_first, reverse, output, dropout, precision,
        clip, coupled,
    )  # fmt: skip
    native_weights = _native_weights(weights)
    if type(state) is list:
        state = tuple(state)
    if final_state is None:
        final_state = state
    elif type(final_state) is list:
        final_state = tuple(final_state)
    pairs: Any = state, final_state
    if (
        (type(x) is np.ndarray or (type(x) is Tokens and _native_takes(x)))
        and (slots is None or (type(slots) is np.ndarray and slots.dtype in NUMPY_INDICES))
        and (lengths is None or (type(lengths) is np.ndarray and lengths.dtype in NUMPY_INDICES))
        and (mask is None or (type(mask) is np.ndarray and mask.dtype is _BOOL))
        and (reset is None or (type(reset) is np.ndarray and reset.dtype is _BOOL))
        and (dropout is None or (type(dropout) is Dropout and type(dropout.seed) is int))
        and (out is None or type(out) is np.ndarray)
        and (cells is None or type(cells) is np.ndarray)
        and (final_state is None or _is_numpy_pair(final_state))
    ):
        y, _ = _cpu.forward(x, native_weights, pairs[0], pairs[1], options, out, cells, None, None)
        return y

    x, options, runtime = _prepare(x, Options(*options), copy=False)
    guard_autograd((final_state, out, cells), (x, native_weights, state, static))
    y, _ = backend(runtime).forward(x, native_weights, *pairs, options, out, cells, None, runtime)
    return runtime.export(y) if y is not out else y


def fused_lstm_vjp(
    x: Array | Tokens,
    weights: Weights,
    state: Sequence[Array] | None = None,
    *,
    final_state: Sequence[Array] | None = None,
    slots: Array | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Array | None = None,
    mask: Array | None = None,
    reset: Array | None = None,
    static: Array | None = None,
    output: Output = "all",
    cells: Array | None = None,
    dropout: Dropout | None = None,
    precision: str | None = None,
    out: Array | None = None,
) -> tuple[Array, Backward]:
    """`fused_lstm`, and a function from the gradients of its results to those of its inputs.

    That function may run any number of times, as long as `x`, `static` and the weights keep their
    values. Everything else may be overwritten.
    """
    options = Options(
        slots, lengths, mask, reset, static, batch_first, reverse, output, dropout, precision
    )
    native_weights = _native_weights(weights)
    x, options, runtime = _prepare(x, options, copy=True)
    native = backend(runtime)
    state = _pair(state)
    final_state = state if final_state is None else _pair(final_state)
    guard_autograd((final_state, out, cells))
    y, tape = native.forward(
        x, native_weights, state, final_state, options, out, cells, True, runtime
    )

    def backward(
        dy: Array | None, dstate: Sequence[Array] | None = None, dcells: Array | None = None
    ) -> Gradients:
        def like(array: Array) -> Array:
            return runtime.empty(tuple(array.shape), weights.dtype)

        if dstate is not None and (not isinstance(dstate, tuple | list) or len(dstate) != 2):
            raise TypeError(f"dstate must be an (h, c) pair, got {type(dstate).__name__}")
        dh, dc = dstate or (None, None)
        dtable = SparseGradient(x, runtime) if isinstance(x, Tokens) else None
        dweights = weights.map(like)
        dinitial = weights._state(tape.shape[1], runtime.empty)
        buffers = GradientBuffers(
            dtable.buffers if dtable else like(x),
            dweights.cells,
            dinitial,
            None if static is None else like(static),
        )
        upstream = Upstream(dy, dh, dc, dcells)
        native.backward(x, native_weights, options, tape, upstream, buffers, runtime)
        return Gradients(
            dtable or runtime.export(buffers.x),
            dweights.map(runtime.export) if runtime.foreign else dweights,
            State(*map(runtime.export, dinitial)),
            None if static is None else runtime.export(buffers.static),
        )

    return runtime.export(y) if y is not out else y, backward


def _native_weights(weights: Weights | PackedWeights) -> Any:
    try:
        return weights._native
    except AttributeError:
        kind = type(weights).__name__
        raise TypeError(f"weights must be Weights or packed weights, got {kind}") from None


def _is_numpy_pair(state: Any) -> bool:
    return (
        isinstance(state, tuple)
        and len(state) == 2
        and type(state[0]) is type(state[1]) is np.ndarray
    )


def _native_takes(tokens: Tokens) -> bool:
    ids, table, p, seed, _, _ = tokens
    return numpy_tokens(ids, table) and (
        type(seed) is int or (seed is None and type(p) is float and p == 0)
    )


def _pair(state: Sequence[Array] | None) -> Any:
    return tuple(state) if isinstance(state, list) else state


def _prepare(x: Array | Tokens, options: Options, copy: bool) -> tuple[Any, Options, Runtime]:
    """Settles seeds and converts lists. With `copy`, keeps what the caller may overwrite."""
    runtime = runtime_of(x.table if isinstance(x, Tokens) else x)
    if isinstance(x, Tokens):
        x = prepared(x, runtime, copy)
    elif isinstance(x, tuple):
        raise TypeError("x must be an array or Tokens, got a tuple")
    slots, lengths, mask, reset = options[:4]
    dropout = options.dropout
    if isinstance(dropout, Dropout):
        dropout = dropout._replace(seed=settled(dropout.seed, copy))
    options = options._replace(
        slots=as_indices(slots, "slots", runtime, copy),
        lengths=as_indices(lengths, "lengths", runtime, copy),
        mask=as_flags(mask, "mask", runtime, copy),
        reset=as_flags(reset, "reset", runtime, copy),
        dropout=dropout,
    )
    return x, options, runtime
