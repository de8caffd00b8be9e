"""The recurrent state, which belongs to a stream and not to the weights."""

from typing import Any, NamedTuple

from fused_lstm._arrays import Array, dtype_name, runtime_of


class State(NamedTuple):
    """`h` is [layers * directions, batch, proj_size or hidden], `c` is [..., hidden]."""

    h: Array
    c: Array

    def copy(self) -> "State":
        """A state with the same values and its own memory."""
        return State(*(runtime_of(part).convert(part, dtype_name(part)) for part in self))

    def zero_(self, rows: Any = None) -> "State":
        """Zeroes every row, or those picked by an index, indices or a boolean mask, in place."""
        if isinstance(rows, tuple):
            rows = list(rows)
        try:
            for part in self:
                part[:, slice(None) if rows is None else rows] = 0
        except IndexError as error:
            raise IndexError(f"rows must pick among {self.h.shape[1]} rows: {error}") from None
        return self
