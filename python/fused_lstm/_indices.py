"""Lengths, ids and masks as callers give them, in the types that the native side takes."""

from typing import Any

import numpy as np

from fused_lstm._arrays import Array, Runtime, dtype_name, runtime_of

NUMPY_INDICES = (np.dtype("int64"), np.dtype("int32"))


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
