"""Allocates results. Large ones on the CPU take recycled memory, which has no pages to clear.

Each is a tensor in its own right and not a view, so the caller may edit or detach it in place.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fused_lstm import _cpu
from fused_lstm.torch._call import PLAIN

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def _recycled(like: Tensor, shape: tuple[int, ...]) -> np.ndarray | None:
    if type(like) not in PLAIN or not like.is_cpu:  # First, since a traced shape must not be read.
        return None
    nbytes = math.prod(shape) * like.itemsize
    if nbytes < _cpu.LEAST_RECYCLED or like.dtype not in _NUMPY_TYPES:
        return None
    return np.ndarray(shape, _NUMPY_TYPES[like.dtype], _cpu.recycled(nbytes))


def empty(like: Tensor, *shape: int) -> Tensor:
    array = _recycled(like, shape)
    return like.new_empty(*shape) if array is None else torch.from_numpy(array)


def empty_wide(like: Tensor, *shape: int) -> Tensor:
    """In the dtype of the cell state."""
    return empty(like, *shape) if like.itemsize > 2 else like.new_empty(shape, dtype=torch.float32)


def empty_output(like: Tensor, steps: int, batch: int, width: int, batch_first: bool) -> Tensor:
    """Time-major in memory for either axis order, as `nn.LSTM` returns it."""
    array = _recycled(like, (steps, batch, width))
    if array is not None:
        return torch.from_numpy(array.swapaxes(0, 1) if batch_first else array)
    if batch_first:
        return like.new_empty_strided((batch, steps, width), (width, batch * width, 1))
    return like.new_empty(steps, batch, width)


def empty_like(weight: Tensor) -> Tensor:
    """With the weight's own strides, which saves autograd a copy."""
    array = _recycled(weight, weight.shape) if weight.dim() == 2 else None
    if array is not None and weight.is_contiguous():
        return torch.from_numpy(array)
    if array is not None and weight.T.is_contiguous():
        return torch.from_numpy(array.reshape(array.shape[::-1]).T)
    return torch.empty_like(weight)
