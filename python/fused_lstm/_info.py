"""What this installation runs on."""

from importlib.metadata import version
from typing import NamedTuple

from fused_lstm import _cpu
from fused_lstm._native import cuda_module


class Info(NamedTuple):
    version: str
    isa: str
    """The instruction set in use."""
    available_isas: tuple[str, ...]
    threads: int
    """The most threads that a call from this thread may use."""
    cuda: str | None
    """The CUDA build, or None if there is none."""


def info() -> Info:
    """Says which instruction set, how many threads and which CUDA build are in use."""
    cuda = cuda_module()
    return Info(
        version=version("fused-lstm"),
        isa=_cpu.instruction_set(),
        available_isas=tuple(_cpu.instruction_sets()),
        threads=_cpu.max_threads(),
        cuda=None if cuda is None else cuda.build,
    )
