"""The learned values of an LSTM."""

# Mypy takes a cached_property for read-only where it overrides an attribute.
# mypy: disable-error-code="override"

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fused_lstm import _cpu, _files, _state_dict
from fused_lstm._arrays import (
    NUMPY,
    Array,
    Runtime,
    dtype_name,
    is_jax,
    numpy_dtype,
    on_host,
    runtime_of,
    stand_in,
)
from fused_lstm._model import Model, checked_size
from fused_lstm._native import CellWeights
from fused_lstm._packed import PackedWeights


def _mapped(cells: Iterable[CellWeights], function: Callable[[Array], Array]) -> list[CellWeights]:
    return [
        CellWeights(*(None if array is None else function(array) for array in cell))
        for cell in cells
    ]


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


class Weights(Model):
    """An LSTM's weights in `nn.LSTM`'s layout. It wraps its arrays, so edits to them take effect.

    Args:
        cells: One `CellWeights` for each direction of each layer, layer by layer.
        bidirectional: Whether each layer has two of them.
    """

    def __init__(self, cells: Iterable[CellWeights], bidirectional: bool = False) -> None:
        cells = tuple(cells) if isinstance(cells, Iterable) else (cells,)
        for cell in cells:
            if not isinstance(cell, CellWeights):
                raise TypeError(
                    f"cells must hold CellWeights, got {type(cell).__name__}: "
                    "see Weights.random and Weights.from_state_dict"
                )
        self._hold(cells, 2 if bidirectional else 1)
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
            return self._shown("dtype", "device")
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
        input_size = checked_size(input_size, "input_size", 0)
        hidden_size = checked_size(hidden_size, "hidden_size", 1)
        num_layers = checked_size(num_layers, "num_layers", 1)
        proj_size = checked_size(proj_size, "proj_size", 0)
        biases = checked_size(biases, "biases", 0, 2)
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
        return cls(*_state_dict.to_cells(mapping, prefix))

    def state_dict(self) -> dict[str, Array]:
        """The arrays themselves, under `nn.LSTM`'s keys and in its order."""
        return _state_dict.from_cells(self.cells, self.directions)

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
        prefix = _state_dict.dotted(prefix)
        arrays = {prefix + key: array for key, array in self.state_dict().items()}
        if extra is not None:
            _state_dict.check_named(extra, "extra")
            for key, array in extra.items():
                if key.startswith(prefix):
                    raise ValueError(f"extra key {key!r} needs the LSTM under a prefix of its own")
                arrays[key] = on_host(array, f"extra[{key!r}]")
        _files.write(path, arrays, {} if metadata is None else metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str], prefix: str = "") -> "Weights":
        """NumPy weights from a safetensors file that `save` or PyTorch wrote.

        Args:
            path: The file.
            prefix: Picks one module out of a whole checkpoint. The rest is not read.
        """
        with _files.loading(path):
            arrays, _ = _files.read(path, lambda keys: _state_dict.keys_under(keys, prefix)[1])
            return cls.from_state_dict(arrays, prefix)

    @classmethod
    def load_checkpoint(
        cls, path: str | os.PathLike[str], prefix: str
    ) -> tuple["Weights", dict[str, np.ndarray], dict[str, str]]:
        """All that `save` was given: the weights, the `extra` arrays and the `metadata`."""
        with _files.loading(path):
            arrays, metadata = _files.read(path, list)
            own = _state_dict.keys_under(arrays, prefix)[1]
            extra = {key: array for key, array in arrays.items() if key not in own}
            return cls.from_state_dict(arrays, prefix), extra, metadata

    def arrays(self) -> list[Array]:
        """The arrays themselves, in the order of `state_dict`, for an optimiser."""
        return [array for cell in self.cells for array in cell if array is not None]

    def map(self, function: Callable[[Array], Array]) -> "Weights":
        """The weights made of `function(array)` for each array."""
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}")
        return Weights(_mapped(self.cells, function), self.bidirectional)

    def to(self, device: str | None = None, dtype: Any = None) -> "Weights":
        """A copy on `device`, "cpu" or "cuda[:n]", with `dtype`. None keeps either as it is."""
        name = self.dtype if dtype is None else _float_name(dtype)
        source = self._runtime
        if device is None or str(device) == source.device:
            return self.map(lambda array: source.convert(array, name))
        return self.map(lambda array: source.move(array, str(device), name))

    def pack(self, format: str | None = None) -> PackedWeights:
        """An immutable copy laid out for inference.

        Args:
            format: "float32", "float64", or the smaller "bfloat16", "float16" and "int8", which
                take and return float32. By default, the weights' own dtype. On a GPU, 16-bit
                weights packed in their own dtype keep taking and returning it.
        """
        return PackedWeights(self, self.dtype if format is None else format)
