"""What differs between kinds of array: where they live, and how to make more of them."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

from fused_lstm import _cpu

Array: TypeAlias = Any
"""A NumPy array, a CuPy array, or anything else that speaks DLPack."""

_DLPACK_CUDA = (2, 13)  # Device and managed memory.


def dtype_name(array: Array) -> str:
    """The array's dtype as NumPy spells it."""
    return str(array.dtype).removeprefix("torch.")


def widened(dtype: str) -> str:
    """The dtype of the cell state that goes with weights of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


class Runtime:
    """Allocates for one kind of array on one device. This base class is NumPy's."""

    device = "cpu"
    foreign = False
    """Whether `export` changes the kind of an array."""

    @property
    def xp(self) -> Any:
        return np

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _cpu.LEAST_RECYCLED:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, _cpu.recycled(nbytes))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def convert(self, array: Array, dtype: str) -> Array:
        """A contiguous copy of an array that is on this device or in NumPy."""
        return self.xp.array(array, dtype=dtype, order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def export(self, array: Array) -> Array:
        """One of this runtime's arrays as the kind that the caller passed."""
        return array


class _Foreign(Runtime):
    """Any other CPU array: results are made by NumPy and handed over through DLPack."""

    foreign = True

    def __init__(self, array: Array) -> None:
        self._namespace = getattr(array, "__array_namespace__", lambda: np)()

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)

    def convert(self, array: Array, dtype: str) -> Array:
        return super().convert(self.to_numpy(array), dtype)

    def export(self, array: Array) -> Array:
        return self._namespace.from_dlpack(array)


class _Torch(Runtime):
    def __init__(self, device: Any) -> None:
        self._device = device
        self.device = str(device)

    @property
    def xp(self) -> Any:
        return sys.modules["torch"]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self._device)

    def convert(self, array: Array, dtype: str) -> Array:
        if isinstance(array, np.ndarray):
            array = self.xp.from_numpy(array.copy())
        return self.empty(array.shape, dtype).copy_(array.detach())

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array.numpy(force=True))


NUMPY = Runtime()


def runtime_of(array: Array) -> Runtime:
    """The runtime that makes arrays like `array`. NumPy's, if it is not an array at all."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return NUMPY
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _Torch(array.device)
    if array.__dlpack_device__()[0] in _DLPACK_CUDA:
        raise ValueError("this build of fused-lstm has no CUDA back end")
    return _Foreign(array)


def runtime_on(device: str) -> Runtime:
    """The runtime of a named device."""
    if device != "cpu":
        raise ValueError(f"device must be 'cpu', got {device!r}")
    return NUMPY


def _as_array(value: Any, name: str, empty_dtype: str) -> Array:
    if hasattr(value, "__dlpack__"):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array or a regular nested list: {error}") from None
    return array if array.size else array.astype(empty_dtype)


def _placed(array: Array, given: Any, dtype: str, runtime: Runtime, copy: bool) -> Array:
    """Lists go to the call's device. Arrays stay on theirs, for validation to judge."""
    if array is not given:
        return runtime.convert(array, dtype)
    if copy or not hasattr(array, "dtype") or dtype_name(array) != dtype:
        return runtime_of(array).convert(array, dtype)
    return array


def as_indices(value: Any, name: str, runtime: Runtime, copy: bool = False) -> Array:
    """Any integers as an int32 or int64 array. None stays None."""
    if value is None:
        return None
    array = _as_array(value, name, "int64")
    if isinstance(array, np.ndarray):  # Spelling out a NumPy dtype takes microseconds.
        if array is value and array.dtype in NUMPY_INDICES and array.flags.aligned:
            return array.copy() if copy else array
        copy = True
    dtype = dtype_name(array) if hasattr(array, "dtype") else "int64"
    if not dtype.lstrip("<>u").startswith("i"):
        raise TypeError(f"{name} must hold integers, got {dtype}")
    return _placed(array, value, "int32" if dtype == "int32" else "int64", runtime, copy)


def as_flags(value: Any, name: str, runtime: Runtime, copy: bool = False) -> Array:
    """Booleans, or numbers where non-zero means True, as a boolean array. None stays None."""
    if value is None:
        return None
    array = _as_array(value, name, "bool")
    if isinstance(array, np.ndarray):
        if array is value and array.dtype.kind == "b":
            return array.copy() if copy else array
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold booleans or numbers, got {array.dtype}")
    return _placed(array, value, "bool", runtime, copy)


NUMPY_INDICES = (np.dtype("int64"), np.dtype("int32"))
