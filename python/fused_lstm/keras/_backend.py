"""What the layers need from each of Keras's back ends, and when they may use it."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from fused_lstm import _arrays
from fused_lstm._arrays import Array
from fused_lstm._native import CellWeights
from fused_lstm._options import Dropout, Output, Scope

try:
    import keras
except ModuleNotFoundError as error:
    if error.name != "keras":
        error.add_note("Set KERAS_BACKEND to a back end that is installed, such as jax.")
    raise


class Call(NamedTuple):
    """One layer's tensors, batch-major and in Keras's layout. All floats have one dtype."""

    x: Array
    cells: list[CellWeights]  # By direction: the kernel, the recurrent kernel and the bias.
    h: Array  # [directions, batch, units], like c.
    c: Array
    mask: Array | None
    seed: Array | None  # The two integers of a SeedGenerator; only with dropout.


class Backend(Protocol):
    """A module of this package. Both operations are differentiable."""

    def can_run(self, tensor: Array) -> bool:
        """Whether the kernels can reach this tensor's device from here."""

    def lstm(
        self, call: Call, reverse: bool, output: Output, dropout: Dropout | None, training: bool
    ) -> tuple[Array | None, Array, Array]:
        """Returns y, h and c. `training` is a hint that a gradient will follow."""

    def embed(self, ids: Array, table: Array, p: float, seed: Array, scope: Scope) -> Array:
        """`ids` is [batch, steps]."""


NAME: str = keras.backend.backend()
_module: Any = None
if NAME in ("jax", "tensorflow", "torch"):
    _module = importlib.import_module(f"fused_lstm.keras._{NAME}")
_local = threading.local()  # Unlike a ContextVar, torch.compile can trace through it.


@contextmanager
def unfused() -> Iterator[None]:
    """Within this block the layers use Keras's own operations, as `model.export` needs."""
    before, _local.unfused = getattr(_local, "unfused", False), True
    try:
        yield
    finally:
        _local.unfused = before


def backend_for(tensor: Array) -> Backend | None:
    """None where Keras's own operations must do the work."""
    backend: Backend | None = _module
    if backend is None or getattr(_local, "unfused", False) or not backend.can_run(tensor):
        return None
    return backend


class RefusesFusedExport:
    """TensorFlow would write a SavedModel that runs in no other process."""

    def _trackable_children(self: Any, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        if save_type == "savedmodel" and not self.supports_jit and backend_for(None):
            raise ValueError(f"to export {self.name!r}, use `with fused_lstm.keras.unfused():`")
        return super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]


def widened(tensor: Array, compute_dtype: str) -> Array:
    """A tensor or variable as float32, or as float64 in a float64 layer. None stays None."""
    if tensor is None:
        return None
    return keras.ops.cast(keras.ops.convert_to_tensor(tensor), _arrays.widened(compute_dtype))
