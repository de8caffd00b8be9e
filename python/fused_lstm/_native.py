"""The native modules, and the tuples that they take. The interface and the adapters build on this.

Every back end exports the same functions; `_cpu.pyi` has their signatures and contracts.
The native side reads these tuples by position.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any, NamedTuple

from fused_lstm import _cpu
from fused_lstm._arrays import Array, GpuRuntime, Runtime
from fused_lstm._options import Dropout, Output

if _forced := os.environ.get("FUSED_LSTM_ISA"):
    _cpu.use_instruction_set(_forced)


class CellWeights(NamedTuple):
    """One direction of one layer, in PyTorch's layout. The fields are the stems of its keys."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    weight_hr: Array | None = None
    peepholes: Array | None = None

    def transposed(self) -> "CellWeights":
        """From or to gate matrices of [input, 4 * hidden], as views."""
        return CellWeights(self.weight_ih.T, self.weight_hh.T, *self[2:])


class Options(NamedTuple):
    """As for `fused_lstm`, but with int32 or int64 indices, boolean flags and a settled seed."""

    slots: Array | None = None
    lengths: Array | None = None
    mask: Array | None = None
    reset: Array | None = None
    static: Array | None = None
    batch_first: bool = False
    reverse: bool = False
    output: Output = "all"
    dropout: Dropout | None = None
    precision: str | None = None
    clip: float | None = None
    coupled: bool = False


class Upstream(NamedTuple):
    """The gradients of a call's results. None means zeros."""

    y: Array | None = None
    h: Array | None = None
    c: Array | None = None
    cells: Array | None = None


class SparseBuffers(NamedTuple):
    """Room for a table's gradient: `count[0]` ascending `rows`, and their `values`."""

    rows: Array
    values: Array
    count: Array


class GradientBuffers(NamedTuple):
    """Where backward writes. None skips that gradient."""

    x: Array | SparseBuffers | None = None
    weights: Any = None  # A sequence of CellWeights.
    state: tuple[Array, Array] | None = None
    static: Array | None = None


def backend(runtime: Runtime) -> ModuleType:
    """The native module for a runtime's device."""
    if runtime.device == "cpu":
        return _cpu
    if isinstance(runtime, GpuRuntime):
        return _ready_cuda()
    raise ValueError(f"fused-lstm runs on the CPU and on CUDA devices, got {runtime.device}")


def cuda_module() -> ModuleType | None:
    """None if it was not built. Importing it needs neither a driver nor cuBLAS."""
    try:
        return importlib.import_module("fused_lstm._cuda")
    except ModuleNotFoundError:
        return None


@functools.cache
def _ready_cuda() -> ModuleType:
    module = cuda_module()
    if module is None:
        raise RuntimeError(
            "this build of fused-lstm has no CUDA back end: move the arrays to the CPU, or install"
            " it again from source with nvcc on the PATH and -C cmake.define.FUSED_LSTM_CUDA=ON"
        )
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        cublas = load_nvidia_dynamic_lib("cublas").abs_path
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "the CUDA back end needs cuda-pathfinder and cuBLAS: install fused-lstm's cuda extra"
        ) from error
    module.load_cublas(cublas)
    if tier := os.environ.get("FUSED_LSTM_CUDA_TIER"):
        module.force_tier(tier)
    return module
