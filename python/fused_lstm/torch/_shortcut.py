"""Stock calls on the CPU, in as few Python steps as can be: a frame takes microseconds.

Only the kernel checks the arguments. It refuses before writing anything, so these functions then
return None and leave the call to the general path, which casts it or names the fault.
"""

from typing import Any

import torch
from torch import Tensor

from fused_lstm import _cpu
from fused_lstm._native import Options
from fused_lstm.torch._autograd import STEP, FusedLstm, FusedLstmCell, save
from fused_lstm.torch._call import Call, by_cell
from fused_lstm.torch._dispatch import is_eager, needs_gradient
from fused_lstm.torch._memory import empty_output

_REFUSALS = TypeError, ValueError, IndexError, AttributeError
_IN_PLACE = {"inplace": True}
_CALLS = {(count, order): Call(count, order) for count in (1, 2) for order in (False, True)}
_SEQUENCE = {order: Options(batch_first=order) for order in (False, True)}
_STEP = Options(output="none")


def applies(x: Any, hx: Any, weights: list[Any], extras: Any) -> bool:
    return (
        is_eager(x)
        and x.is_cpu
        and weights[0].itemsize > 2
        and (hx is None or (isinstance(hx, tuple) and len(hx) == 2 and hx[0] is not None))
        and not torch._C._is_any_autocast_enabled()
        and (not extras or (extras == _IN_PLACE and hx is not None and not torch.is_grad_enabled()))
    )


def lstm(module: Any, x: Any, hx: Any, weights: list[Any], inplace: bool) -> Any:
    call = _CALLS[2 if module.bidirectional else 1, bool(module.batch_first)]
    try:
        if torch.is_grad_enabled():
            h, c = (None, None) if hx is None else hx
            if needs_gradient((*weights, x, h, c)):
                y, h, c, _ = _record(call, None, False, x, None, h, c, *weights)
                return y, (h, c)
        y, final, _ = _sequence(call, x, hx, weights, inplace, None)
    except _REFUSALS:
        return None
    if inplace:
        torch.autograd.graph.increment_version(hx)
    return y, final


def cell(x: Tensor, hx: Any, weights: list[Any], inplace: bool) -> Any:
    cells: Any = [tuple(weights)]
    try:
        h, c = hx
        if torch.is_grad_enabled() and needs_gradient((*weights, x, h, c)):
            return _record_step(STEP, x, None, h, c, *weights)
        axes = None if x.dim() > 1 else (None, None)  # The steps, and a batch if there is none.
        state = advanced = h[axes], c[axes]
        if not inplace:
            hx = h, c = torch.empty_like(h), torch.empty_like(c)
            advanced = h[axes], c[axes]
        _cpu.forward(x[axes], (cells, 1), state, advanced, _STEP, None, None, None, None)
    except _REFUSALS:
        return None
    if inplace:
        torch.autograd.graph.increment_version(hx)
    return hx


def _sequence(call: Call, x: Tensor, hx: Any, weights: Any, inplace: bool, tape: Any) -> Any:
    """Returns y, the final state and the tape."""
    directions, batch_first, cells = call[0], call[1], by_cell(weights)
    gates, output = weights[1].shape
    first, second, _ = x.shape
    steps, batch = (second, first) if batch_first else (first, second)
    if steps == 0:
        raise ValueError("the kernel would accept this, but the stock module does not")
    if steps == 1:
        y = x.new_empty(first, second, directions * output)
    else:
        y = empty_output(x, steps, batch, directions * output, batch_first)
    if inplace:
        final = hx
    elif hx is None:
        final = x.new_empty(len(cells), batch, output), x.new_empty(len(cells), batch, gates // 4)
    else:
        final = torch.empty_like(hx[0]), torch.empty_like(hx[1])
    options = _SEQUENCE[batch_first]
    _, tape = _cpu.forward(x, (cells, directions), hx, final, options, y, None, tape, None)
    return y, final, tape


class _StockLstm(FusedLstm):
    @staticmethod
    def forward(ctx: Any, call: Call, tokens: Any, inplace: bool, *inputs: Any) -> Any:
        x, _, h, c, *weights = inputs
        hx = None if h is None else (h, c)
        y, (h, c), tape = _sequence(call, x, hx, weights, False, True)
        save(ctx, call, None, torch.from_numpy(tape), inputs)
        return y, h, c, None


# `Function.apply` first looks for the transforms that `is_eager` has ruled out.
_record: Any = super(torch.autograd.Function, _StockLstm).apply
_record_step: Any = super(torch.autograd.Function, FusedLstmCell).apply
