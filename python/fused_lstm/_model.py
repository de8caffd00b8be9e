"""What plain and packed weights have in common: their sizes, and the state that goes with them."""

import operator
from collections.abc import Callable
from typing import Any

from fused_lstm._arrays import Array, Runtime, widened
from fused_lstm._state import State


def checked_size(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if size < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    if size > most:
        raise ValueError(f"{name} must be at most {most}, got {size}")
    return size


class Model:
    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    directions: int
    dtype: str
    """The dtype of `x`, `y` and `h`."""
    _runtime: Runtime
    _native: Any  # What the native forward takes.

    @property
    def bidirectional(self) -> bool:
        return self.directions == 2

    @property
    def device(self) -> str:
        return self._runtime.device

    def zero_state(self, batch: int) -> State:
        """A state of zeros for `batch` streams, on the weights' device."""
        return self._state(checked_size(batch, "batch", 0), self._runtime.zeros)

    def _state(self, batch: int, make: Callable[[tuple[int, ...], str], Array]) -> State:
        rows = (self.num_layers * self.directions, batch)
        return State(
            make((*rows, self.proj_size or self.hidden_size), self.dtype),
            make((*rows, self.hidden_size), widened(self.dtype)),
        )

    def _shown(self, *more: str) -> str:
        names = ("input_size", "hidden_size", "num_layers", "bidirectional", "proj_size", *more)
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"
