"""Everything in plain float64 NumPy, written from the equations, to check the kernels against.

The functions take the arguments of their namesakes in `fused_lstm`, as NumPy arrays of any float
type, and return float64. They draw the same masks from the same seeds. They are slow, they check
almost nothing, and nothing falls back on them.
"""

from fused_lstm.reference._embedding import (
    SparseGradient,
    embedding_dropout,
    embedding_dropout_vjp,
)
from fused_lstm.reference._lstm import fused_lstm, fused_lstm_vjp

__all__ = [
    "SparseGradient",
    "embedding_dropout",
    "embedding_dropout_vjp",
    "fused_lstm",
    "fused_lstm_vjp",
]
