"""Drop-in PyTorch modules over the fused kernels."""

import torch

if torch.__version__ < "2.11":
    raise ImportError(f"fused_lstm.torch needs PyTorch 2.11 or newer, got {torch.__version__}")

from fused_lstm._options import Dropout, Tokens
from fused_lstm.torch._cell import LSTMCell
from fused_lstm.torch._convert import convert, revert
from fused_lstm.torch._embedding import EmbeddingDropout
from fused_lstm.torch._lstm import LSTM

__all__ = ["LSTM", "Dropout", "EmbeddingDropout", "LSTMCell", "Tokens", "convert", "revert"]
