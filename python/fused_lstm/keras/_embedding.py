"""The embedding layer with word-type dropout."""

from typing import Any, get_args

import keras
from keras import ops

from fused_lstm._arrays import Array
from fused_lstm._options import Scope
from fused_lstm.keras._backend import NAME, RefusesFusedExport, backend_for, widened


@keras.saving.register_keras_serializable(package="fused_lstm")
class EmbeddingDropout(RefusesFusedExport, keras.layers.Embedding):
    """`keras.layers.Embedding` that drops whole word types in training.

    Args:
        input_dim: The size of the vocabulary.
        output_dim: The number of features.
        rate: The probability of dropping a word. Survivors are scaled by 1 / (1 - rate).
        scope: Which occurrences of a word go or stay together: those in one "sequence", which is
            one index of the first axis, those in the whole "batch", or none, for "token".
        seed: Makes the series of masks repeatable.
        **kwargs: As for `keras.layers.Embedding`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        rate: float = 0.0,
        scope: Scope = "sequence",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be between 0 and 1, got {rate!r}")
        if scope not in get_args(Scope):
            raise ValueError(f"scope must be one of {get_args(Scope)}, got {scope!r}")
        weights = kwargs.pop("weights", None)  # They would build the layer before it is whole.
        super().__init__(input_dim, output_dim, **kwargs)
        self.rate, self.scope, self.seed = float(rate), scope, seed
        if rate:
            self.seed_generator = keras.random.SeedGenerator(seed)
            self.supports_jit = NAME != "tensorflow"
        if weights is not None:
            self.build()
            self.set_weights(
                weights if isinstance(weights, list) and len(weights) == 1 else [weights]
            )

    def call(self, inputs: Array, training: bool = False) -> Array:
        if not (training and self.rate):
            return super().call(inputs)
        if keras.backend.standardize_dtype(inputs.dtype) not in ("int32", "int64"):
            inputs = ops.cast(inputs, "int32")
        shape = ops.shape(inputs)
        ids = inputs if len(shape) == 2 else ops.reshape(inputs, (shape[0], -1))
        if backend := backend_for(ids):
            table = widened(self.embeddings, self.compute_dtype)
            x = backend.embed(ids, table, self.rate, self.seed_generator.next(), self.scope)
        else:
            x = self._unfused(ids)
        x = x if ids is inputs else ops.reshape(x, (*shape, self.output_dim))
        return ops.cast(x, self.compute_dtype)

    def compute_output_spec(self, inputs: Array, training: bool = False) -> Any:
        return super().compute_output_spec(inputs)

    def _unfused(self, ids: Array) -> Array:
        """The same distribution from Keras's own operations, with a draw for every word."""
        batch, steps = ops.shape(ids)
        shape = (
            1 if self.scope == "batch" else batch,
            steps if self.scope == "token" else self.input_dim,
        )
        draws = keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)
        if self.scope != "token":
            draws = ops.take_along_axis(draws, ids, axis=1)
        x = super().call(ids)
        scale = 1 / (1 - self.rate) if self.rate < 1 else 0.0
        return ops.where(draws[..., None] >= self.rate, x * scale, ops.zeros_like(x))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "scope": self.scope, "seed": self.seed}
