"""From what a module's caller passes to a `Call`, with the stock modules' types of error.

The kernel validates too, but not every path reaches it, and broadcasting would hide a bad shape.
"""

from collections.abc import Sequence
from typing import Any, TypedDict, get_args

import torch
from torch import Tensor

from fused_lstm._options import Dropout, Output, Scope, Tokens
from fused_lstm.torch._call import CELL_FIELDS, WEIGHTS, C, Call, H, Inputs, X, steps_and_batch
from fused_lstm.torch._dispatch import is_autocast
from fused_lstm.torch._masks import settled

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_OUTPUTS, _SCOPES = get_args(Output), get_args(Scope)


class CellExtras(TypedDict, total=False):
    inplace: bool
    slots: Tensor | Sequence[int] | None
    mask: Tensor | Sequence[Any] | None
    reset: Tensor | Sequence[Any] | None
    static: Tensor | None
    dropout: Dropout | None
    precision: str | None
    peepholes: Tensor | None
    clip: float | None
    coupled: bool


class Extras(CellExtras, total=False):
    reverse: bool
    lengths: Tensor | Sequence[int] | None
    output: Output
    cells: bool
    out: Tensor | None


def weights_of(module: torch.nn.Module, names: Sequence[str | None]) -> list[Any]:
    """Looked up at every call, since wrappers and parametrisations replace them."""
    parameters = module._parameters  # Ten times as quick as Module.__getattr__.
    return [n and (parameters[n] if n in parameters else getattr(module, n)) for n in names]


def check_names(module: torch.nn.Module, extras: Any, known: tuple[str, ...]) -> None:
    for name in extras:
        if name not in known:
            raise TypeError(f"{type(module).__name__} got an unexpected keyword argument {name!r}")


def check_supported(weight: Tensor) -> None:
    if not (weight.is_cpu or weight.is_cuda or weight.is_meta):
        raise NotImplementedError(
            f"fused_lstm.torch runs on CPU and CUDA devices, got {weight.device}"
        )
    if weight.dtype not in _FLOATS:
        raise NotImplementedError(
            f"fused_lstm.torch needs float32, float64, bfloat16 or float16, got {weight.dtype}"
        )


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    weight: Tensor,
    dtype_error: type[Exception] = RuntimeError,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    dtype = tensor.dtype
    if dtype != weight.dtype:
        wide_state = name == "hx[1]" and dtype == torch.float32 and weight.itemsize == 2
        if not (wide_state or (is_autocast(weight) and dtype.is_floating_point)):
            raise dtype_error(f"{name} must be {weight.dtype} like the weights, got {dtype}")
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if not (tensor.is_cpu and weight.is_cpu) and tensor.device != weight.device:
        raise RuntimeError(
            f"{name} must be on {weight.device} like the weights, got {tensor.device}"
        )


def checked_state(
    hx: Sequence[Tensor] | None, rows: tuple[int, ...], output: int, hidden: int, weight: Tensor
) -> Any:
    """(h, c) or (None, None). `rows` is their shape without the last axis."""
    if hx is None:
        return None, None
    if not isinstance(hx, (tuple, list)):
        raise TypeError(f"hx must be an (h, c) pair, got {type(hx).__name__}")
    if len(hx) != 2:
        raise RuntimeError(f"hx must be an (h, c) pair, got {len(hx)} tensors")
    check_tensor("hx[0]", hx[0], (*rows, output), weight)
    check_tensor("hx[1]", hx[1], (*rows, hidden), weight)
    return hx


def check_rate(name: str, p: Any) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {p}")
    return float(p)


def check_scope(scope: str) -> None:
    if scope not in _SCOPES:
        raise ValueError(f"scope must be one of {_SCOPES}, got {scope!r}")


def as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a regular list of numbers: {error}") from None


