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

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
WITHOUT_NVCC = {"CMAKE_ARGS": "-DCMAKE_CUDA_COMPILER=/no/such/nvcc"}


def test_the_stub_lists_what_the_native_module_exports():
    package = files("fused_lstm")
    assert (package / "py.typed").is_file()
    stub = (package / "_cpu.pyi").read_text()
    declared = re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:[(:]| = )", stub, re.MULTILINE)
    assert set(declared) == {name for name in vars(_cpu) if not name.startswith("_")}


class Environment:
    """A new virtual environment, whose commands run outside the checkout."""

    def __init__(self, directory):
        self.directory = directory
        execute(sys.executable, "-m", "venv", directory / "venv")

    def run(self, program, *arguments, **variables):
        program = self.directory / "venv/bin" / program
        return execute(program, *arguments, cwd=self.directory, PYTHONPATH=None, **variables)

    def install(self, *arguments, **variables):
        self.run("pip", "install", "--no-cache-dir", *arguments, **variables)

    def assert_works(self, cuda):
        """Runs the README's first snippet."""
        self.run("python", "-c", next(snippets(ROOT / "README.md")))
        build = self.run("python", "-c", "import fused_lstm; print(fused_lstm.info().cuda)")
        assert (build.strip() != "None") == cuda


@pytest.fixture
def venv(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdist")
    execute("git", "clone", ROOT, directory / "clone")
    execute(sys.executable, "-m", "build", "--sdist", "--outdir", directory, directory / "clone")
    return next(directory.glob("*.tar.gz"))


@pytest.mark.slow
def test_from_a_git_url_without_nvcc(venv):
    venv.install(f"git+{ROOT.as_uri()}", **WITHOUT_NVCC)
    venv.assert_works(cuda=False)


@pytest.mark.slow
def test_from_an_sdist_without_nvcc_on_the_oldest_dependencies(venv, sdist):
    required = PROJECT["build-system"]["requires"]
    if sys.version_info < (3, 13):  # Later ones have no wheel of the oldest NumPy.
        required = required + PROJECT["project"]["dependencies"]
    venv.install(*(requirement.replace(">=", "==") for requirement in required))
    venv.install("--no-build-isolation", sdist, **WITHOUT_NVCC)
    venv.assert_works(cuda=False)


@pytest.mark.slow
def test_from_a_wheel_repaired_and_tested_as_cibuildwheel_would(venv, sdist, tmp_path):
    """With CUDA if nvcc is here. A renamed copy of libgomp would not share PyTorch's threads."""

    def command(template, **places):
        return [word.format(**places) for word in shlex.split(template)]

    execute(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, sdist)
    settings, repaired = PROJECT["tool"]["cibuildwheel"], tmp_path / "repaired"
    repair = settings["linux"]["repair-wheel-command"]
    execute(*command(repair, wheel=next(tmp_path.glob("*.whl")), dest_dir=repaired))
    wheel = next(repaired.glob("*manylinux*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"fused_lstm/py.typed", "fused_lstm/_cpu.pyi"} <= set(names)
    assert [name for name in names if ".libs" in name] == []

    venv.install(wheel)
    venv.assert_works(cuda=bool(shutil.which("nvcc")))
    venv.install(*settings["test-requires"])
    venv.run(*command(settings["test-command"], project=ROOT))
