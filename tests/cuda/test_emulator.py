"""The emulator catches what it is there to catch, and the kernels are clean under its sanitizer."""

import ctypes
import sys

import numpy as np
import pytest
from gpu_devices import Emulated
from processes import TESTS, execute

import fused_lstm as fl
from fused_lstm._arrays import numpy_dtype


@pytest.fixture
def emulator(emulated):
    return emulated.emulator


def run_specimen(name, faulty, values=range(256)):
    """The emulator's complaint about a kernel of emulator/faults.cpp, and the kernel's result."""
    emulated = Emulated().emulator
    data = emulated.fake_cupy.array(values, np.float32).host
    address = ctypes.c_void_p(data.ctypes.data)
    return emulated.library().emulator_run_specimen(name.encode(), address, faulty).decode(), data


@pytest.mark.parametrize("name", ["missing_barrier", "unfinished_copy"])
def test_reading_shared_memory_too_early_gives_nan(emulator, name):
    np.testing.assert_array_equal(run_specimen(name, False)[1], np.arange(256)[::-1])
    assert np.isnan(run_specimen(name, True)[1]).any()


def test_the_order_of_threads_follows_the_seed(emulator):
    def early_readers(seed):
        emulator.library().emulator_seed(seed)
        return np.isnan(run_specimen("missing_barrier", True)[1]).tolist()

    assert early_readers(1) == early_readers(1) != early_readers(2)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("misaligned", "misaligned access of 16 bytes"),
        ("divergent_barrier", "deadlock: 255 threads"),
        ("absent_block", "deadlock: 1 threads"),
        ("early_exit", "exited while a store"),
    ],
)
def test_a_planted_fault_is_named(emulator, name, complaint):
    assert complaint in run_specimen(name, True, [0] * 256)[0]
    assert run_specimen(name, False, [0] * 256)[0] == ""


@pytest.fixture
def sanitized(emulator):
    """The environment of a process in which the kernels run under AddressSanitizer."""
    emulator.build("sanitized")
    runtime = execute("c++", "-print-file-name=libasan.so").strip()
    return {
        "LD_PRELOAD": f"{runtime} {emulator.BUILD / 'sanitized' / 'libemulator.so'}",
        "ASAN_OPTIONS": "detect_leaks=0:fast_unwind_on_fatal=1",
    }


@pytest.mark.parametrize("name", ["past_global", "past_shared"])
def test_the_sanitizer_catches_one_element_out_of_bounds(sanitized, name):
    def run(faulty):
        code = f"from cuda.test_emulator import run_specimen; run_specimen({name!r}, {faulty})"
        execute(sys.executable, "-c", code, cwd=TESTS, **sanitized)

    run(False)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run(True)


def test_the_kernels_are_clean_under_the_sanitizer(sanitized):
    files = [TESTS / name for name in ("test_lstm.py", "test_embedding.py", "cuda/test_calls.py")]
    names = "(combinations and backward) or (embedding and steps) or bad_ind or unchecked"
    output = execute(
        sys.executable, "-m", "pytest", "-q", "-x", "-s", "-p", "no:cacheprovider",
        "-m", "emulated", "-k", names, *files,
        FUSED_LSTM_TEST_EFFORT=0.6, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **sanitized,
    )  # fmt: skip
    assert "passed" in output
    assert "skipped" not in output


def test_the_stand_in_for_cublas_refuses_what_cublas_does(emulator):
    library, pointer = emulator.library(), ctypes.c_void_p
    handle, one = pointer(), ctypes.byref(ctypes.c_float(1))
    a, b, c = (emulator.fake_cupy.array(np.ones(12), np.float32).host for _ in range(3))

    def gemm(transpose_a=0, m=2, lda=2, ldb=3, ldc=2, types=(0, 0, 0), compute=68, offset=0):
        return library.cublasGemmEx(
            handle, transpose_a, 0, m, 4, 3, one, pointer(a.ctypes.data + offset), types[0], lda,
            pointer(b.ctypes.data), types[1], ldb, one, pointer(c.ctypes.data), types[2], ldc,
            compute, -1,
        )  # fmt: skip

    invalid, unsupported = 7, 15
    assert library.cublasCreate_v2(ctypes.byref(handle)) == 0
    assert library.cublasSetWorkspace_v2(handle, pointer(a.ctypes.data + 16), 0) == invalid
    assert library.cublasSetWorkspace_v2(handle, pointer(a.ctypes.data), 0) == 0
    for wrong in ({"m": -1}, {"lda": 1}, {"transpose_a": 1}, {"ldb": 2}, {"ldc": 1}, {"offset": 2}):
        assert gemm(**wrong) == invalid, wrong
    for wrong in ({"types": (0, 2, 0)}, {"types": (0, 0, 2)}, {"types": (2, 2, 0), "compute": 77}):
        assert gemm(**wrong) == unsupported, wrong
    assert gemm() == 0
    assert c.tolist() == [4] * 8 + [1] * 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_twins_of_the_conversions_round_as_numpy_does(emulated, dtype):
    """Every 16-bit value, widened, scaled as a surviving word is, and rounded."""
    table = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))[None]
    ids = emulated.put(np.zeros((1, 1), int))
    x = fl.embedding_dropout(ids, emulated.put(table), 0.1, batch_first=True, seed=0)
    with np.errstate(all="ignore"):
        expected = (table.astype(np.float32) * np.float32(1 / 0.9)).astype(table.dtype)
        np.testing.assert_array_equal(emulated.get(x)[0], expected.astype(np.float32))
