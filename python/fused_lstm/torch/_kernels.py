"""The native functions on tensors, with PyTorch allocating. Nothing here knows about autograd."""

import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_lstm import _cpu
from fused_lstm._arrays import Runtime, runtime_of
from fused_lstm._embedding import SparseGradient
from fused_lstm._native import backend
from fused_lstm._options import Tokens
from fused_lstm.torch import _memory
from fused_lstm.torch._call import (
    CELL_FIELDS,
    STATIC,
    WEIGHTS,
    C,
    Call,
    H,
    Inputs,
    Pair,
    Results,
    SparseTokens,
    X,
    by_cell,
    steps_and_batch,
)

_ON_CPU = _cpu, runtime_of(torch.empty(0, device="cpu"))


def native_for(tensor: Tensor) -> tuple[ModuleType, Runtime]:
    if tensor.is_cpu or tensor.is_meta:
        return _ON_CPU
    runtime = runtime_of(tensor)
    return backend(runtime), runtime


def allows_tf32(precision: str) -> bool:
    if precision == "rnn":
        precision = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
    elif precision == "matmul":
        precision = torch.backends.cuda.matmul.fp32_precision
    return precision == "tf32"


def _options(call: Call, static: Tensor | None, on_gpu: bool) -> tuple[Any, ...]:
    """The fields of `Options`, as a plain tuple, which is quicker to make."""
    (
        _, batch_first, precision, seed, rates, step_offset, training, slots, lengths, mask, reset,
        reverse, output, _, clip, coupled, _,
    ) = call  # fmt: skip
    dropout = None if seed is None else (*rates, seed, step_offset, training)
    tf32 = "tf32" if on_gpu and allows_tf32(precision) else None
    return (
        slots, lengths, mask, reset, static, batch_first, reverse, output, dropout, tf32, clip,
        coupled,
    )  # fmt: skip


def _floats_of(x: Tensor | Tokens) -> Tensor:
    """Results take their type from it, since on the CPU the weights may be narrower."""
    floats: Tensor = x.table if isinstance(x, Tokens) else x
    return floats


