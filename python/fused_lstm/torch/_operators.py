"""The kernels as custom operators, for whatever traces: `torch.compile`, `torch.export`, modes.

Autograd does not follow a list with gaps, so the `Inputs` travel as the tensors that are present
and a flag for each place. An empty tensor stands for a result that is absent.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_lstm.torch import _kernels, _unfused
from fused_lstm.torch._autograd import unfused_gradients
from fused_lstm.torch._call import SCHEMA, WEIGHTS, C, Call, H, Inputs, Results, untraced


def _spread(values: Sequence[Any], present: Sequence[bool]) -> list[Any]:
    given = iter(values)
    return [next(given) if flag else None for flag in present]


def _picked(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def _filled(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in results)


def _asked_for(call: Call, results: Sequence[Any]) -> Results:
    y, h, c, cells, _ = results
    return None if call.output == "none" else y, h, c, cells if call.cells else None


@untraced
def _tape_width(device: torch.device, *sizes: int) -> int:
    width: int = _kernels.native_for(torch.empty(0, device=device))[0].tape_width(*sizes)
    return width


def _tape_width_for(call: Call, inputs: Inputs) -> int:
    """It is an argument so that graphs cached on disk do not outlive a change of the tape."""
    return _tape_width(inputs[WEIGHTS].device, *_kernels.tape_sizes(call, inputs))


@torch.library.custom_op(
    "fused_lstm::lstm",
    mutates_args=(),
    schema=f"(Tensor[] tensors, bool[] present, int tape_width, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _forward(tensors: list[Tensor], present: list[bool], tape_width: int, *fields: Any) -> Any:
    call, inputs = Call(*fields), _spread(tensors, present)
    # The kernel skips a tape's padding, and an operator must return the same bits each time.
    tape = _kernels.empty_tape(call, inputs, tape_width).zero_() if tape_width else None
    return _filled((*_kernels.forward(call, inputs, tape), tape), tensors[0])


@_forward.register_fake
def _(tensors: list[Tensor], present: list[bool], tape_width: int, *fields: Any) -> Any:
    call, inputs = Call(*fields), _spread(tensors, present)
    tape = _kernels.empty_tape(call, inputs, tape_width) if tape_width else None
    return _filled((*_kernels.empty_results(call, inputs), tape), tensors[0])


@torch.library.custom_op(
    "fused_lstm::lstm_backward",
    mutates_args=(),
    schema="(Tensor[] tensors, bool[] present, bool[] needs, Tensor tape, Tensor?[] upstream, "
    f"{SCHEMA}) -> Tensor[]",
)
def _backward(tensors: Any, present: Any, needs: Any, tape: Any, upstream: Any, *call: Any) -> Any:
    inputs = _spread(tensors, present)
    return _picked(_kernels.backward(Call(*call), inputs, tape, tuple(upstream), needs), needs)


@_backward.register_fake
def _(tensors: Any, present: Any, needs: Any, tape: Any, upstream: Any, *call: Any) -> Any:
    return _picked(_kernels.empty_gradients(_spread(tensors, present), tape.shape[1], needs), needs)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.present, ctx.tape_width, *call = inputs
    ctx.call = Call(*call)
    ctx.save_for_backward(output[4], *tensors)
    ctx.mark_non_differentiable(output[4])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *given: Any) -> Any:
    call, present, upstream = ctx.call, ctx.present, _asked_for(ctx.call, given)
    needs = [bool(needed) for needed in _spread(ctx.needs_input_grad[0], present)]
    tape, *tensors = ctx.saved_tensors
    inputs = _spread(tensors, present)
    if torch.is_grad_enabled():
        found = unfused_gradients(lambda again: _unfused.lstm(call, again), inputs, upstream, needs)
    else:
        if not ctx.tape_width:
            tape = _forward(tensors, present, _tape_width_for(call, inputs), *call)[4]
        # The tape has the initial state, and a compiled graph may have overwritten the original.
        kept = [flag and place not in (H, C) for place, flag in enumerate(present)]
        needed = _backward(_picked(inputs, kept), kept, needs, tape, list(upstream), *call)
        found = _spread(needed, needs)
    return _picked(found, present), None, None, *[None] * len(call)


_forward.register_autograd(_differentiate, setup_context=_save)


def lstm(call: Call, inputs: Inputs, record: bool) -> Results:
    """Without `record` there is still a gradient, for which forward runs once more."""
    present = [tensor is not None for tensor in inputs]
    tape_width = _tape_width_for(call, inputs) if record else 0
    return _asked_for(call, _forward(_picked(inputs, present), present, tape_width, *call))
