"""The learned values of an LSTM, as they are trained and as they are packed for inference."""

# Mypy takes a cached_property for read-only where it overrides an attribute.
# mypy: disable-error-code="override"

import math
import operator
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from fused_lstm import _cpu, _files
from fused_lstm._arrays import NUMPY, Array, Runtime, dtype_name, numpy_dtype, runtime_of, widened
from fused_lstm._native import CellWeights, backend
from fused_lstm._state import State

_KEY = re.compile(rf"({'|'.join(CellWeights._fields)})(?:_l(\d+)(_reverse)?)?")


def is_jax(array: Array) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def stand_in(array: Array) -> np.ndarray:
    """Zeros of the same shape and dtype that take no memory, for the native checks."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _mapped(cells: Iterable[CellWeights], function: Callable[[Array], Array]) -> list[CellWeights]:
    return [
        CellWeights(*(None if array is None else function(array) for array in cell))
        for cell in cells
    ]


def _size(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if size < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    if size > most:
        raise ValueError(f"{name} must be at most {most}, got {size}")
    return size


def _float_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name != "bfloat16":
        try:
            name = np.dtype(dtype if isinstance(dtype, type) else name).name
        except TypeError:
            name = repr(dtype)
    if name not in ("float32", "float64", "float16", "bfloat16"):
        raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, got {name}")
    return str(numpy_dtype(name).name)


class _Model:
    """What plain and packed weights have in common."""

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
        return self._state(_size(batch, "batch", 0), self._runtime.zeros)

    def _state(self, batch: int, make: Callable[[tuple[int, ...], str], Array]) -> State:
        rows = (self.num_layers * self.directions, batch)
        return State(
            make((*rows, self.proj_size or self.hidden_size), self.dtype),
            make((*rows, self.hidden_size), widened(self.dtype)),
        )

    def __repr__(self) -> str:
        names = ("input_size", "hidden_size", "num_layers", "bidirectional", "proj_size")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields}, dtype={self.dtype!r}, device={self.device!r})"


class Weights(_Model):
    """An LSTM's weights in `nn.LSTM`'s layout. It wraps its arrays, so edits to them take effect.

    Args:
        cells: One `CellWeights` for each direction of each layer, layer by layer.
        bidirectional: Whether each layer has two of them.
    """

    def __init__(self, cells: Iterable[CellWeights], bidirectional: bool = False) -> None:
        self._hold(tuple(cells), 2 if bidirectional else 1)
        if self.cells and is_jax(self.cells[0][0]):  # They may be traced, and so have no memory.
            _cpu.check_weights((_mapped(self.cells, stand_in), self.directions), None)
        else:
            _cpu.check_weights(self._native, self._runtime)

    def _hold(self, cells: tuple[CellWeights, ...], directions: int) -> None:
        self.cells, self.directions, self._native = cells, directions, (cells, directions)

    @classmethod
    def _unchecked(cls, cells: tuple[CellWeights, ...], directions: int) -> "Weights":
        """JAX rebuilds pytrees around any leaves at all, so the attributes below are lazy."""
        weights = cls.__new__(cls)
        weights._hold(cells, directions)
        return weights

    @cached_property
    def input_size(self) -> int:
        return int(self.cells[0].weight_ih.shape[-1])

    @cached_property
    def hidden_size(self) -> int:
        return int(self.cells[0].weight_ih.shape[-2]) // 4

    @cached_property
    def proj_size(self) -> int:
        projection = self.cells[0].weight_hr
        return 0 if projection is None else int(projection.shape[-2])

    @cached_property
    def num_layers(self) -> int:
        return len(self.cells) // self.directions

    @cached_property
    def biases(self) -> int:
        return (self.cells[0].bias_ih is not None) + (self.cells[0].bias_hh is not None)

    @cached_property
    def dtype(self) -> str:
        return dtype_name(self.cells[0].weight_ih)

    @cached_property
    def _runtime(self) -> Runtime:
        first = self.cells[0][0] if self.cells else None
        traced = is_jax(first) and isinstance(first, sys.modules["jax"].core.Tracer)
        return NUMPY if traced else runtime_of(first)

    def __repr__(self) -> str:
        if getattr(self.cells[0].weight_ih, "ndim", None) == 2:
            return super().__repr__()
        return f"Weights({self.cells})"  # As after jax.tree.map(jnp.shape, weights).

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cells, self.bidirectional)

    @classmethod
    def random(
        cls,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        proj_size: int = 0,
        biases: int = 2,
        scale: float | None = None,
        dtype: Any = "float32",
        seed: Any = None,
    ) -> "Weights":
        """NumPy weights drawn uniformly from ±`scale`, by default PyTorch's 1/sqrt(hidden_size)."""
        input_size = _size(input_size, "input_size", 0)
        hidden_size = _size(hidden_size, "hidden_size", 1)
        num_layers = _size(num_layers, "num_layers", 1)
        proj_size = _size(proj_size, "proj_size", 0)
        biases = _size(biases, "biases", 0, 2)
        if not isinstance(bidirectional, int | np.bool_):
            raise TypeError(f"bidirectional must be True or False, got {bidirectional!r}")
        bound = hidden_size**-0.5 if scale is None else scale
        if not isinstance(bound, int | float | np.number):
            raise TypeError(f"scale must be a number, got {scale!r}")
        if not 0 <= bound < math.inf:
            raise ValueError(f"scale must be finite and not negative, got {scale!r}")
        dtype = _float_name(dtype)
        try:
            rng = np.random.default_rng(seed)
        except (TypeError, ValueError) as error:
            raise type(error)(f"seed {seed!r} cannot seed NumPy's generator: {error}") from None

        def draw(*shape: int) -> Array:
            return rng.uniform(-float(bound), float(bound), shape).astype(dtype)

        gates, output = 4 * hidden_size, proj_size or hidden_size
        directions = 2 if bidirectional else 1
        cells = [
            CellWeights(
                draw(gates, directions * output if layer else input_size),
                draw(gates, output),
                draw(gates) if biases >= 1 else None,
                draw(gates) if biases == 2 else None,
                draw(proj_size, hidden_size) if proj_size else None,
            )
            for layer in range(num_layers)
            for _ in range(directions)
        ]
        return cls(cells, bidirectional)

    @classmethod
    def from_state_dict(cls, mapping: Mapping[str, Array], prefix: str = "") -> "Weights":
        """Wraps arrays under the keys of an `nn.LSTM` or `nn.LSTMCell`, without copying.

        Args:
            mapping: Arrays by name.
            prefix: Picks one module out of a whole checkpoint, as in `"encoder.rnn."`.
        """
        if not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must hold arrays by name, got {type(mapping).__name__}")
        prefix, matches = _lstm_keys(mapping, prefix)
        found: dict[tuple[int, bool], dict[str, Array]] = {}
        for key, match in matches.items():
            cell = found.setdefault((int(match[2] or 0), bool(match[3])), {})
            if match[1] in cell:
                raise ValueError(f"{key!r} names an array that another key has already given")
            cell[match[1]] = mapping[key]

        bidirectional = any(reverse for _, reverse in found)
        cells = []
        for layer in range(1 + max((layer for layer, _ in found), default=0)):
            for reverse in (False, True)[: 1 + bidirectional]:
                arrays = found.get((layer, reverse), {})
                for stem in ("weight_ih", "weight_hh", *found.get((0, False), ())):
                    if stem not in arrays:
                        raise ValueError(f"missing key {prefix + _key(stem, layer, reverse)!r}")
                cells.append(CellWeights(**arrays))
        return cls(cells, bidirectional)

    def state_dict(self) -> dict[str, Array]:
        """The arrays themselves, under `nn.LSTM`'s keys and in its order."""
        return {
            _key(stem, *divmod(index, self.directions)): array
            for index, cell in enumerate(self.cells)
            for stem, array in zip(cell._fields, cell, strict=True)
            if array is not None
        }

    def save(
        self,
        path: str | os.PathLike[str],
        prefix: str = "",
        *,
        extra: Mapping[str, Array] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Writes a safetensors file with `nn.LSTM`'s keys, atomically.

        Args:
            path: Replaced in one step, or left as it was.
            prefix: Goes before each key, as in `"rnn."`.
            extra: The model's other arrays, to make one checkpoint. They need a `prefix`.
            metadata: Text for the file's header.
        """
        prefix = prefix and prefix.removesuffix(".") + "."
        for key in extra or ():
            if key.startswith(prefix):
                raise ValueError(f"extra key {key!r} needs the LSTM under a prefix of its own")
        arrays = {prefix + key: array for key, array in self.state_dict().items()}
        _files.write(path, {**arrays, **(extra or {})}, metadata or {})

    @classmethod
    def load(cls, path: str | os.PathLike[str], prefix: str = "") -> "Weights":
        """NumPy weights from a safetensors file that `save` or PyTorch wrote.

        Args:
            path: The file.
            prefix: Picks one module out of a whole checkpoint. The rest is not read.
        """
        with _loading(path):
            arrays, _ = _files.read(path, lambda keys: _lstm_keys(keys, prefix)[1])
            return cls.from_state_dict(arrays, prefix)

    @classmethod
    def load_checkpoint(
        cls, path: str | os.PathLike[str], prefix: str
    ) -> tuple["Weights", dict[str, np.ndarray], dict[str, str]]:
        """All that `save` was given: the weights, the `extra` arrays and the `metadata`."""
        with _loading(path):
            arrays, metadata = _files.read(path, list)
            own = _lstm_keys(arrays, prefix)[1]
            extra = {key: array for key, array in arrays.items() if key not in own}
            return cls.from_state_dict(arrays, prefix), extra, metadata

    def arrays(self) -> list[Array]:
        """The arrays themselves, in the order of `state_dict`, for an optimiser."""
        return [array for cell in self.cells for array in cell if array is not None]

    def map(self, function: Callable[[Array], Array]) -> "Weights":
        """The weights made of `function(array)` for each array."""
        return Weights(_mapped(self.cells, function), self.bidirectional)

    def to(self, device: str | None = None, dtype: Any = None) -> "Weights":
        """A copy on `device`, "cpu" or "cuda[:n]", with `dtype`. None keeps either as it is."""
        name = self.dtype if dtype is None else _float_name(dtype)
        source = self._runtime
        if device is None or str(device) == source.device:
            return self.map(lambda array: source.convert(array, name))
        return self.map(lambda array: source.move(array, str(device), name))

    def pack(self, format: str | None = None) -> "PackedWeights":
        """An immutable copy laid out for inference.

        Args:
            format: "float32", "float64", or the smaller "bfloat16", "float16" and "int8", which
                take and return float32. By default, the weights' own dtype. On a GPU, 16-bit
                weights packed in their own dtype keep taking and returning it.
        """
        return PackedWeights(self, self.dtype if format is None else format)


class PackedWeights(_Model):
    """The result of `Weights.pack`."""

    def __init__(self, weights: Weights, format: str) -> None:
        formats = ("float32", "float64", "bfloat16", "float16", "int8")
        if not isinstance(format, str) or format not in formats:
            raise ValueError(f"format must be one of {formats}, got {format!r}")
        self.format = format
        self.input_size = weights.input_size
        self.hidden_size = weights.hidden_size
        self.proj_size = weights.proj_size
        self.num_layers = weights.num_layers
        self.directions = weights.directions
        self.dtype = widened(format)
        self._runtime = weights._runtime
        if self.device != "cpu":
            self.dtype = format if format == weights.dtype else self.dtype
            self._native = _packed_on_gpu(weights, format, self.dtype)
            return
        if weights.dtype not in (self.dtype, format):
            weights = weights.to(dtype=self.dtype)
        self._native = _cpu.Packed(weights._native, format)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("packed weights fit one CPU only: save or send the Weights, and pack there")

    def __deepcopy__(self, memo: object) -> "PackedWeights":
        return self

    @property
    def nbytes(self) -> int:
        return int(self._native.nbytes)


@contextmanager
def _loading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever is wrong with a file's content is a ValueError that names the file."""
    name = os.fspath(path)
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {name}: {error}") from None


def _packed_on_gpu(weights: Weights, format: str, dtype: str) -> Any:
    """A private copy. TF32 holds either 16-bit format exactly, and takes float32 activations."""
    if format == "int8":
        raise ValueError("int8 is for the CPU; on a GPU, use weights.to(dtype='float16')")
    copy = weights.to(dtype=dtype)
    if tf32 := format != dtype:
        for cell in copy.cells:
            for matrix in (cell.weight_ih, cell.weight_hh, cell.weight_hr):
                if matrix is not None:
                    matrix[...] = weights._runtime.convert(matrix, format)
    nbytes = sum(array.nbytes for array in copy.arrays())
    return backend(weights._runtime).Packed(copy._native, tf32, nbytes)


def _key(stem: str, layer: int, reverse: int) -> str:
    return f"{stem}_l{layer}{'_reverse' if reverse else ''}"


def _lstm_keys(keys: Collection[str], prefix: str) -> tuple[str, dict[str, re.Match[str]]]:
    """The prefix with any missing dot, and the keys under it, which must be those of one LSTM."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"the keys of a state dict must be strings, got {type(key).__name__}")
    if prefix and not any(key.startswith(prefix + "weight_") for key in keys):
        prefix = prefix.removesuffix(".") + "."

    def hint() -> str:
        starts = (re.fullmatch(r"(.*)weight_ih(_l0)?", key) for key in keys)
        others = [repr(start[1]) for start in starts if start and start[1] != prefix]
        return f"; try prefix={' or '.join(others)}" if others else ""

    matches = {}
    for key in keys:
        if key.startswith(prefix):
            match = _KEY.fullmatch(key.removeprefix(prefix))
            if match is None:
                raise ValueError(f"{key!r} is not a key of an LSTM{hint()}")
            matches[key] = match
    if not matches:
        raise ValueError(f"missing key {prefix + 'weight_ih_l0'!r}{hint()}")
    return prefix, matches
