"""The kernels work behind the back of PyTorch's autograd, which must not end in wrong gradients."""

import sys
from typing import Any

from numpy import ndarray


def guard_autograd(written: tuple[Any, ...], read: tuple[Any, ...] = ()) -> None:
    """Refuses tensors whose history a call would lose, and counts its writes as in-place edits.

    Both arguments may hold anything, nested in tuples and lists.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return
    edited = _tensors(written)
    if (tensors := edited + _tensors(read)) and torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                raise ValueError(
                    f"a tensor of shape {list(tensor.shape)} requires grad, and autograd cannot "
                    "follow this call: use fused_lstm.torch, torch.no_grad() or detach()"
                )
    if edited:
        torch.autograd.graph.increment_version(edited)


def _tensors(values: Any) -> list[Any]:
    found = []
    for value in values:
        if value is None or type(value) is ndarray:
            continue
        if isinstance(value, (tuple, list)):
            found += _tensors(value)
        elif hasattr(value, "requires_grad"):
            found.append(value)
    return found
