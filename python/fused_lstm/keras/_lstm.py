"""The LSTM layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from fused_lstm._arrays import Array
from fused_lstm._native import CellWeights
from fused_lstm._options import Dropout, Output
from fused_lstm.keras._backend import NAME, Backend, Call, RefusesFusedExport, backend_for, widened


@keras.saving.register_keras_serializable(package="fused_lstm")
class LSTM(RefusesFusedExport, keras.layers.LSTM):
    """`keras.layers.LSTM`, with the same arguments and weights, and its loop in one native call.

    Under `recurrent_dropout` the four gates share each dropout mask, where Keras draws four.
    Other activations than the defaults, and `unroll`, use Keras's own loop.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if NAME == "tensorflow" and self._is_plain():
            self.supports_jit = False

    def inner_loop(
        self, sequences: Array, initial_state: Any, mask: Any, training: bool = False
    ) -> tuple[Array, Array, list[Array]]:
        backend = self._backend_for(sequences)
        if backend is None:
            return super().inner_loop(sequences, initial_state, mask, training)

        mask = step_mask(mask)
        y, h, c = run_together(backend, [self], sequences, initial_state, mask, training)
        h, c = ops.squeeze(h, 0), ops.squeeze(c, 0)

        if self.go_backwards:  # Keras gives outputs in the order in which they were computed.
            y, mask = (None if each is None else ops.flip(each, 1) for each in (y, mask))
        last = h
        if mask is not None and self.zero_output_for_mask:
            last = ops.where(mask[:, -1:], h, ops.zeros_like(h))
        elif y is None:
            last = last_output(h, initial_state[0], mask)
        elif mask is not None:
            y = _repeated_over_gaps(y, mask, _leading(initial_state[0], y))
        return last, last if y is None else y, [h, c]

    def _is_plain(self) -> bool:
        activations = self.activation, self.recurrent_activation
        return (
            activations == (keras.activations.tanh, keras.activations.sigmoid) and not self.unroll
        )

    def _backend_for(self, tensor: Array) -> Backend | None:
        return backend_for(tensor) if self._is_plain() else None

    def _maybe_config_dropout_masks(self, cell: Any, first_step: Array, state: Any) -> None:
        """Keras draws its masks ahead of the loop, and the kernel has no use for them."""
        if self._backend_for(first_step) is None:
            super()._maybe_config_dropout_masks(cell, first_step, state)


def run_together(
    backend: Backend, layers: Sequence[LSTM], x: Array, state: Any, mask: Array, training: Any
) -> tuple[Array | None, Array, Array]:
    """One layer, or a forward and a backward one with equal settings. `state` is h, c for each.

    Returns y in the order of x, with zeros at masked steps, and h and c by layer.
    """
    first = layers[0]
    # Keras ignores a rate of 1.
    input_rate, recurrent_rate = first.dropout % 1, first.recurrent_dropout % 1
    dropout = seed = None
    if training and (input_rate or recurrent_rate):
        dropout = Dropout(input=input_rate, recurrent=recurrent_rate)
        seed = first.cell.seed_generator.next()

    wide = partial(widened, compute_dtype=first.compute_dtype)
    cells = [
        CellWeights(*map(wide, (layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias)))
        for layer in layers
    ]
    h, c = (ops.stack([wide(each) for each in state[part::2]]) for part in (0, 1))
    output: Output = "all" if first.return_sequences else "none"
    call = Call(wide(x), cells, h, c, mask, seed)
    return backend.lstm(call, first.go_backwards, output, dropout, bool(training))


def step_mask(mask: Any) -> Array | None:
    """Any of Keras's forms of a mask as booleans, [batch, steps]."""
    if keras.tree.is_nested(mask):
        mask = mask[0]
    if mask is None:
        return None
    mask = ops.cast(mask, "bool")
    return ops.any(mask, axis=-1) if len(mask.shape) == 3 else mask


def last_output(h: Array, initial_h: Array, mask: Array | None) -> Array:
    if mask is None:
        return h
    return ops.where(ops.any(mask, axis=1, keepdims=True), h, _leading(initial_h, h))


def _leading(initial_h: Array, like: Array) -> Array:
    """Before the first step that counts, Keras outputs the initial h on JAX, and else zeros."""
    initial_h = ops.cast(initial_h, like.dtype)
    return initial_h if NAME == "jax" else ops.zeros_like(initial_h)


def _repeated_over_gaps(y: Array, mask: Array, leading: Array) -> Array:
    """Gives each masked step the latest output before it, or `leading` if there is none."""
    batch, steps = ops.shape(mask)
    taken = ops.cumsum(ops.cast(mask, "int32"), axis=1)
    positions = ops.arange(steps, dtype="int32")
    unmasked_first = ops.argsort(ops.where(mask, positions, positions + steps), axis=1)
    latest = ops.take_along_axis(unmasked_first, ops.maximum(taken - 1, 0), axis=1)
    rows = latest + steps * ops.arange(batch, dtype="int32")[:, None]
    repeated = ops.take(ops.reshape(y, (-1, y.shape[-1])), rows, axis=0)
    return ops.where(taken[..., None] > 0, repeated, leading[:, None])