def _empty_state(inputs: Inputs, batch: int) -> Pair:
    if inputs[H] is not None and inputs[H].is_contiguous() and inputs[C].is_contiguous():
        return torch.empty_like(inputs[H]), torch.empty_like(inputs[C])
    like = _floats_of(inputs[X])
    gates, output = inputs[WEIGHTS + 1].shape
    cells = (len(inputs) - WEIGHTS) // CELL_FIELDS
    h = like.new_empty(cells, batch, output)
    return h, _memory.empty_wide(like, cells, batch, gates // 4)


def tape_sizes(call: Call, inputs: Inputs) -> tuple[int, int, int, int]:
    """The arguments of a back end's `tape_width`."""
    gates, output = map(operator.index, inputs[WEIGHTS + 1].shape)
    layers = (len(inputs) - WEIGHTS) // CELL_FIELDS // call.directions
    return gates // 4, 0 if inputs[WEIGHTS + 4] is None else output, layers, call.directions


def empty_tape(call: Call, inputs: Inputs, width: int | None = None) -> Tensor:
    weight = inputs[WEIGHTS]
    steps, batch = steps_and_batch(inputs[X], call.batch_first)
    if width is None:
        width = native_for(weight)[0].tape_width(*tape_sizes(call, inputs))
    return _memory.empty_wide(weight, steps + 1, batch, width)


def empty_results(
    call: Call, inputs: Inputs, final: Pair | None = None, y: Tensor | None = None
) -> Results:
    """Room for the results, apart from what is given. It reads only shapes."""
    steps, batch = steps_and_batch(inputs[X], call.batch_first)
    h, c = final or _empty_state(inputs, batch)
    like = _floats_of(inputs[X])
    gates, output = inputs[WEIGHTS + 1].shape
    if y is None and call.output != "none":
        width = call.directions * output
        if call.output == "last":
            y = like.new_empty(batch, width)
        else:
            y = _memory.empty_output(like, steps, batch, width, call.batch_first)
    cells = _memory.empty_wide(like, steps, h.shape[0], batch, gates // 4) if call.cells else None
    return y, h, c, cells


def forward(
    call: Call,
    inputs: Inputs,
    tape: Tensor | None = None,
    final: Pair | None = None,
    out: Tensor | None = None,
) -> Results:
    """`final` receives the final state. Without it, and with slots, h and c are gathered rows.

    On the CPU, 16-bit weights go with float32 for everything else, and record no tape.
    """
    x, static, h, c, first = inputs[: WEIGHTS + 1]
    if call.slots is not None and final is None:
        return _forward_gathered(call, inputs, tape, call.slots)
    results = y, final_h, final_c, cells = empty_results(call, inputs, final, out)
    native, runtime = native_for(first)
    run = _cpu.forward_widening if first.itemsize == 2 and first.is_cpu else native.forward
    run(
        x,
        (by_cell(inputs[WEIGHTS:]), call.directions),
        None if h is None else (h, c),
        (final_h, final_c),
        _options(call, static, first.is_cuda),
        y,
        cells,
        tape,
        runtime,
    )
    return results


def _forward_gathered(call: Call, inputs: Inputs, tape: Tensor | None, slots: Tensor) -> Results:
    """Slots also name the streams for dropout, so gathered rows go back where they came from."""
    slots = slots.clamp(0, call.streams - 1)  # A bad slot is for the kernel to report.
    h, c = (
        rows.new_empty(len(rows), call.streams, rows.shape[2]).index_copy_(1, slots, rows)
        for rows in (inputs[H], inputs[C])
    )
    y, _, _, cells = forward(call, (*inputs[:H], h, c, *inputs[WEIGHTS:]), tape, (h, c))
    return y, h.index_select(1, slots), c.index_select(1, slots), cells


def empty_gradients(inputs: Inputs, batch: int, needs: Sequence[bool]) -> list[Any]:
    """Laid out as the `Inputs`. The kernel computes all weights or none, and so for h and c."""
    x, static = inputs[:H]
    gradients: list[Any] = [
        _memory.empty(x, *x.shape) if needs[X] else None,
        static.new_empty(*static.shape) if needs[STATIC] else None,
    ]
    gradients += _empty_state(inputs, batch) if needs[H] or needs[C] else (None, None)
    learns = any(needs[WEIGHTS:])
    return gradients + [
        _memory.empty_like(weight) if learns and weight is not None else None
        for weight in inputs[WEIGHTS:]
    ]


def backward(
    call: Call, inputs: Inputs, tape: Tensor, upstream: Results, needs: Sequence[bool]
) -> list[Any]:
    """The gradient of each of the `Inputs` that `needs` one, and perhaps of a few more."""
    x, static, _, _, first = inputs[: WEIGHTS + 1]
    native, runtime = native_for(first)
    dtable = SparseGradient(x, runtime) if needs[X] and isinstance(x, Tokens) else None
    gradients = empty_gradients(inputs, tape.shape[1], (False, *needs[1:]) if dtable else needs)
    dx, dstatic, dh, dc, dfirst = gradients[: WEIGHTS + 1]
    buffers = (
        dtable.buffers if dtable else dx,
        None if dfirst is None else by_cell(gradients[WEIGHTS:]),
        None if dh is None else (dh, dc),
        dstatic,
    )
    options = _options(call, static, first.is_cuda)
    native.backward(
        x, (by_cell(inputs[WEIGHTS:]), call.directions), options, tape, upstream, buffers, runtime
    )
    if dtable:
        gradients[X] = _table_gradient(x, dtable)
    return gradients


def embed(tokens: Tokens, batch_first: bool) -> Tensor:
    native, runtime = native_for(tokens.table)
    x: Tensor = native.embed(tokens, batch_first, None, runtime)
    return x


def embed_backward(tokens: Tokens, batch_first: bool, dx: Tensor) -> Tensor:
    native, runtime = native_for(tokens.table)
    dtable = SparseGradient(tokens, runtime)
    native.embed_backward(tokens, batch_first, dx, dtable.buffers, runtime)
    return _table_gradient(tokens, dtable)


def _table_gradient(tokens: Tokens, dtable: SparseGradient) -> Tensor:
    if isinstance(tokens, SparseTokens):
        return torch.sparse_coo_tensor(
            dtable.rows[None],
            dtable.values,
            dtable.shape,
            check_invariants=False,
            is_coalesced=True,
        )
    dense: Tensor = torch.zeros_like(tokens.table)
    dtable.add_to(dense)
    return dense
