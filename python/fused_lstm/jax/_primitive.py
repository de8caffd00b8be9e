"""The LSTM as a primitive, for the sake of one rule: `vmap` over sequences makes one larger batch.

The rule has to apply before differentiation. Otherwise `grad(vmap(f))` would run a backward pass,
and store a gradient of the weights, for every example.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fused_lstm._arrays import Array
from fused_lstm.jax import _call
from fused_lstm.jax._call import Inputs, Outputs, Settings

_primitive = Primitive("fused_lstm")
_primitive.multiple_results = True


def lstm(settings: Settings, inputs: Inputs) -> Outputs:
    leaves, tree = jax.tree.flatten(inputs)
    return _outputs(settings, _primitive.bind(*leaves, settings=settings, tree=tree))


def _outputs(settings: Settings, leaves: Sequence[Array]) -> Outputs:
    y = [None] if settings.output == "none" else []
    cells = [] if settings.return_cells else [None]
    return Outputs(*y, *leaves, *cells)


def _expand(*leaves: Array, settings: Settings, tree: Any) -> list[Array]:
    return jax.tree.leaves(_call.lstm(settings, tree.unflatten(leaves)))


def _abstract(*avals: Any, **parameters: Any) -> list[Any]:
    return list(jax.make_jaxpr(lambda *leaves: _expand(*leaves, **parameters))(*avals).out_avals)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    moving = {index: each for index, each in enumerate(tangents) if type(each) is not ad.Zero}

    def function(varied: dict[int, Array]) -> list[Array]:
        leaves = (varied.get(index, primal) for index, primal in enumerate(primals))
        return _expand(*leaves, **parameters)

    return jax.jvp(function, ({index: primals[index] for index in moving},), (moving,))


def _batch(leaves: Sequence[Array], axes: Sequence[Any], settings: Settings, tree: Any) -> Any:
    inputs = tree.unflatten(leaves)
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    input_rows, output_rows = _row_axes(settings, inputs)
    # Masks are drawn by row, so they would change in a larger batch.
    draws = inputs.seed is not None or inputs.token_seed is not None
    shared = all(axis is None for axis, row in zip(axes, input_rows, strict=True) if row is None)
    if draws or not shared or size == 0:
        one_by_one = jax.vmap(partial(_expand, settings=settings, tree=tree), tuple(axes))
        return one_by_one(*leaves), [0] * len(output_rows)

    def fold(leaf: Array, axis: int | None, row: int | None) -> Array:
        if row is None:
            return leaf
        examples = jnp.moveaxis(batching.bdim_at_front(leaf, axis, size), 0, row)
        return jax.lax.collapse(examples, row, row + 2)

    def unfold(leaf: Array, row: int) -> Array:
        before, (rows, *after) = leaf.shape[:row], leaf.shape[row:]
        return leaf.reshape(*before, size, rows // size, *after)

    outputs = _primitive.bind(*map(fold, leaves, axes, input_rows), settings=settings, tree=tree)
    return list(map(unfold, outputs, output_rows)), output_rows


def _row_axes(settings: Settings, inputs: Inputs) -> tuple[list[int | None], list[int]]:
    """The batch axis of each leaf of the inputs, None if it has none, and of the outputs."""
    sequence = 0 if settings.batch_first else 1
    by_field = dict.fromkeys(("x", "ids", "mask", "reset"), sequence)
    by_field |= {"state": 1, "static": 0, "lengths": 0}
    y = {"all": sequence, "last": 0, "none": None}[settings.output]
    return (
        [by_field.get(path[0].name) for path, _ in jax.tree.leaves_with_path(inputs)],
        jax.tree.leaves(Outputs(y, 1, 1, 2 if settings.return_cells else None)),
    )


_primitive.def_impl(_expand)
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, mlir.lower_fun(_expand))
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
