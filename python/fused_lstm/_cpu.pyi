from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from fused_lstm._arrays import Array, Runtime
from fused_lstm._native import CellWeights, GradientBuffers, Options, SparseBuffers, Upstream
from fused_lstm._options import Tokens

# One CellWeights per layer and direction, layer-major, and the number of directions.
_Weights: TypeAlias = tuple[Sequence[CellWeights], int]
_State: TypeAlias = tuple[Array, Array]

class Packed:
    def __init__(self, weights: _Weights, format: str, /) -> None: ...
    @property
    def nbytes(self) -> int: ...

# A tape is a contiguous [steps + 1, batch, tape_width(...)] array of the cell state's dtype.
def tape_width(hidden: int, projection: int, layers: int, directions: int, /) -> int: ...

# Returns (y, tape). `out=None` and `tape=True` allocate through `runtime`, where None is NumPy;
# `tape=None` records nothing. `final_state` may be `state` itself, and None keeps nothing.
def forward(
    x: Array | Tokens,
    weights: _Weights | Packed,
    state: _State | None,
    final_state: _State | None,
    options: Options | tuple[Any, ...],
    out: Array | None,
    cells: Array | None,
    tape: Array | Literal[True] | None,
    runtime: Runtime | None,
    /,
) -> tuple[Array, Array]: ...

# The same for plain weights of 16 bits, with float32 for every other array.
forward_widening = forward

# `x`, `weights` and `options` must hold the values that they had in forward.
def backward(
    x: Array | Tokens,
    weights: _Weights,
    options: Options,
    tape: Array,
    upstream: Upstream,
    gradients: GradientBuffers,
    runtime: Runtime | None,
    /,
) -> None: ...
def embed(
    tokens: Tokens, batch_first: bool, out: Array | None, runtime: Runtime | None, /
) -> Array: ...

# `gradient` needs room for min(steps * batch, vocabulary) rows. Only the table's shape is read.
def embed_backward(
    tokens: Tokens,
    batch_first: bool,
    dx: Array,
    gradient: SparseBuffers,
    runtime: Runtime | None,
    /,
) -> None: ...
def add_rows(
    table: Array, update: SparseBuffers, scale: float, runtime: Runtime | None, /
) -> None: ...

# Reads shapes and types only, so it serves weights on any device.
def check_weights(weights: _Weights, runtime: Runtime | None, /) -> None: ...

# The draws of csrc/core/masks.h, broadcast over NumPy arrays.
def unit_is_dropped(
    p: float, seed: int, purpose: int, place: int, stream: Array, counter: Array, unit: Array, /
) -> Array: ...
def word_is_dropped(
    p: float, seed: int, scope: int, stream: Array, step: Array, word: Array, /
) -> Array: ...

# Validates a call without reading an element, and returns the shapes of its "out" and "tape".
def check_forward(
    x: Array | Tokens,
    weights: _Weights | Packed,
    state: _State | None,
    options: Options,
    record: bool,
    /,
) -> dict[str, tuple[int, ...]]: ...

# A capsule with csrc/bindings/xla_handler.h's forward, for `jax.ffi.register_ffi_target`.
xla_forward: object

# A uint8 array in memory that is used again once the array is gone, which saves page faults from
# LEAST_RECYCLED bytes up.
LEAST_RECYCLED: int

def recycled(nbytes: int, /) -> Array: ...
def release_memory() -> None: ...

# The sets that this CPU can run, slowest first; and the one in use.
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def max_threads() -> int: ...

# Overrides the work plan, so that tests reach every path at small sizes. No arguments restores it.
def force_plan(
    threads: int = 0,
    unit_slices: int = 0,
    chunk_tokens: int = 0,
    pack: int = -1,
    wavefront: int = -1,
    winograd: int = -1,
    runs: int = -1,
) -> None: ...
