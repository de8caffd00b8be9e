"""The kernels on Keras's JAX back end."""

from typing import TYPE_CHECKING

import jax

from fused_lstm._arrays import Array
from fused_lstm._options import Dropout, Output, Scope
from fused_lstm.jax import embedding_dropout
from fused_lstm.jax._call import Inputs, Settings
from fused_lstm.jax._lstm import run

if TYPE_CHECKING:
    from fused_lstm.keras._backend import Call


def can_run(tensor: Array) -> bool:
    """Symbolic sizes mean an export, which cannot hold a call of the kernels."""
    return jax.default_backend() == "cpu" and not any(map(jax.export.is_symbolic_dim, tensor.shape))


def lstm(
    call: "Call", reverse: bool, output: Output, dropout: Dropout | None, training: bool
) -> tuple[Array | None, Array, Array]:
    settings = Settings(len(call.cells), True, reverse, output, dropout=dropout, transposed=True)
    inputs = Inputs(
        call.x, weights=tuple(call.cells), state=(call.h, call.c), mask=call.mask, seed=call.seed
    )
    return run(settings, inputs)[:3]


def embed(ids: Array, table: Array, p: float, seed: Array, scope: Scope) -> Array:
    return embedding_dropout(ids, table, p, batch_first=True, seed=seed, scope=scope)
