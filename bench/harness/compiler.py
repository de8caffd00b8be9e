"""Builds the harness's two small C++ libraries."""

import os
import subprocess
from pathlib import Path


def shared_library(name: str, directory: Path, *options: str) -> Path:
    """Compiles `name`.cpp, which lies beside this file, into `directory`."""
    source, library = Path(__file__).with_name(f"{name}.cpp"), directory / f"{name}.so"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O3", "-shared", "-fPIC", *options]
    subprocess.run([*command, source, "-o", library], check=True)
    return library
