"""Chooses how a checked call runs, and casts at the boundary.

- Eager: the kernel, inside an autograd.Function if there is a gradient.
- Traced, or on a tensor subclass: the kernel as a custom operator.
- Under torch.func or in forward mode: ordinary operations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_lstm._options import Tokens
from fused_lstm.torch import _kernels, _operators, _unfused
from fused_lstm.torch._autograd import FusedEmbedding, FusedLstm, gathered
from fused_lstm.torch._call import PLAIN, WEIGHTS, C, Call, H, Inputs, Results, X


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor has memory to read, and nothing is listening for operators."""
    return not (
        type(tensor) not in PLAIN
        or torch.compiler.is_compiling()
        or tensor.is_meta
        or tensor.is_neg()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or _is_transformed()
    )


def is_autocast(tensor: Tensor) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")
        and tensor.dtype != torch.float64
    )


def needs_gradient(inputs: Inputs) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def embed(tokens: Tokens, batch_first: bool) -> Tensor:
    table = tokens.table
    if not ((table.is_cuda or table.itemsize > 2) and is_eager(table)):
        return _unfused.embed(tokens, Call(batch_first=batch_first))
    if needs_gradient([table]):
        x: Tensor = FusedEmbedding.apply(tokens, batch_first, table)  # type: ignore[no-untyped-call]
        return x
    return _kernels.embed(tokens, batch_first)


def lstm(
    call: Call,
    inputs: Inputs,
    inplace: bool = False,
    out: Tensor | None = None,
    promotes: bool = False,
) -> Results:
    """Runs a call. With `inplace`, the caller's state is the result to use.

    Args:
        promotes: Under the CPU's autocast, results keep the width of the state, as they do where
            PyTorch builds an LSTM from separate operations.
    """
    x, first = inputs[X], inputs[WEIGHTS]
    tokens = None
    tensors = inputs
    if isinstance(x, Tokens):
        tokens, x = x, x.table
        tensors = (x, *inputs[1:])
    learns = needs_gradient(tensors)
    if learns and out is not None:
        raise RuntimeError("out= does not support gradients; call it under torch.no_grad()")

    c = inputs[C]
    as_given = first.itemsize > 2 or (first.is_cuda and c is not None and c.itemsize > 2)
    if not (as_given and is_eager(x)) or is_autocast(first):
        return _staged(call, inputs, learns, inplace, out, promotes)
    results: Results
    if learns:
        results = FusedLstm.apply(call, tokens, inplace, *tensors)  # type: ignore[no-untyped-call]
    else:
        results = _kernels.forward(call, inputs, None, (inputs[H], c) if inplace else None, out)
    if inplace:
        torch.autograd.graph.increment_version((inputs[H], c))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return results


def _staged(
    call: Call, inputs: Inputs, learns: bool, inplace: bool, out: Tensor | None, promotes: bool
) -> Results:
    """Gathers and casts, calls a pure function, then casts and writes back."""
    x, static, h, c, *weights = inputs
    if isinstance(x, Tokens):
        x = _unfused.embed(x, call)
    state = (h, c)
    if inplace:
        _check_apart(h, c)
        h, c = gathered(state, call.slots)

    y_dtype = weights[0].dtype
    c_dtype = y_dtype if c is None else c.dtype
    if is_autocast(weights[0]):
        y_dtype = torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu")
        if promotes and not x.is_cuda:
            y_dtype = torch.promote_types(y_dtype, (x if c is None else c).dtype)
        c_dtype = y_dtype
    wide = torch.promote_types(y_dtype, torch.float32)
    dtype = y_dtype if x.is_cuda else wide  # The CPU kernels have no 16-bit activations.
    cast = [_to(t, dtype) for t in (x, static, h)] + [_to(c, wide)]
    transformed = _is_transformed()
    # In inference they do read 16-bit weights.
    narrow = weights[0].itemsize == 2 and x.is_cpu and not learns and is_eager(x)
    cast += [_to(weight, weights[0].dtype if narrow else dtype) for weight in weights]

    if transformed:
        y, h, c, cells = _unfused.lstm(call, cast)
    elif not is_eager(x):
        # An exported program is nearly always for inference, whatever the mode was when exporting.
        y, h, c, cells = _operators.lstm(call, cast, learns and not torch.compiler.is_exporting())
    elif learns:
        y, h, c, cells = FusedLstm.apply(call, None, False, *cast)  # type: ignore[no-untyped-call]
    else:
        y, h, c, cells = _kernels.forward(call, cast)

    y = _to(y, y_dtype) if out is None else _write_out(out, y, y_dtype)
    if inplace:
        for part, rows in zip(state, (h, c), strict=True):
            if call.slots is None:
                part.copy_(rows.detach())
            else:
                part.index_copy_(1, call.slots, rows.detach().to(part.dtype))
    return y, h.to(y_dtype), c.to(c_dtype), _to(cells, c_dtype)


def _check_apart(h: Tensor, c: Tensor) -> None:
    """The kernel checks a state that it writes, but here it writes a copy."""
    shared = any(
        n > 1 and not step for t in (h, c) for n, step in zip(t.shape, t.stride(), strict=True)
    )
    if not torch.compiler.is_compiling() and type(h) in PLAIN:
        shared |= h.data_ptr() == c.data_ptr() != 0
    if shared:
        raise ValueError("hx is written in place but its elements overlap each other")


def _to(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _write_out(out: Tensor, y: Tensor | None, dtype: torch.dtype) -> Tensor:
    if y is None:
        raise ValueError('out must be None when output is "none"')
    if out.shape != y.shape or out.device != y.device:
        got = f"{list(out.shape)} on {out.device}"
        raise ValueError(f"out must have shape {list(y.shape)} on {y.device}, got {got}")
    if out.dtype != dtype:
        raise TypeError(f"out must be {dtype}, got {out.dtype}")
    return out.copy_(y)
