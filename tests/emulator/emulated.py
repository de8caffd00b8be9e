"""Builds the emulator, and puts it in the place of the CUDA module, CuPy and cuBLAS."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pybind11
from cmake import CMAKE_BIN_DIR
from emulator import fake_cupy
from ninja import BIN_DIR as NINJA_BIN_DIR
from processes import ROOT, execute

from cuda import pathfinder
from fused_lstm import _native

BUILD = ROOT / "build" / "emulator"
CMAKE = Path(CMAKE_BIN_DIR) / "cmake"


class Card(NamedTuple):
    """A pretend device. The default is a tiny Hopper, on which a small batch needs many waves."""

    major: int = 9
    minor: int = 0
    processors: int = 8
    shared_bytes: int = 227 << 10
    largest_cluster: int = 4
    cooperative: bool = True
    ptx_version: int = 90
    faulty_mma: bool = False


class Counts(ctypes.Structure):
    """What was put on a stream, and the last stream."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("kernels", "library_calls", "waits", "stream")
    )


@functools.cache
def build(target):
    if "libemulator" in os.environ.get("LD_PRELOAD", ""):
        return  # The process that started this one has built both.
    cutlass = importlib.metadata.distribution("nvidia-cutlass")
    execute(
        CMAKE, "-S", Path(__file__).parent, "-B", BUILD, "-G", "Ninja",
        f"-DCMAKE_MAKE_PROGRAM={Path(NINJA_BIN_DIR) / 'ninja'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DCUTLASS_INCLUDE={cutlass.locate_file('cutlass_library/source/include')}",
    )  # fmt: skip
    execute(CMAKE, "--build", BUILD, "--target", target)


@functools.cache
def module():
    build("_cuda")
    spec = importlib.util.spec_from_file_location("emulator._cuda", next(BUILD.glob("_cuda*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def library():
    """The one that the module is linked to, which is the sanitized one if that was preloaded."""
    module()
    library = ctypes.CDLL("libemulator.so")
    library.emulator_replay.restype = library.emulator_run_specimen.restype = ctypes.c_char_p
    library.emulator_add_card((ctypes.c_int * len(Card._fields))(*Card()))
    return library


@functools.cache
def ordinal_of(card):
    """Adds a device for each distinct card, on which no kernel has had its trial yet."""
    return library().emulator_add_card((ctypes.c_int * len(card))(*card))


@contextlib.contextmanager
def counting():
    counts = Counts()
    library().emulator_take_counts(ctypes.byref(Counts()))
    yield counts
    library().emulator_take_counts(ctypes.byref(counts))


def capture(call):
    """Records `call` as a graph. Returns its result, and a function that replays it."""
    graph = types.SimpleNamespace(memory=[], copies=[])
    with fake_cupy.Stream() as stream, mock.patch.object(fake_cupy, "graph", graph):
        library().emulator_capture(ctypes.c_void_p(stream.ptr))
        try:
            result = call()
        finally:
            library().emulator_capture(None)

    def replay():
        for target, source in graph.copies:  # The package copies only its inputs.
            target[...] = source
        fault = library().emulator_replay()
        assert not fault

    return result, replay


@contextlib.contextmanager
def installed():
    """The package then finds the stand-ins by the same means as the real things."""
    cublas = types.SimpleNamespace(abs_path=library()._name)
    stand_ins = {"cupy": fake_cupy, "fused_lstm._cuda": module()}
    before = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    _native._ready_cuda.cache_clear()
    try:
        with mock.patch.object(pathfinder, "load_nvidia_dynamic_lib", return_value=cublas):
            yield
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(before)
        _native._ready_cuda.cache_clear()
