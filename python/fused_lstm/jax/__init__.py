"""The LSTM and the embedding for JAX on the CPU, under `jit`, `grad` and `vmap`.

Importing this module makes `Weights` and packed weights pytrees.
"""

from fused_lstm.jax._embedding import embedding_dropout
from fused_lstm.jax._lstm import fused_lstm

__all__ = ["embedding_dropout", "fused_lstm"]
