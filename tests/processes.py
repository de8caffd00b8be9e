"""For tests that need a process of their own: to measure it, limit it, signal it or fork it."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
MIB = 2**20
_INSIDE = "FUSED_LSTM_TEST_IS_ISOLATED"


def execute(*command, cwd=None, **environment):
    """Runs a command that must succeed, and returns what it printed. None unsets a variable."""
    variables = {k: str(v) for k, v in (os.environ | environment).items() if v is not None}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=variables,
        capture_output=True,
        text=True,
        timeout=3600,
    )
    assert done.returncode == 0, (
        f"{command} ended with {done.returncode}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    )
    return done.stdout


def call_in_process(function, arguments=None, **environment):
    """Calls a function of a test module in a fresh interpreter, and returns what it printed."""
    module = function.__module__
    code = f"import {module}; {module}.{function.__name__}(**{arguments or {}!r})"
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return execute(sys.executable, "-c", code, PYTHONPATH=path, **{_INSIDE: 1}, **environment)


def isolated(**environment):
    """Makes a test run in a fresh interpreter. Its parameters must survive `repr`."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            call_in_process(test, arguments, **environment)

        return test if _INSIDE in os.environ else launch

    return decorate


def status(field):
    """A number from /proc/self/status, with memory in bytes."""
    match = re.search(rf"{field}:\s*(\d+)( kB)?", Path("/proc/self/status").read_text())
    return int(match[1]) * (1024 if match[2] else 1)
