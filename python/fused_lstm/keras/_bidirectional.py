"""The wrapper that runs both directions of an LSTM at once."""

from typing import Any

import keras
from keras import ops

from fused_lstm._arrays import Array
from fused_lstm.keras._backend import backend_for
from fused_lstm.keras._lstm import LSTM, last_output, run_together, step_mask


@keras.saving.register_keras_serializable(package="fused_lstm")
class Bidirectional(keras.layers.Bidirectional):
    """`keras.layers.Bidirectional`, with both directions of a fused `LSTM` in one native call.

    Threads then take a direction each, and never wait for each other. Whatever one call cannot
    express runs as in Keras's wrapper, one layer after the other.
    """

    def call(
        self, sequences: Array, initial_state: Any = None, mask: Any = None, training: Any = None
    ) -> Any:
        layers = self.forward_layer, self.backward_layer
        backend = backend_for(sequences)
        if backend is None or not self._is_one_call():
            return super().call(sequences, initial_state, mask, training)

        batch = ops.shape(sequences)[0]
        state = initial_state or [
            each for layer in layers for each in layer.get_initial_state(batch)
        ]
        mask = step_mask(mask)
        y, h, c = run_together(backend, layers, sequences, state, mask, training)
        if y is None:
            lasts = [last_output(h[n], state[2 * n], mask) for n in (0, 1)]
            y = ops.concatenate(lasts, axis=-1)
        results = tuple(ops.cast(each, self.compute_dtype) for each in (y, h[0], c[0], h[1], c[1]))
        return results if self.return_state else results[0]

    def _is_one_call(self) -> bool:
        def settings(layer: LSTM) -> tuple[Any, ...]:
            return layer.units, layer.use_bias, layer.dropout, layer.recurrent_dropout

        layers = forward, backward = self.forward_layer, self.backward_layer
        return (
            all(type(layer) is LSTM and layer._is_plain() for layer in layers)
            and all(layer.dtype_policy == self.dtype_policy for layer in layers)
            and not any(layer.stateful or layer.activity_regularizer for layer in layers)
            and settings(forward) == settings(backward)
            and not forward.go_backwards
            and self.merge_mode == "concat"
        )
