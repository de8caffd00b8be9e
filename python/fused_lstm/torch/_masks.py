"""Seeds from PyTorch's generator, and the kernel's masks as tensors, for code that is not fused."""

import enum
import operator
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from fused_lstm import _cpu
from fused_lstm._options import Scope, Seed, Tokens
from fused_lstm.torch import _kernels


class Purpose(enum.Enum):
    """As in csrc/core/masks.h, which also says what `place` is. The first four index the rates."""

    BETWEEN_LAYERS = 0
    INPUT = 1
    RECURRENT = 2
    ZONEOUT_H = 3
    ZONEOUT_C = 4


def settled(seed: Seed, device: torch.device) -> Tensor:
    """A seed as a tensor, so that a compiled or captured graph draws afresh each time it runs."""
    if isinstance(seed, Tensor):
        return seed.clone()
    if seed is not None:
        # An int stays as it is, or torch.compile would make a graph for each value.
        value = seed if isinstance(seed, int) else operator.index(seed)
        if abs(value) >= 2**63:
            value = (value + 2**63) % 2**64 - 2**63
        return torch.full((), value, dtype=torch.int64, device=device)
    drawn = torch.randint(2**62, (), device=device)
    # Ranks often share one `manual_seed`, to start from the same weights.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return drawn + torch.distributed.get_rank()
    return drawn


def survivor_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


# These are operators so that tracing and torch.func hand them real tensors.
@torch.library.custom_op("fused_lstm::dropped_units", mutates_args=())
def dropped_units(
    p: float, seed: Tensor, purpose: int, place: int, streams: Tensor, counters: Tensor, units: int
) -> Tensor:
    """Flags of shape [counters, streams, units]."""
    stream, counter = streams.numpy(force=True)[:, None], counters.numpy(force=True)[:, None, None]
    flags = _cpu.unit_is_dropped(p, int(seed), purpose, place, stream, counter, np.arange(units))
    return torch.from_numpy(flags).to(streams.device)


@dropped_units.register_fake
def _(
    p: float, seed: Tensor, purpose: int, place: int, streams: Tensor, counters: Tensor, units: int
) -> Tensor:
    return streams.new_empty(counters.shape[0], streams.shape[0], units, dtype=torch.bool)


@torch.library.custom_op("fused_lstm::dropped_words", mutates_args=())
def dropped_words(
    ids: Tensor, p: float, seed: Tensor, scope: str, slots: Tensor | None, step_offset: int
) -> Tensor:
    """Flags like the time-major `ids`."""
    if slots is None and step_offset == 0:  # Without leaving the device: embed a table of ones.
        ones = ids.new_ones((), dtype=torch.float32).expand(2**31 - 1, 1)
        return _kernels.embed(Tokens(ids, ones, p, seed, scope), False).squeeze(2) == 0  # type: ignore[arg-type]
    words = np.ascontiguousarray(ids.numpy(force=True))
    stream = np.arange(words.shape[1]) if slots is None else slots.numpy(force=True)
    step = step_offset + np.arange(len(words))[:, None]
    flags = _cpu.word_is_dropped(p, int(seed), get_args(Scope).index(scope), stream, step, words)
    return torch.from_numpy(flags).to(ids.device)


@dropped_words.register_fake
def _(
    ids: Tensor, p: float, seed: Tensor, scope: str, slots: Tensor | None, step_offset: int
) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.bool)
