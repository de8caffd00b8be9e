"""What differs between kinds of array: where they live, and how to make more of them."""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from fused_lstm import _cpu

Array: TypeAlias = Any
"""A NumPy array, a CuPy array, or anything else that speaks DLPack."""

_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_checks_indices = ContextVar("checks_indices", default=True)


def dtype_name(array: Array) -> str:
    """The array's dtype as NumPy spells it."""
    return str(array.dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> Any:
    """NumPy learns of bfloat16 from ml_dtypes, which is too slow to import for nothing."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def widened(dtype: str) -> str:
    """The dtype of the cell state that goes with weights of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def is_jax(array: Array) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def stand_in(array: Array) -> np.ndarray:
    """Zeros of the same shape and dtype that take no memory, for the native checks."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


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

    def move(self, array: Array, device: str, dtype: str) -> Array:
        """A copy of one of this runtime's arrays on another device."""
        return runtime_on(device).convert(self.to_numpy(array), dtype)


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

    def move(self, array: Array, device: str, dtype: str) -> Array:
        return _Torch(self.xp.device(device)).convert(array, dtype)


class GpuRuntime(Runtime):
    """A runtime on a CUDA device. Its allocator must order the reuse of memory on `stream`."""

    ordinal: int

    @property
    def stream(self) -> int:
        """The caller's current stream on this device, as a `cudaStream_t`."""
        raise NotImplementedError

    @property
    def dlpack_stream(self) -> int:
        return self.stream or 1  # DLPack forbids 0, and calls the default stream 1.

    @property
    def checks_indices(self) -> bool:
        return _checks_indices.get()


class _TorchGpu(_Torch, GpuRuntime):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.ordinal = device.index

    @property
    def stream(self) -> int:
        # What Triton and Inductor call: `current_stream` takes microseconds to make its object.
        return int(self.xp._C._cuda_getCurrentRawStream(self.ordinal))


class _CuPy(GpuRuntime):
    def __init__(self, ordinal: int | None) -> None:
        self.ordinal = self.xp.cuda.Device(ordinal).id
        self.device = f"cuda:{self.ordinal}"

    @property
    def xp(self) -> Any:
        try:
            import cupy
        except ImportError as error:
            raise ImportError(
                "GPU arrays other than PyTorch's need CuPy: install fused-lstm's cuda extra"
            ) from error
        return cupy

    @property
    def stream(self) -> int:
        return int(self.xp.cuda.get_current_stream(self.ordinal).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.xp.cuda.Device(self.ordinal):
            return self.xp.empty(shape, numpy_dtype(dtype))

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.xp.cuda.Device(self.ordinal):
            return self.xp.zeros(shape, numpy_dtype(dtype))

    def convert(self, array: Array, dtype: str) -> Array:
        with self.xp.cuda.Device(self.ordinal):
            return self.xp.array(self._adopt(array), numpy_dtype(dtype), order="C")

    def to_numpy(self, array: Array) -> np.ndarray:
        with self.xp.cuda.Device(self.ordinal):
            return np.asarray(self.xp.asnumpy(self._adopt(array)))

    def _adopt(self, array: Array) -> Array:
        known = isinstance(array, np.ndarray | self.xp.ndarray)
        return array if known else self.xp.from_dlpack(array)


class _ForeignGpu(_CuPy):
    """Any other CUDA array: results are made by CuPy and handed over through DLPack."""

    foreign = True

    def __init__(self, array: Array, ordinal: int) -> None:
        super().__init__(ordinal)
        self._namespace = getattr(array, "__array_namespace__", lambda: self.xp)()

    def export(self, array: Array) -> Array:
        with self.xp.cuda.Device(self.ordinal):  # The exporter orders its current stream.
            return self._namespace.from_dlpack(array)


NUMPY = Runtime()


def runtime_of(array: Array) -> Runtime:
    """The runtime that makes arrays like `array`. NumPy's, if it is not an array at all."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return NUMPY
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _torch_runtime(array.device)
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return _CuPy(array.device.id)
    kind, ordinal = array.__dlpack_device__()
    return _ForeignGpu(array, ordinal) if kind in _DLPACK_CUDA else _Foreign(array)


@functools.cache
def _torch_runtime(device: Any) -> Runtime:
    return _TorchGpu(device) if device.type == "cuda" else _Torch(device)


def runtime_on(device: str) -> Runtime:
    """NumPy's runtime for "cpu", and CuPy's for "cuda[:n]"."""
    if device == "cpu":
        return NUMPY
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:n', got {device!r}")
    return _CuPy(None if match[1] is None else int(match[1]))


def on_host(array: Array, name: str) -> np.ndarray:
    """Any kind of array as a C-contiguous, native-endian NumPy array, copied only if need be."""
    if not hasattr(array, "dtype"):
        raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    runtime = runtime_of(array)
    if not isinstance(array, np.ndarray) and dtype_name(array) == "bfloat16":
        # PyTorch hands NumPy no bfloat16, and the detour through float32 is exact.
        return runtime.to_numpy(runtime.convert(array, "float32")).astype(numpy_dtype("bfloat16"))
    host = runtime.to_numpy(array)
    return np.asarray(host, host.dtype.newbyteorder("="), order="C")


@contextlib.contextmanager
def unchecked_indices() -> Iterator[None]:
    """Within this, GPU calls do not wait for the device to check lengths, slots and ids.

    A sequence with a bad one turns to NaN instead of raising. Calls on the CPU always check.
    """
    token = _checks_indices.set(False)
    try:
        yield
    finally:
        _checks_indices.reset(token)