def _per_row(name: str, value: Any, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """A copy on the call's device, so that the caller may reuse theirs before backward."""
    if value is None:
        return None
    tensor = as_tensor(name, value)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    flags = name in ("mask", "reset")
    if not flags and (tensor.is_floating_point() or tensor.dtype == torch.bool) and tensor.numel():
        raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
    return tensor.to(device, torch.bool if flags else torch.int64, copy=True)


def settled_tokens(tokens: Tokens, training: bool) -> Tokens:
    """With ids of their own and a seed."""
    ids, table, p, seed, scope, padding_idx = tokens
    check_scope(scope)
    p = check_rate("p", p) if training else 0.0
    seed = settled(seed, table.device) if p else 0
    return type(tokens)(ids.clone(), table, p, seed, scope, padding_idx)


def with_dropout(call: Call, dropout: Dropout, device: torch.device) -> Call:
    rates = [check_rate(f"dropout.{Dropout._fields[i]}", dropout[i]) for i in range(4)]
    draws = dropout.training and max(rates) > 0
    return call._replace(
        seed=settled(dropout.seed if draws else 0, device),
        rates=rates,
        step_offset=dropout.step_offset,
        training=dropout.training,
    )


def with_extras(
    call: Call,
    inputs: Inputs,
    training: bool,
    between_layers: float,
    /,
    *,
    inplace: bool = False,
    slots: Any = None,
    reverse: bool = False,
    lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    static: Tensor | None = None,
    output: Output = "all",
    cells: bool = False,
    dropout: Dropout | None = None,
    precision: str | None = None,
    peepholes: Tensor | None = None,
    clip: float | None = None,
    coupled: bool = False,
) -> tuple[Call, Inputs]:
    """Adds the kernel's options to a stock call on a batch."""
    x, weight = inputs[X], inputs[WEIGHTS]
    inputs, device = [x, static, *inputs[H:]], weight.device
    steps, batch = steps_and_batch(x, call.batch_first)
    sequence = (batch, steps) if call.batch_first else (steps, batch)
    for name, flag, kind in (("inplace", inplace, int), ("cells", cells, bool)):
        if not isinstance(flag, kind):
            raise TypeError(f"{name} must be True or False, got {type(flag).__name__}")
    if inplace:
        check_carried(inputs[H], inputs[C])
    elif slots is not None:
        raise ValueError("slots picks rows of hx to update, so it needs inplace=True")
    if output not in _OUTPUTS:
        raise ValueError(f"output must be one of {_OUTPUTS}, got {output!r}")
    if precision not in (None, "tf32", "ieee"):
        raise ValueError(f"precision must be 'tf32', 'ieee' or None, got {precision!r}")
    if static is not None:
        check_tensor("static", static, (batch, static.shape[-1]), weight)
    if peepholes is not None:
        count = (len(inputs) - WEIGHTS) // CELL_FIELDS
        check_tensor("peepholes", peepholes, (count, 3, weight.shape[0] // 4), weight)
        for cell in range(count):
            inputs[WEIGHTS + (cell + 1) * CELL_FIELDS - 1] = peepholes[cell]

    call = Call(
        call.directions,
        call.batch_first,
        precision or call.precision,
        slots=_per_row("slots", slots, (batch,), device),
        lengths=_per_row("lengths", lengths, (batch,), device),
        mask=_per_row("mask", mask, sequence, device),
        reset=_per_row("reset", reset, sequence, device),
        reverse=reverse,
        output=output,
        cells=cells,
        clip=clip,
        coupled=coupled,
        streams=0 if slots is None else inputs[H].shape[1],
    )
    if dropout is not None:
        if not isinstance(dropout, Dropout):
            raise TypeError(f"dropout must be a Dropout, got {type(dropout).__name__}")
        training = training and dropout.training
        between_layers = dropout.between_layers or between_layers
    if dropout is not None or (training and between_layers):
        dropout = (dropout or Dropout())._replace(between_layers=between_layers, training=training)
        call = with_dropout(call, dropout, device)
    if isinstance(x, Tokens):
        inputs[X] = settled_tokens(x, training)
    return call, inputs


def check_carried(h: Tensor | None, c: Tensor | None) -> None:
    if h is None or c is None:
        raise ValueError("inplace=True needs a state to update; zero_state(batch) makes one")
    if h is c:
        raise ValueError("inplace=True needs separate tensors for h and c")
    if torch.is_grad_enabled() and (h.requires_grad or c.requires_grad):
        raise RuntimeError("inplace=True carries no gradient, so hx must not require one")
