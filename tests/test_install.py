"""What a stranger gets, outside the checkout. The slow tests install the last commit."""

import re
import shlex
import shutil
import sys
import tomllib
import zipfile
from importlib.resources import files

import pytest
from processes import ROOT, execute
from test_docs import snippets

from fused_lstm import _cpu

WITHOUT_NVCC = {"CMAKE_ARGS": "-DCMAKE_CUDA_COMPILER=/no/such/nvcc"}


def test_the_stub_lists_what_the_native_module_exports():
    package = files("fused_lstm")
    assert (package / "py.typed").is_file()
    stub = (package / "_cpu.pyi").read_text()
    declared = re.findall(r"^(?:def |class )?([A-Za-z]\w*)[(:]", stub, re.MULTILINE)
    assert set(declared) == {name for name in vars(_cpu) if not name.startswith("_")}


def install_and_run(requirement, directory, **environment):
    """Runs the README's first snippet in a new environment, and returns `info().cuda` there."""
    clean = {"cwd": directory, "PYTHONPATH": None}
    execute(sys.executable, "-m", "venv", "venv", **clean)
    python = directory / "venv/bin/python"
    execute(python, "-m", "pip", "install", "--no-cache-dir", requirement, **clean, **environment)
    execute(python, "-c", next(snippets(ROOT / "README.md")), **clean)
    return execute(python, "-c", "import fused_lstm as fl; print(fl.info().cuda)", **clean).strip()


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdist")
    execute("git", "clone", ROOT, directory / "clone")
    execute(sys.executable, "-m", "build", "--sdist", "--outdir", directory, directory / "clone")
    return next(directory.glob("*.tar.gz"))


@pytest.mark.slow
def test_from_an_sdist_without_nvcc(sdist, tmp_path):
    assert install_and_run(sdist, tmp_path, **WITHOUT_NVCC) == "None"


@pytest.mark.slow
def test_from_a_git_url_without_nvcc(tmp_path):
    assert install_and_run(f"git+{ROOT.as_uri()}", tmp_path, **WITHOUT_NVCC) == "None"


@pytest.mark.slow
def test_from_a_wheel_repaired_as_cibuildwheel_would(sdist, tmp_path):
    """With CUDA if nvcc is here. A renamed copy of libgomp would not share PyTorch's threads."""
    execute(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, sdist)
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    repair = settings["linux"]["repair-wheel-command"]
    places = {"wheel": next(tmp_path.glob("*.whl")), "dest_dir": tmp_path / "repaired"}
    execute(*(word.format(**places) for word in shlex.split(repair)))
    wheel = next(places["dest_dir"].glob("*manylinux*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"fused_lstm/py.typed", "fused_lstm/_cpu.pyi"} <= set(names)
    assert [name for name in names if ".libs" in name] == []
    assert (install_and_run(wheel, tmp_path) != "None") == bool(shutil.which("nvcc"))
