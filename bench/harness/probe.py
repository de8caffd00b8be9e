"""Compiles probe.cpp for this CPU, and measures its limits. Each rate is the best of many tries."""

import ctypes
import mmap
import tempfile
import time
from functools import cache
from pathlib import Path

from bench import AVX2_ONLY
from bench.harness import compiler, threads

_TRIES = 20
_TRY_SECONDS = 0.004
_HUGE_PAGE = 2 << 20
# Compiler options by the name that /proc/cpuinfo gives each feature.
_OPTIONS = {
    "fma": "-mfma",
    "avx2": "-mavx2",
    "avx512f": "-mavx512f",
    "avx512_bf16": "-mavx512bf16",
    "avx512_vnni": "-mavx512vnni",
    "asimddp": "-march=armv8.2-a+dotprod",
}


@cache
def features() -> frozenset[str]:
    """The words of /proc/cpuinfo, among them the CPU's features."""
    return frozenset(Path("/proc/cpuinfo").read_text().split())


@cache
def product_rate(format: str) -> float:
    """Operations per second, on all threads. float16 weights are multiplied as float32."""
    return product_rate("float32") if format == "float16" else _rate(f"{format}_products")


@cache
def cell_rate() -> float:
    """Hidden units per second through the activations, on all threads."""
    return _rate("cells")


@cache
def bandwidth(size: int, alternate: bool) -> float:
    """Bytes per second when all threads sweep `size` bytes again and again, on huge pages."""
    size = max(size, 4096 * threads.DEFAULT)
    with mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        address += -address % _HUGE_PAGE
        ctypes.memset(address, 1, size)
        return _rate("reads", ctypes.c_void_p(address), ctypes.c_long(size), alternate)


@cache
def step_latency(hidden: int) -> float:
    """Seconds from one `h` to the next, given any number of pipes."""
    return 1 / _rate("dependent_steps", hidden.bit_length())


def _rate(name: str, *arguments: object) -> float:
    function = getattr(_library(), name)
    function.restype = ctypes.c_double
    threads.settle()
    repeats, rates = 4, list[float]()
    while len(rates) < _TRIES:
        started = time.perf_counter()
        work = function(threads.DEFAULT, ctypes.c_long(repeats), *arguments)
        seconds = time.perf_counter() - started
        if seconds < _TRY_SECONDS:
            repeats *= 2
        else:
            rates.append(work / seconds)
    return max(rates)


@cache
def _library() -> ctypes.CDLL:
    allowed = features() & {"avx2", "fma"} if AVX2_ONLY else features()
    options = [option for feature, option in _OPTIONS.items() if feature in allowed]
    options += ["-fopenmp", "-ffp-contract=fast"]
    with tempfile.TemporaryDirectory() as directory:
        return ctypes.CDLL(str(compiler.shared_library("probe", Path(directory), *options)))
