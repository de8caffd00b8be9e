"""For the recorders whose graphs cannot hold a custom operator: ONNX, TorchScript and torch.fx."""

from typing import Any, NoReturn

import torch
from torch import nn

from fused_lstm.torch._call import untraced


@untraced
def _exports_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def wants_stock(extras: Any) -> bool:
    """Whether the call has to be recorded as PyTorch's own LSTM operator."""
    if torch.compiler.is_compiling():
        stock = torch.compiler.is_exporting() and _exports_onnx()
    else:
        stock = torch._C._is_tracing()
    if stock and extras:
        recorder = "ONNX export" if _exports_onnx() else "torch.jit.trace"
        raise NotImplementedError(f"{recorder} does not support {', '.join(extras)}")
    return stock


def as_leaf(module: nn.Module, input: Any, *args: Any, **kwargs: Any) -> Any:
    """For an input that is not a tensor. torch.fx gets one node, as for a stock module."""
    if not isinstance(input, torch.fx.Proxy):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    tracer: Any = input.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, *args), kwargs)


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise NotImplementedError(
        f"fused_lstm.torch.{type(module).__name__} does not support torch.jit.script; use "
        "torch.export or torch.jit.trace, or go back to the stock modules with revert(model)"
    )
