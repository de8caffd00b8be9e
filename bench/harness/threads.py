"""Who has the cores: the size of the OpenMP team, and waiting for idle threads to sleep."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

CORES = len(os.sched_getaffinity(0))
DEFAULT = min(CORES, torch.get_num_threads())
"""What a user gets without asking. It follows OMP_NUM_THREADS."""
CHOICES = sorted({DEFAULT} | {1 << power for power in range(DEFAULT.bit_length())})
"""The thread counts that each peer is tried at."""


def use(count: int) -> None:
    """Sizes the OpenMP team, which this package shares with PyTorch."""
    if torch.get_num_threads() != count:  # Setting it empties PyTorch's cache of kernels.
        torch.set_num_threads(count)


def settle() -> None:
    """Returns once no other thread of this process runs. Pools spin for a while after a call."""
    deadline = time.monotonic() + 30
    while _others_running():
        if time.monotonic() > deadline:
            raise RuntimeError("a thread keeps spinning between turns; is OMP_WAIT_POLICY active?")
        time.sleep(0.001)


def _others_running() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False
