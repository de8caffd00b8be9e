"""The kernels on Keras's PyTorch back end, through `fused_lstm.torch`."""

from typing import TYPE_CHECKING

import torch

from fused_lstm._arrays import Array
from fused_lstm._options import Dropout, Output, Scope, Tokens
from fused_lstm.torch import _functional

if TYPE_CHECKING:
    from fused_lstm.keras._backend import Call


def can_run(tensor: Array) -> bool:
    return bool(tensor.is_cpu)


def lstm(
    call: "Call", reverse: bool, output: Output, dropout: Dropout | None, training: bool
) -> tuple[Array | None, Array, Array]:
    weights = [cell.transposed() for cell in call.cells]
    # A stateful layer overwrites its state before autograd is done with it.
    state = call.h.clone(), call.c.clone()
    seeded = dropout and dropout._replace(seed=_joined(call.seed))
    return _functional.lstm(
        call.x, weights, state, bidirectional=len(weights) == 2, batch_first=True, reverse=reverse,
        mask=call.mask, output=output, dropout=seeded,
    )[:3]  # fmt: skip


def embed(ids: Array, table: Array, p: float, seed: Array, scope: Scope) -> Array:
    return _functional.embedding_dropout(
        Tokens(ids, table, p, _joined(seed), scope), batch_first=True
    )


def _joined(seed: Array) -> Array:
    high, low = seed.to(torch.int64)
    return high << 32 | low
