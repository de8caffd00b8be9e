"""The whole check of the CUDA back end on a card, offline and in under eight minutes.

It builds this checkout, runs the `gpu` tests and compute-sanitizer, times every tier beside cuDNN,
and writes bench/results/<device>.json after each stage. docs/cuda.md lists what it needs.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 465
# The most that each stage may take. The timings get what is left.
LIMITS = {"build": 150, "cupy": 20, "tests": 130, "sanitizer": 70}

# The others have no test for a GPU, and import frameworks that need not be there.
SHARED = "lstm embedding accuracy contracts extremes known_faults low_precision streams"
TESTS = ["tests/cuda", *(f"tests/test_{name}.py" for name in SHARED.split())]
TORCH = "derivatives dtypes embedding extras stock"
TESTS += [f"tests/torch/test_torch_{name}.py" for name in TORCH.split()]
SANITIZED = "(combinations_of_options and float16-backward) or in_tf32 or (reference and steps)"


class Check:
    def __init__(self, rehearse: bool, results: Path, scratch: Path) -> None:
        self.rehearse, self.scratch = rehearse, scratch
        self.deadline = time.monotonic() + SECONDS
        self.environment = os.environ | {"PYTHONPATH": str(scratch / "site")}
        self.environment.pop("FUSED_LSTM_CUDA_TIER", None)
        name, driver = ("rehearsal", None) if rehearse else first_card()
        self.path = results / f"{re.sub(r'[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
        self.report: dict[str, Any] = {
            "device": name,
            "driver": driver,
            "date": time.strftime("%Y-%m-%d"),
            "stages": {},
        }

    def run(self, name: str, command: list[str], limit: float, **variables: str) -> dict[str, Any]:
        """Runs a command in its own process group, so that a hang costs only its limit."""
        start = time.monotonic()
        with subprocess.Popen(
            command, cwd=ROOT, env=self.environment | variables, text=True, errors="replace",
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
        ) as process:  # fmt: skip
            try:
                output = process.communicate(timeout=None if self.rehearse else limit)[0]
                outcome = "failed" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            if outcome == "timed out":
                output = process.communicate()[0]
        # pytest succeeds if it skips everything, and a sanitizer if its target never starts.
        if outcome == "passed" and "pytest" in command and not re.search(r"\d+ passed", output):
            outcome = "failed"
        seconds = round(time.monotonic() - start)
        tail = output.splitlines()[-3 if outcome == "passed" else -60 :]
        print("\n".join([f"== {name}: {outcome} in {seconds} s", *tail]), flush=True)
        return {name: {"outcome": outcome, "seconds": seconds, "output": tail}}

    def record(self, *stages: dict[str, Any]) -> bool:
        for stage in stages:
            self.report["stages"] |= stage
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.report, indent=1) + "\n")
        return all(stage["outcome"] == "passed" for stage in self.report["stages"].values())

    def pytest(self, *arguments: str) -> list[str]:
        marker = "emulated" if self.rehearse else "gpu"
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", marker]
        return [sys.executable, "-m", "pytest", *options, *arguments]

    def build(self) -> bool:
        options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
        options += ["-C", "cmake.define.FUSED_LSTM_CUDA=ON", "--target", str(self.scratch / "site")]
        command = [sys.executable, "-m", "pip", "install", *options, "."]
        return self.record(self.run("build", command, LIMITS["build"]))

    def test(self) -> None:
        # Without a card that CuPy can use, only PyTorch's tests would run, and the stage pass.
        probe = [sys.executable, "-c", "import cupy; print(cupy.arange(3).sum().device)"]
        if not self.rehearse:
            self.record(self.run("cupy", probe, LIMITS["cupy"]))
        options = ["-k", "known_faults"] if self.rehearse else []
        if importlib.util.find_spec("xdist") and not self.rehearse:
            options += ["-n", "4"]
        self.record(self.run("tests", self.pytest(*options, *TESTS), LIMITS["tests"]))

    def sanitize(self) -> None:
        sanitizer = shutil.which("compute-sanitizer")
        files = ["tests/test_lstm.py", "tests/test_embedding.py", "tests/cuda/test_tiers.py"]
        tests = self.pytest("-x", "-k", SANITIZED, *files)

        def run_tool(tool: str) -> dict[str, Any]:
            variables = {"FUSED_LSTM_TEST_EFFORT": "0.1", "FUSED_LSTM_TEST_UNPOOLED": "1"}
            if self.rehearse:  # The sanitizer starts nothing without a driver.
                return self.run(f"{tool}'s tests alone", tests, 0, **variables)
            if not sanitizer:
                print(f"== {tool}: compute-sanitizer is not on the PATH")
                return {tool: {"outcome": "missing"}}
            # Only this package's kernels, by the mangled name of their namespace.
            command = [sanitizer, "--tool", tool, "--kernel-name", "kns=2fl4cuda"]
            command += ["--error-exitcode", "1", "--report-api-errors", "no"]
            return self.run(tool, [*command, *tests], LIMITS["sanitizer"], **variables)

        tools = ["memcheck"] if self.rehearse else ["memcheck", "racecheck", "synccheck"]
        with ThreadPoolExecutor() as pool:
            self.record(*pool.map(run_tool, tools))

    def time(self) -> bool:
        left = self.deadline - time.monotonic()
        timings = self.scratch / "timings.json"
        command = [sys.executable, "-m", "bench.gpu_timing", str(timings)]
        command += ["--rehearse"] if self.rehearse else [f"--seconds={left - 20}"]
        stage = self.run("timings", command, left)
        if timings.exists():
            self.report |= json.loads(timings.read_text())
            if self.rehearse:
                print("These figures are the CPU's, and say nothing about a GPU:")
            print(json.dumps(self.report["summary"], indent=1))
        return self.record(stage)


def first_card() -> list[str]:
    if not shutil.which("nvidia-smi"):
        sys.exit("There is no NVIDIA driver here. --rehearse runs what can run without one.")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).splitlines()[0].split(", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="by default bench/results, or build/")
    parser.add_argument(
        "--rehearse", action="store_true",
        help="without a card: emulated tests, and timings of tiny shapes on the CPU",
    )  # fmt: skip
    arguments = parser.parse_args()
    results = arguments.results or ROOT / ("build" if arguments.rehearse else "bench/results")
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(arguments.rehearse, results, Path(scratch))
        if passed := check.build():
            check.test()
            check.sanitize()
            passed = check.time()
    print(f"Wrote {check.path}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
