"""The differentiable operations on loose tensors, for an adapter that owns its parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_lstm._native import CellWeights
from fused_lstm._options import Tokens
from fused_lstm.torch import _arguments, _dispatch
from fused_lstm.torch._call import Call, Results


def lstm(
    x: Tensor | Tokens,
    weights: Sequence[CellWeights],
    state: Sequence[Tensor] | None = None,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    **extras: Any,
) -> Results:
    """Takes the extras of `LSTM.forward`, except `inplace`, `slots` and `out`."""
    inputs = (x, None, *(state or (None, None)), *(tensor for cell in weights for tensor in cell))
    _arguments.check_supported(weights[0].weight_ih)
    call = Call(2 if bidirectional else 1, batch_first)
    return _dispatch.lstm(*_arguments.with_extras(call, inputs, True, 0.0, **extras))


def embedding_dropout(tokens: Tokens, batch_first: bool) -> Tensor:
    _arguments.check_supported(tokens.table)
    return _dispatch.embed(_arguments.settled_tokens(tokens, True), batch_first)
