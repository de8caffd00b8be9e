"""Where the shared tests run. Each test that takes the `device` fixture runs on all of them."""

import contextlib

import numpy as np

from fused_lstm import _cpu

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# The gap between neighbouring values of a pack, as a share of the largest in a row.
SPACING = {"bfloat16": EPSILON["bfloat16"], "float16": EPSILON["float16"], "int8": 1 / 127}


class Device:
    """A back end. The defaults are those of one that takes NumPy arrays."""

    dtypes = ("float32", "float64")
    missing_packs = ()
    only_for_packs = False  # Whether it repeats another device, except in low-precision packs.
    effort = 1.0  # Scales the number of random cases.
    # Sizes below, at and above the edges of the back end's tiles.
    steps = (1, 2, 3, 4, 7)
    batches = (1, 2, 3)
    widths = (1, 2, 3)
    depths = (64,)  # Past the blocks of the products' inner dimension.

    @contextlib.contextmanager
    def selected(self):
        """Holds for the length of a test."""
        yield

    def draw_plan(self, rng):
        """A random way of splitting work, as a value for `planned` that can be printed."""
        return None

    @contextlib.contextmanager
    def planned(self, plan):
        yield

    def put(self, array, dtype=None):
        """A contiguous copy of a NumPy array on this device."""
        return np.array(array, dtype, order="C")

    def get(self, array):
        """A NumPy copy of an array. Types that NumPy lacks are widened."""
        return np.array(array)

    def put_view(self, base, dtype, view):
        """`view(base)` on this device. `view` only slices and swaps axes."""
        return view(self.put(base, dtype))

    def put_broadcast(self, array, shape):
        """`array` on this device, repeated to `shape` by strides of zero."""
        return np.broadcast_to(self.put(array), shape)

    def put_weights(self, weights, dtype=None):
        return weights.map(lambda array: self.put(array, dtype))

    def tolerance(self, dtype):
        """The error allowed, as a share of the largest element of a result.

        Inputs and weights are drawn so that every sum is of order one, and independent rounding
        errors then add up to a few epsilon per step and layer. 16-bit types round only what they
        store, since their sums are float32.
        """
        return EPSILON[dtype] * (64 if dtype in ("float32", "float64") else 8)


class Cpu(Device):
    """One instruction set. Vectors have 2 to 16 lanes, and register tiles 1 to 8 rows."""

    batches = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 17)
    widths = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65)
    depths = (127, 129, 256, 257, 385, 521)

    def __init__(self, isa):
        self.isa = isa
        self.only_for_packs = "_" in isa and not isa.endswith("winograd")  # Such as avx512_vnni.

    def __repr__(self):
        return f"Cpu({self.isa!r})"

    @contextlib.contextmanager
    def selected(self):
        before = _cpu.instruction_set()
        _cpu.use_instruction_set(self.isa)
        try:
            yield
        finally:
            _cpu.use_instruction_set(before)

    def draw_plan(self, rng):
        if rng.random() < 0.2:
            return None
        threads = int(rng.integers(1, 6))
        return {
            "threads": threads,
            "unit_slices": int(rng.integers(1, threads + 1)),
            "chunk_tokens": int(rng.choice([1, 2, 3, 5, 8, 13, 32, 1000])),
            "pack": int(rng.integers(2)),
            "wavefront": int(rng.random() < 0.4),
            "winograd": 1 if rng.random() < 0.7 else -1,
            "runs": int(rng.integers(2)),
        }

    @contextlib.contextmanager
    def planned(self, plan):
        _cpu.force_plan(**plan or {})
        try:
            yield
        finally:
            _cpu.force_plan()
