"""As much of CuPy as the package calls, over host memory that DLPack passes off as a device's.

Like CuPy's, its arrays refuse to turn into NumPy's unasked, and are made on the current device.
"""

import ctypes
import threading
import types
import weakref

import numpy as np

_libc = ctypes.CDLL(None)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CUDA, _DLPACK_BFLOAT = 2, 4
_POISONED_BYTES = 4 << 20

# During a capture: `memory`, which a graph's pool would keep, and the `copies` between arrays.
graph = None


class _Current(threading.local):
    device = 0
    stream = None


_current = _Current()


class Device:
    def __init__(self, ordinal=None):
        self.id = _current.device if ordinal is None else ordinal

    def __enter__(self):
        self._before, _current.device = _current.device, self.id

    def __exit__(self, *_):
        _current.device = self._before


class Stream:
    def __init__(self, non_blocking=False, null=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        self._before, _current.stream = _current.stream, self
        return self

    def __exit__(self, *_):
        _current.stream = self._before


def get_current_stream(device_id=-1):
    return _current.stream or Stream(null=True)


cuda = types.SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=get_current_stream)


class _Tensor(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 4),
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_uint64)),
    )


def _host(value):
    return value.host if isinstance(value, ndarray) else value


class ndarray:
    def __init__(self, host, device):
        self.host, self.device = host, device
        self.shape, self.dtype, self.ndim, self.nbytes = (
            host.shape, host.dtype, host.ndim, host.nbytes,
        )  # fmt: skip

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self.host)

    def __int__(self):
        return int(self.host)

    def __getitem__(self, index):
        return ndarray(np.asarray(self.host[index]), self.device)

    def __setitem__(self, index, value):
        self.host[index] = _host(value)

    def swapaxes(self, first, second):
        return ndarray(self.host.swapaxes(first, second), self.device)

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.device.id

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream == 0:
            raise ValueError("DLPack does not allow stream 0")
        self.ordered_on = stream
        bfloat = self.dtype.name == "bfloat16"
        capsule = (self.host.view(np.uint16) if bfloat else self.host).__dlpack__(
            max_version=(1, 0)
        )
        tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _DLPACK_BFLOAT if bfloat else tensor.code
        for axis, stride in enumerate(self.host.strides if tensor.strides else ()):
            tensor.strides[axis] = stride % 2**64 // self.dtype.itemsize  # Unsigned, like CuPy.
        return capsule


def empty(shape, dtype):
    """Aligned like device memory, with nothing after it for a sanitizer to miss, and poisoned."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    address = ctypes.c_void_p()
    if _libc.posix_memalign(ctypes.byref(address), 256, ctypes.c_size_t(max(size, 1))):
        raise MemoryError(f"cannot allocate {size} bytes")
    ctypes.memset(address, 0xFF, size if size <= _POISONED_BYTES else 0)
    memory = (ctypes.c_char * size).from_address(address.value)
    weakref.finalize(memory, _libc.free, address)
    if graph:
        graph.memory.append(memory)
    return ndarray(np.ndarray(shape, dtype, memory), Device())


def array(source, dtype=None, order="C"):
    host = np.asarray(_host(source), dtype)
    result = empty(host.shape, host.dtype)
    result[...] = host
    if graph:
        graph.copies.append((result, source))
    return result


def zeros(shape, dtype):
    return array(np.zeros(shape, dtype))


def broadcast_to(source, shape):
    return ndarray(np.broadcast_to(source.host, shape), source.device)


def asnumpy(source):
    return np.array(_host(source))


def from_dlpack(source):
    """Only for a wrapper that lends out the method of one of these arrays."""
    return source.__dlpack__.__self__
