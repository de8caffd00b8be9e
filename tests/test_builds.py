"""Other compilers, other CPUs and the sanitizers: each runs the ordinary tests on its own build.

Builds stay under build/checks/, so a second run compiles only what has changed.
"""

import os
import platform
import shutil
import sys

import pytest
from processes import ROOT, TESTS, execute

CHECKS = ROOT / "build" / "checks"
# These need nothing but NumPy, and start no process of their own.
KERNEL_TESTS = [
    f"test_{name}.py"
    for name in ("lstm", "runs", "embedding", "low_precision", "extremes", "bounds")
]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="written for x86-64 hosts")


def assert_targets_keep_to_themselves(tree):
    """A function that two targets export is merged, and an older CPU may get the newer code."""
    objects = list(tree.glob("**/csrc/cpu/**/kernels/**/*.o"))
    assert objects
    for path in objects:
        lines = execute("nm", "--demangle", "--defined-only", "--extern-only", path).splitlines()
        assert [line for line in lines if line.split()[1] not in "DRB"] == [], path
        if "sanitizers" not in path.parts:  # A constructor would run before any check of the CPU.
            assert "_GLOBAL__sub_I" not in execute("nm", path), path


def build(name, *options):
    """Builds the CPU module, and returns a directory from which the package can be imported."""
    # An editable install comes before PYTHONPATH, and would be tested in place of this build.
    finders = [type(finder).__module__ for finder in sys.meta_path]
    assert not any("fused_lstm" in module for module in finders), "use .ci/slow for these tests"
    tree, site = CHECKS / name / "cmake", CHECKS / name / "site"
    pybind11 = execute(sys.executable, "-m", "pybind11", "--cmakedir").strip()
    defaults = [f"Python_EXECUTABLE={sys.executable}", "CMAKE_BUILD_TYPE=Release"]
    defaults += [f"pybind11_DIR={pybind11}", "FUSED_LSTM_CUDA=OFF"]
    execute("cmake", "-S", ROOT, "-B", tree, *(f"-D{option}" for option in [*defaults, *options]))
    execute("cmake", "--build", tree, "--parallel", "2")
    assert_targets_keep_to_themselves(tree)
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(ROOT / "python", site, ignore=shutil.ignore_patterns("*.so"))
    execute("cmake", "--install", tree, "--prefix", site)
    return site


def run_tests(*arguments, python=(sys.executable,), effort=1, **environment):
    options = ["-q", "-x", "-p", "no:cacheprovider", "-m", "not (slow or emulated or gpu)"]
    output = execute(
        *python, "-m", "pytest", *options, *arguments, cwd=TESTS, FUSED_LSTM_TEST_EFFORT=effort,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, OMP_WAIT_POLICY="passive", **environment,
    )  # fmt: skip
    print(output.splitlines()[-1])


def instruction_sets(python, **environment):
    code = "from fused_lstm import _cpu; print(*_cpu.instruction_sets())"
    return execute(*python, "-c", code, **environment).split()


@pytest.mark.skipif("SKBUILD_BUILD_DIR" not in os.environ, reason="pip kept no build directory")
def test_the_installed_targets_export_no_code():
    assert_targets_keep_to_themselves(ROOT / os.environ["SKBUILD_BUILD_DIR"])


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("cpu", "expected"), [("Nehalem", ["baseline"]), ("Haswell", ["baseline", "avx2"])]
)
def test_older_x86_cpus(cpu, expected, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would force NumPy past this CPU.
    python = ["qemu-x86_64", "-cpu", cpu, sys.executable]
    assert instruction_sets(python) == expected
    chosen = f"{expected[-1]} and (combinations or matches_the_reference)"
    run_tests(*KERNEL_TESTS, "-k", chosen, python=python, effort=0.1, FUSED_LSTM_ISA=None)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_builds_without_a_warning_and_passes(compiler):
    site = build(compiler, f"CMAKE_CXX_COMPILER={compiler}", "CMAKE_COMPILE_WARNING_AS_ERROR=ON")
    run_tests(*KERNEL_TESTS, "test_concurrency.py", "test_memory.py", PYTHONPATH=site)


@pytest.mark.slow
def test_without_openmp():
    site = build("no-openmp", "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON")
    code = "import fused_lstm; print(fused_lstm.info().threads)"
    assert execute(sys.executable, "-c", code, PYTHONPATH=site).strip() == "1"
    run_tests(*KERNEL_TESTS, PYTHONPATH=site)


@pytest.mark.slow
def test_sanitizers():
    """The effort makes 10,000 cases of bad input."""
    flags = "-fsanitize=address,undefined,float-cast-overflow"
    site = build("sanitizers", f"CMAKE_CXX_FLAGS={flags}", "CMAKE_CXX_FLAGS_RELEASE=-O1 -g1")
    runtimes = [execute("c++", f"-print-file-name=lib{n}.so").strip() for n in ("asan", "stdc++")]
    # Fresh memory is filled with NaN, so that a result which depends on it is wrong.
    options = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000"
    environment = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    environment["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
    # With pytest's default capture, a sanitizer's report would die with the process.
    run_tests("--capture=sys", "test_bad_input.py", effort=5, PYTHONPATH=site, **environment)
    run_tests("--capture=sys", *KERNEL_TESTS, PYTHONPATH=site, **environment)


def arm_python():
    """Debian's aarch64 Python and the packages that the tests need, unpacked without root."""
    home = CHECKS / "arm-python"
    root, python = home / "root", home / "python"
    if python.exists():
        return root, python
    for directory in ("state/lists/partial", "cache/archives/partial"):
        (home / directory).mkdir(parents=True, exist_ok=True)
    (home / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::State={home}/state"]
    settings += [f"Dir::State::status={home}/status", f"Dir::Cache={home}/cache"]
    apt = ["apt-get", *(f"-o{setting}" for setting in settings)]
    execute(*apt, "update")
    packages = ["python3", "libpython3-dev", "libgomp1", "libstdc++6"]
    execute(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
    for package in (home / "cache/archives").glob("*.deb"):
        execute("dpkg", "--extract", package, root)
    execute(
        sys.executable, "-m", "pip", "install", "--only-binary=:all:",
        "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64",
        "--python-version", (root / "usr/bin/python3").resolve().name.removeprefix("python"),
        "--target", root / "usr/lib/python3/dist-packages",
        "numpy", "ml-dtypes", "safetensors", "pytest",
    )  # fmt: skip
    python.write_text(f'#!/bin/sh\nexec qemu-aarch64 -L "{root}" "{root}/usr/bin/python3" "$@"\n')
    python.chmod(0o755)
    return root, python


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["cortex-a53", "max,sve=off"])
def test_neon(cpu):
    root, python = arm_python()
    headers = next(root.glob("usr/include/python3*"))
    site = build(
        "aarch64", "CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", f"Python_EXECUTABLE={python}",
        f"CMAKE_CXX_FLAGS=-idirafter {root}/usr/include", "CMAKE_COMPILE_WARNING_AS_ERROR=ON",
        f"Python_INCLUDE_DIR={headers}",
    )  # fmt: skip
    assert "neon" in instruction_sets([python], PYTHONPATH=site, QEMU_CPU=cpu)
    run_tests(*KERNEL_TESTS, python=[python], effort=0.5, PYTHONPATH=site, QEMU_CPU=cpu)
