"""Layers for Keras 3 on its JAX, PyTorch and TensorFlow back ends.

Import this module before loading a saved model that has them.
"""

from fused_lstm.keras._backend import unfused
from fused_lstm.keras._bidirectional import Bidirectional
from fused_lstm.keras._embedding import EmbeddingDropout
from fused_lstm.keras._lstm import LSTM

__all__ = ["LSTM", "Bidirectional", "EmbeddingDropout", "unfused"]
