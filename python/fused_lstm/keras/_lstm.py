"""The LSTM layer."""

from typing import Any

import keras
from keras import ops

from fused_lstm._arrays import Array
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

        if keras.tree.is_nested(mask):
            mask = mask[0]
        if mask is not None:
            mask = ops.cast(mask, "bool")
            mask = ops.any(mask, axis=-1) if len(mask.shape) == 3 else mask
        # Keras ignores a rate of 1.
        input_rate, recurrent_rate = self.dropout % 1, self.recurrent_dropout % 1
        dropout = seed = None
        if training and (input_rate or recurrent_rate):
            dropout = Dropout(input=input_rate, recurrent=recurrent_rate)
            seed = self.cell.seed_generator.next()

        cell = self.cell
        x, kernel, recurrent_kernel, bias, h0, c0 = (
            widened(tensor, self.compute_dtype)
            for tensor in (sequences, cell.kernel, cell.recurrent_kernel, cell.bias, *initial_state)
        )
        call = Call(x, kernel, recurrent_kernel, bias, h0[None], c0[None], mask, seed)
        output: Output = "all" if self.return_sequences else "none"
        y, h, c = backend.lstm(call, self.go_backwards, output, dropout, bool(training))
        h, c = ops.squeeze(h, 0), ops.squeeze(c, 0)

        if self.go_backwards:  # Keras gives outputs in the order in which they were computed.
            y, mask = (None if each is None else ops.flip(each, 1) for each in (y, mask))
        last = h
        if mask is not None:
            # Before the first step that counts, Keras outputs the initial h on JAX, else zeros.
            leading = h0 if NAME == "jax" else ops.zeros_like(h0)
            if self.zero_output_for_mask:
                last = ops.where(mask[:, -1:], h, ops.zeros_like(h))
            elif y is None:
                last = ops.where(ops.any(mask, axis=1, keepdims=True), h, leading)
            else:
                y = _repeated_over_gaps(y, mask, leading)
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
