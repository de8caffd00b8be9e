"""Plain inference on the CPU, in as few Python steps as can be: a frame takes microseconds.

Only the kernel checks the arguments. It refuses before writing anything, so these functions then
return None and leave the call to the general path, which casts it or names the fault.
"""

from typing import Any

import torch
from torch import Tensor

from fused_lstm import _cpu
from fused_lstm._native import Options
from fused_lstm.torch._call import by_cell
from fused_lstm.torch._dispatch import is_eager
from fused_lstm.torch._memory import empty_output

_IN_PLACE = {"inplace": True}
_SEQUENCE = {order: Options(batch_first=order) for order in (False, True)}
_STEP = Options(output="none")


def applies(x: Any, extras: Any) -> bool:
    return (
        not torch.is_grad_enabled()
        and is_eager(x)
        and x.is_cpu
        and not torch._C._is_any_autocast_enabled()
        and (not extras or extras == _IN_PLACE)
    )


def lstm(module: Any, x: Any, hx: Any, weights: list[Any], inplace: bool) -> Any:
    batch_first, directions = module.batch_first, 2 if module.bidirectional else 1
    output = module.proj_size or module.hidden_size
    cells = by_cell(weights)
    try:
        first, second, _ = x.shape
        steps, batch = (second, first) if batch_first else (first, second)
        if steps == 1:
            y = x.new_empty(first, second, directions * output)
        else:
            y = empty_output(x, steps, batch, directions * output, batch_first)
        if steps == 0 or (hx is None and inplace):
            return None
        if inplace:
            final = hx
        elif hx is None:
            sizes = output, module.hidden_size
            final = tuple([x.new_empty(len(cells), batch, size) for size in sizes])
        else:
            final = torch.empty_like(hx[0]), torch.empty_like(hx[1])
        _cpu.forward(x, (cells, directions), hx, final, _SEQUENCE[batch_first], y, None, None, None)
    except (TypeError, ValueError, IndexError):
        return None
    if inplace:
        torch.autograd.graph.increment_version(hx)
    return y, final


def cell(x: Tensor, hx: Any, weights: list[Any], inplace: bool) -> Any:
    cells: Any = [tuple(weights)]
    try:
        h, c = hx
        state = advanced = h[None], c[None]
        if not inplace:
            hx = h, c = torch.empty_like(h), torch.empty_like(c)
            advanced = h[None], c[None]
        _cpu.forward(x[None], (cells, 1), state, advanced, _STEP, None, None, None, None)
    except (TypeError, ValueError, IndexError):
        return None
    if inplace:
        torch.autograd.graph.increment_version(hx)
    return hx
