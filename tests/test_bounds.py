"""No vector load or store strays from the caller's arrays, even where the result would be right."""

import ctypes
import mmap

import numpy as np
import pytest
from cases import ALL_OPTIONS, OPTIONS, draw
from devices import Cpu
from tester import run_on, seeds

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Fenced(Cpu):
    """Puts the start or the end of each array against a page that kills the process if touched."""

    def __init__(self, isa, side, order):
        super().__init__(isa)
        self.side, self.order = side, order

    def put(self, array, dtype=None):
        array, page = np.asarray(array, dtype), mmap.PAGESIZE
        room = -(-array.nbytes // page) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for fence in (0, page + room):
            assert mprotect(memory.ctypes.data + fence, page, 0) == 0
        offset = page + (room - array.nbytes if self.side == "end" else 0)
        fenced = np.ndarray(array.shape, array.dtype, memory, offset, order=self.order)
        fenced[...] = array
        return fenced


@pytest.mark.parametrize(("side", "order"), [("start", "C"), ("end", "C"), ("end", "F")])
def test_arrays_at_the_edge_of_their_memory(cpu, side, order):
    device = Fenced(cpu.isa, side, order)
    packs = ["bfloat16", "float16", "int8"] + [None] * (0 if device.only_for_packs else 9)
    for seed in seeds(device, 5 * len(packs)):
        pack = packs[seed % len(packs)]
        options = ALL_OPTIONS if seed % 2 else OPTIONS
        case = draw(device, seed, sometimes=options, strided=False, pack=pack)
        case = case.but(dtype="float32") if pack else case
        results = run_on(device, case, backward=case.differentiable and seed % 2 == 0)
        assert all(np.isfinite(result).all() for result in results.values()), case
