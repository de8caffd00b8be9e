"""A whole multi-step LSTM in one native call, and an embedding fused with word-type dropout."""

from fused_lstm import layouts
from fused_lstm._arrays import unchecked_indices
from fused_lstm._cpu import release_memory
from fused_lstm._embedding import SparseGradient, embedding_dropout, embedding_dropout_vjp
from fused_lstm._info import Info, info
from fused_lstm._lstm import Gradients, fused_lstm, fused_lstm_vjp
from fused_lstm._options import Dropout, Tokens
from fused_lstm._packed import PackedWeights
from fused_lstm._state import State
from fused_lstm._weights import Weights

__all__ = [
    "Dropout",
    "Gradients",
    "Info",
    "PackedWeights",
    "SparseGradient",
    "State",
    "Tokens",
    "Weights",
    "embedding_dropout",
    "embedding_dropout_vjp",
    "fused_lstm",
    "fused_lstm_vjp",
    "info",
    "layouts",
    "release_memory",
    "unchecked_indices",
]
