"""The CUDA back end as devices for the shared tests: on a card, and under the emulator."""

import contextlib
import functools
import importlib
import os
import shutil

import numpy as np
import pytest
from devices import Device

from fused_lstm import _native
from fused_lstm._arrays import numpy_dtype, runtime_on

TIERS = ("steps", "single", "block", "cluster", "grid")


@functools.cache
def has_card():
    try:
        import cupy
    except ImportError:
        return False
    return cupy.cuda.is_available()


class Gpu(Device):
    """One tier, forced wherever it can serve. Blocks own 8 to 128 units, and 2 to 32 rows."""

    effort = 1.0
    missing_packs = ("int8",)
    batches = (1, 2, 3, 5, 8, 9, 17, 35)
    widths = (1, 3, 8, 15, 16, 18, 32, 33, 63, 64)
    depths = (65, 129)

    def __init__(self, tier=None):
        self.tier = tier
        self.dtypes = ("float32", "float16", "bfloat16")
        if tier in (None, "steps", "single"):
            self.dtypes += ("float64",)
        if tier == "single":
            self.steps = (1,)

    def __repr__(self):
        return f"{type(self).__name__}({self.tier!r})"

    @property
    def xp(self):
        return importlib.import_module("cupy")

    @property
    def native(self):
        return _native.backend(runtime_on("cuda"))

    def plan(self, *sizes, **options):
        return self.native.plan(runtime_on("cuda"), *sizes, **options)

    def _present(self):
        if not has_card():
            pytest.skip("needs a GPU and CuPy")
        if os.environ.get("FUSED_LSTM_TEST_UNPOOLED"):  # Shows a sanitizer where each array ends.
            self.xp.cuda.set_allocator(None)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def selected(self):
        with self._present():
            before = self.native.force_tier(self.tier)
            try:
                yield
            finally:
                self.native.force_tier(before)

    def put(self, array, dtype=None):
        return self.xp.array(np.array(array, dtype and numpy_dtype(dtype), order="C"))

    def get(self, array):
        host = self.xp.asnumpy(array)
        return host.astype(np.float32) if "float16" in host.dtype.name else host

    def put_broadcast(self, array, shape):
        return self.xp.broadcast_to(self.put(array), shape)

    def capture(self, call):
        """Records `call` as a graph. Returns its result, and a function that replays it."""
        cuda = self.xp.cuda
        pool = cuda.MemoryPool()
        cuda.Device().synchronize()
        with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                result = call()
            finally:
                graph = stream.end_capture()

        def replay(pool=pool):
            cuda.Device().synchronize()
            graph.launch(stream)
            stream.synchronize()

        return result, replay


class Emulated(Gpu):
    effort = 0.15
    steps = (2, 3, 5)
    batches = (1, 2, 3, 5, 9, 19)

    @property
    def emulator(self):
        return importlib.import_module("emulator.emulated")

    def _present(self):
        if not shutil.which("nvcc"):
            pytest.skip("the emulator needs the CUDA toolkit's headers, for CuTe")
        return self.emulator.installed()

    @contextlib.contextmanager
    def on(self, card):
        """Makes a pretend card the current device, and gives its ordinal."""
        with self.xp.cuda.Device(ordinal := self.emulator.ordinal_of(card)):
            yield ordinal

    def draw_plan(self, rng):
        """The seed of the order in which threads run."""
        return int(rng.integers(1, 2**31))

    @contextlib.contextmanager
    def planned(self, plan):
        self.emulator.library().emulator_seed(plan or 1)
        yield

    def capture(self, call):
        return self.emulator.capture(call)


def gpu_params(tiers):
    """For a fixture: each tier emulated, and on a card."""
    kinds = {"emulated": Emulated, "gpu": Gpu}
    return [
        pytest.param(kind(tier), id=f"{name}-{tier or 'auto'}", marks=getattr(pytest.mark, name))
        for name, kind in kinds.items()
        for tier in tiers
    ]
