"""The LSTM's interface for JAX, and the weights as a pytree."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fused_lstm._arrays import Array
from fused_lstm._options import Dropout, Output, Tokens
from fused_lstm._packed import PackedWeights
from fused_lstm._state import State
from fused_lstm._weights import Weights
from fused_lstm.jax import _primitive
from fused_lstm.jax._call import Inputs, Outputs, Settings
from fused_lstm.jax._embedding import Settings as TokenSettings
from fused_lstm.jax._host import indices, varying_together, widened, words


def _unflatten(directions: int, children: Any) -> Weights:
    return Weights._unchecked(children[0], directions)


jax.tree_util.register_static(PackedWeights)
jax.tree_util.register_pytree_with_keys(
    Weights,
    lambda weights: ([(jax.tree_util.GetAttrKey("cells"), weights.cells)], weights.directions),
    _unflatten,
    lambda weights: ([weights.cells], weights.directions),
)


def fused_lstm(
    x: Array | Tokens,
    weights: Weights | PackedWeights,
    state: Sequence[Array] | None = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Array | None = None,
    mask: Array | None = None,
    reset: Array | None = None,
    static: Array | None = None,
    output: Output = "all",
    dropout: Dropout | None = None,
    clip: float | None = None,
    coupled: bool = False,
    return_cells: bool = False,
) -> tuple[Any, ...]:
    """`fused_lstm.fused_lstm` as a pure function: `state` is only read.

    Arrays, seeds and `step_offset` may be traced; rates and the other options may not. A seed is an
    integer or a `jax.random` key, and whatever draws masks needs one.

    Returns:
        `(y, final_state)`, and with `return_cells` a third item, every cell state. The final state
        is the same kind of pair as `state`, so that it can be the carry of a `lax.scan`.
    """
    if not isinstance(weights, Weights | PackedWeights):
        raise TypeError(f"weights must be Weights or packed weights, got {type(weights).__name__}")
    if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
        raise TypeError(f"state must be an (h, c) pair, got {type(state).__name__}")
    if dropout is not None and not isinstance(dropout, Dropout):
        raise TypeError(f"dropout must be a Dropout, got {type(dropout).__name__}")
    training = dropout is None or dropout.training

    arrays: dict[str, Any] = {"x": x}
    tokens = None
    if isinstance(x, Tokens):
        tokens = TokenSettings(float(x.p), x.scope, x.padding_idx)
        arrays = {"ids": indices(x.ids, "ids"), "table": x.table}
        if tokens.p and training:
            arrays["token_seed"] = words(x.seed, "the seed of Tokens")
    if dropout is not None:
        between_layers, input, recurrent, zoneout = rates = tuple(map(float, dropout[:4]))
        if any(rates) and training:
            arrays["seed"] = words(dropout.seed, "dropout.seed")
            arrays["step_offset"] = words(dropout.step_offset, "dropout.step_offset")
        dropout = Dropout(between_layers, input, recurrent, zoneout, training=bool(training))

    packed = weights if isinstance(weights, PackedWeights) else None
    settings = Settings(
        weights.directions, batch_first, reverse, output, return_cells, dropout, tokens, clip,
        coupled, packed,
    )  # fmt: skip
    inputs = Inputs(
        weights=weights.cells if isinstance(weights, Weights) else None,
        state=None if state is None else (state[0], state[1]),
        static=static,
        lengths=indices(lengths, "lengths"),
        mask=None if mask is None else jnp.asarray(mask, bool),
        reset=None if reset is None else jnp.asarray(reset, bool),
        **arrays,
    )
    y, h, c, cells = run(settings, inputs)
    kind: Any = type(state)
    final = kind((h, c)) if kind in (tuple, list) else State(h, c)
    return (y, final, cells) if return_cells else (y, final)


@partial(jax.jit, static_argnums=0)
def run(settings: Settings, inputs: Inputs) -> Outputs:
    """Computes in at least float32. `y` has the dtype of `x`, and a given state keeps its own."""
    y, h, c, cells = _primitive.lstm(settings, varying_together(jax.tree.map(widened, inputs)))
    dtype = jnp.result_type(inputs.table if settings.tokens else inputs.x)
    h_dtype, c_dtype = map(jnp.result_type, inputs.state or (dtype, c))
    return Outputs(
        None if y is None else y.astype(dtype), h.astype(h_dtype), c.astype(c_dtype), cells
    )
