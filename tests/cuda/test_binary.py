"""What nvcc made of the kernels. These need the CUDA module, but no GPU."""

import collections
import functools
import os
import re
from pathlib import Path

import pytest
from processes import execute

import fused_lstm as fl
from fused_lstm._native import cuda_module

FORMATS = ("float16", "bfloat16", "tf32", "float32")  # In the order of cuda::Format.
KERNEL = re.compile(r"persistent_(forward|backward)ILNS0_6FormatE(\d)ELi(\d+)E")
KERNEL_COUNT = 2 * 4 * 7  # Passes, formats, and the tilings of each.

pytestmark = pytest.mark.skipif(fl.info().cuda is None, reason="built without CUDA")


def cuobjdump(*options):
    from cuda.pathfinder import find_nvidia_binary_utility as find

    path = os.pathsep.join([str(Path(find("nvdisasm")).parent), os.environ["PATH"]])
    return execute(find("cuobjdump"), *options, cuda_module().__file__, PATH=path)


@functools.cache
def sass():
    """The text of each kernel for sm_90, from its name on."""
    if "90" not in fl.info().cuda:
        pytest.skip("not built for sm_90")
    return cuobjdump("-sass", "-arch", "sm_90").split("Function : ")[1:]


@functools.cache
def disassembly():
    """The (address, instruction) pairs of each persistent kernel."""
    kernels = {}
    for text in sass():
        if match := KERNEL.search(text.partition("\n")[0]):
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", text)
            name = match[1], FORMATS[int(match[2])], int(match[3])
            kernels[name] = [(int(address, 16), line) for address, line in lines]
    assert len(kernels) == KERNEL_COUNT
    return kernels


def test_no_resident_kernel_spills():
    """These may take every register. In the others, ptxas may spill a few words for occupancy."""
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", cuobjdump("-res-usage"))
    assert len({name for name, _ in usage if KERNEL.search(name)}) == KERNEL_COUNT
    spilling = [name for name, stack in usage if int(stack)]
    assert [name for name in spilling if KERNEL.search(name) or "single_step_kernel" in name] == []


def test_the_time_loops_use_tensor_cores_and_load_no_weights():
    """Weights are the only 16-byte loads, and each is one mma's operand, or three in float32."""
    instructions = {"float16": "HMMA.16816.F32 ", "bfloat16": "HMMA.16816.F32.BF16 "}
    for name, code in disassembly().items():
        instruction = instructions.get(name[1], "HMMA.1688.F32.TF32 ")
        mmas = [address for address, line in code if instruction in line]
        loads = [address for address, line in code if re.search(r"\bLDG\.E\S*\.128", line)]
        barriers = [address for address, line in code if "BAR.SYNC" in line]
        jumps = [
            (int(match[1], 16), address)
            for address, line in code
            if (match := re.search(r"\bBRA\b(?!\.DIV).*0x([0-9a-f]+)", line))
        ]
        # The time loop is the tightest one that holds both the product and a barrier.
        start, _ = min(
            (
                (start, end)
                for start, end in jumps
                if start <= mmas[0] <= mmas[-1] < end and any(start <= b < end for b in barriers)
            ),
            key=lambda loop: loop[1],
        )
        assert len(mmas) == len(loads) * (3 if name[1] == "float32" else 1) > 0, name
        assert max(loads) < start, name


def test_each_tier_hands_over_by_its_own_means():
    means = collections.Counter(
        tuple(word for word in ("STAS", "LDGSTS") if any(word in line for _, line in code))
        for code in disassembly().values()
    )
    assert means == {(): 12, ("STAS",): 16, ("LDGSTS",): 28}


def test_the_gather_moves_16_bytes_at_a_time():
    wide = [text for text in sass() if re.match(r"\S*gather_kernel\S*Vector", text)]
    assert len(wide) == len(FORMATS)
    for text in wide:
        assert set(re.findall(r"\bSTG\S*", text)) == {"STG.E.128"}
        assert len(re.findall(r"\bLDG\.E\.128", text)) >= 4
