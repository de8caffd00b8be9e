"""How the adapter describes one call, on every path that can run it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from fused_lstm._native import CellWeights
from fused_lstm._options import Output, Tokens

PLAIN = (Tensor, torch.nn.Parameter)
"""The types of tensor that hold their own elements and intercept no operator."""

Function = TypeVar("Function", bound=Callable[..., Any])
Pair: TypeAlias = tuple[Tensor, Tensor]

Inputs: TypeAlias = Sequence[Any]
"""What may have a gradient: x, static, h, c, then the fields of `CellWeights` for each cell.

Absent entries are None. `x` may be `Tokens`. It is flat because autograd tracks nothing nested.
"""

X, STATIC, H, C, WEIGHTS = range(5)
CELL_FIELDS = len(CellWeights._fields)

Results: TypeAlias = tuple[Any, Any, Any, Any]
"""y, the final h and c, and the cell states. Those not asked for are None."""


class Call(NamedTuple):
    """Everything but the `Inputs`, in types that an operator's schema can hold."""

    directions: int = 1
    batch_first: bool = False
    precision: str = "rnn"
    """"tf32", "ieee", or the PyTorch switch that decides when the kernel runs: "rnn", "matmul"."""
    seed: Tensor | None = None
    """None when there is no dropout of any kind."""
    rates: Sequence[float] = (0.0, 0.0, 0.0, 0.0)
    """As the first four fields of `Dropout`."""
    step_offset: int = 0
    training: bool = True
    slots: Tensor | None = None
    lengths: Tensor | None = None
    mask: Tensor | None = None
    reset: Tensor | None = None
    reverse: bool = False
    output: Output = "all"
    cells: bool = False
    clip: float | None = None
    coupled: bool = False
    streams: int = 0
    """With slots, the rows of the caller's state, of which h and c are the gathered few."""


SCHEMA = (
    "int directions, bool batch_first, str precision, Tensor? seed, float[] rates, "
    "SymInt step_offset, bool training, Tensor? slots, Tensor? lengths, Tensor? mask, "
    "Tensor? reset, bool reverse, str output, bool cells, float? clip, bool coupled, SymInt streams"
)


class SparseTokens(Tokens):
    """Tokens whose table takes a sparse gradient."""

    __slots__ = ()


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def by_cell(weights: Sequence[Any]) -> list[Any]:
    """A plain tuple of the fields of `CellWeights` for each cell."""
    flat = tuple(weights)
    return [flat[start : start + CELL_FIELDS] for start in range(0, len(flat), CELL_FIELDS)]


def steps_and_batch(x: Tensor | Tokens, batch_first: bool) -> tuple[int, int]:
    shape = x.ids.shape if isinstance(x, Tokens) else x.shape
    return (shape[1], shape[0]) if batch_first else (shape[0], shape[1])


def swapped(sequence: Tensor, batch_first: bool) -> Tensor:
    """Between the caller's axis order and time-major order, either way."""
    return sequence.transpose(0, 1) if batch_first else sequence


def timeline(call: Call, steps: int, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """Time-major flags for the steps that are active and those that reset. None: all, and none."""
    active = None if call.mask is None else swapped(call.mask, call.batch_first)
    resets = None if call.reset is None else swapped(call.reset, call.batch_first)
    if call.lengths is not None:
        within = torch.arange(steps, device=device)[:, None] < call.lengths
        active = within if active is None else active & within
        resets = None if resets is None else resets & within
    return active, resets
