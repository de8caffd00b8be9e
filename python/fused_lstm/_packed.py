"""An immutable copy of the weights, laid out for inference."""

from typing import TYPE_CHECKING, Any

from fused_lstm import _cpu
from fused_lstm._arrays import widened
from fused_lstm._model import Model
from fused_lstm._native import backend

if TYPE_CHECKING:
    from fused_lstm._weights import Weights


class PackedWeights(Model):
    """The result of `Weights.pack`."""

    def __init__(self, weights: "Weights", format: str) -> None:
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

    def __repr__(self) -> str:
        return self._shown("format", "dtype", "device")

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("packed weights fit one CPU only: save or send the Weights, and pack there")

    def __copy__(self) -> "PackedWeights":
        return self

    def __deepcopy__(self, memo: object) -> "PackedWeights":
        return self

    @property
    def nbytes(self) -> int:
        return int(self._native.nbytes)


def _packed_on_gpu(weights: "Weights", format: str, dtype: str) -> Any:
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
