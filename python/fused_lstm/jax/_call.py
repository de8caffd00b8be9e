"""One LSTM call as JAX sees it, and the native pair with its gradient rule."""

from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from fused_lstm import _cpu
from fused_lstm._arrays import Array, stand_in
from fused_lstm._native import CellWeights, GradientBuffers, Options, Upstream
from fused_lstm._options import Dropout, Output
from fused_lstm._packed import PackedWeights
from fused_lstm._weights import Weights
from fused_lstm.jax._embedding import Rows
from fused_lstm.jax._embedding import Settings as TokenSettings
from fused_lstm.jax._host import direct_forward, host_call, integer, like


class Settings(NamedTuple):
    """What is fixed at trace time."""

    directions: int = 1
    batch_first: bool = False
    reverse: bool = False
    output: Output = "all"
    return_cells: bool = False
    dropout: Dropout | None = None  # Its seed and step offset are in Inputs.
    tokens: TokenSettings | None = None
    clip: float | None = None
    coupled: bool = False
    packed: PackedWeights | None = None
    transposed: bool = False  # The matrices are [input, 4 * hidden]; XLA would copy to transpose.


class Inputs(NamedTuple):
    """What may be traced. Seeds and the step offset are `words`."""

    x: Array = None
    ids: Array = None
    table: Array = None
    weights: Any = None  # A tuple of CellWeights, unless they are packed.
    state: tuple[Array, Array] | None = None
    static: Array = None
    lengths: Array = None
    mask: Array = None
    reset: Array = None
    token_seed: Array = None
    seed: Array = None
    step_offset: Array = None


class Outputs(NamedTuple):
    y: Array
    h: Array
    c: Array
    cells: Array


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def lstm(settings: Settings, inputs: Inputs) -> Outputs:
    return _run(settings, inputs, record=False)[0]


def _results(settings: Settings, inputs: Inputs, record: bool) -> tuple[Outputs, Any]:
    """The types of the outputs and the tape. Bad shapes are refused here, while JAX traces."""
    stand_ins = jax.tree.map(stand_in, inputs)
    x, native_weights, options = _native(settings, stand_ins)
    shapes = _cpu.check_forward(x, native_weights, stand_ins.state, options, record)
    weights = settings.packed or Weights._unchecked(*native_weights)
    steps, batch = (inputs.ids if settings.tokens else inputs.x).shape[:2]
    if settings.batch_first:
        steps, batch = batch, steps

    def result(shape: tuple[int, ...] | None, dtype: str = weights.dtype) -> Any:
        return None if shape is None else jax.ShapeDtypeStruct(shape, dtype)

    h, c = weights._state(batch, result)
    cells = result((steps, *c.shape) if settings.return_cells else None)
    return Outputs(result(shapes.get("out")), h, c, cells), result(shapes.get("tape"))


def _native(settings: Settings, inputs: Inputs) -> tuple[Any, Any, Options]:
    """The x, weights and options of both native calls."""
    x, dropout = inputs.x, settings.dropout
    if settings.tokens:
        x = settings.tokens.tokens(inputs.ids, inputs.table, inputs.token_seed)
    if dropout:
        seed, step_offset = integer(inputs.seed), integer(inputs.step_offset)
        dropout = dropout._replace(seed=seed, step_offset=step_offset)
    options = Options(
        None, inputs.lengths, inputs.mask, inputs.reset, inputs.static, settings.batch_first,
        settings.reverse, settings.output, dropout, None, settings.clip, settings.coupled,
    )  # fmt: skip
    if settings.packed:
        return x, settings.packed._native, options
    return x, (_cells(settings, inputs.weights), settings.directions), options


def _cells(settings: Settings, cells: tuple[CellWeights, ...]) -> Any:
    return [cell.transposed() for cell in cells] if settings.transposed else cells


def _run(settings: Settings, inputs: Inputs, record: bool) -> tuple[Outputs, Array]:
    def kernel(results: tuple[Outputs, Array], inputs: Inputs) -> None:
        (y, h, c, cells), tape = results
        x, weights, options = _native(settings, inputs)
        _cpu.forward(x, weights, inputs.state, (h, c), options, y, cells, tape, None)

    results = _results(settings, inputs, record)
    if not (settings.packed or settings.tokens or settings.dropout):
        return _run_directly(settings, inputs, *results)
    outputs, tape = host_call(kernel, results, inputs)
    return outputs, tape


def _run_directly(
    settings: Settings, inputs: Inputs, outputs: Outputs, tape: Any
) -> tuple[Outputs, Array]:
    """Entering Python would take longer than a step of a small model does."""
    operands = [inputs.x, *(inputs.state or (None, None)), inputs.static]
    operands += [inputs.lengths, inputs.mask, inputs.reset, *chain(*inputs.weights)]
    *arrays, tape = direct_forward(
        [*outputs, tape],
        operands,
        batch_first=bool(settings.batch_first),
        clip=np.float64(settings.clip or 0),
        coupled=bool(settings.coupled),
        directions=np.int32(settings.directions),
        output=np.int32(get_args(Output).index(settings.output)),
        reverse=bool(settings.reverse),
        transposed=settings.transposed,
    )
    return Outputs(*arrays), tape


def _forward(settings: Settings, primals: Any) -> tuple[Outputs, Any]:
    def wanted(field: Any) -> bool:
        return any(primal.perturbed for primal in jax.tree.leaves(field))

    inputs = custom_vjp_primal_tree_values(primals)
    outputs, tape = _run(settings, inputs, record=True)
    # Only a residual's structure stays static, so it is what says which gradients to compute.
    names = ("x", "table", "weights", "state", "static")
    differentiated = {name: None for name in names if wanted(getattr(primals, name))}
    return outputs, (inputs, tape, differentiated)


def _backward(settings: Settings, residuals: Any, cotangents: Outputs) -> tuple[Inputs]:
    def kernel(gradients: Inputs, arguments: Any) -> None:
        inputs, tape, upstream = arguments
        x, weights, options = _native(settings, inputs)
        dweights = _cells(settings, gradients.weights) if gradients.weights else None
        with gradients.table.written() if gradients.table else nullcontext(gradients.x) as dx:
            buffers = GradientBuffers(dx, dweights, gradients.state, gradients.static)
            _cpu.backward(x, weights, options, tape, upstream, buffers, None)

    inputs, tape, differentiated = residuals
    wanted = {name: like(getattr(inputs, name)) for name in differentiated}
    if "table" in wanted:
        vocabulary, features = inputs.table.shape
        wanted["table"] = Rows.room(inputs.ids, vocabulary, features, inputs.table.dtype)
    upstream = Upstream(*(None if type(each) is SymbolicZero else each for each in cotangents))
    arguments = inputs._replace(state=None), tape, upstream
    gradients = host_call(kernel, Inputs(**wanted), arguments)
    if gradients.table:
        gradients = gradients._replace(table=gradients.table.dense(vocabulary))
    return (gradients,)


lstm.defvjp(_forward, _backward, symbolic_zeros=True)
