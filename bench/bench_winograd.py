"""Winograd's product against the plain one, in time and in error."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

import pytest

from bench.harness import Compare, Contender, Shape, Table, passes, peers
from fused_lstm import _cpu

TABLES = {
    mode: Table(f"winograd-{mode}", f"Winograd's product against the plain one, {mode}")
    for mode in passes.MODES
}


@contextmanager
def selected(isa: str) -> Iterator[None]:
    before = _cpu.instruction_set()
    _cpu.use_instruction_set(isa)
    try:
        yield
    finally:
        _cpu.use_instruction_set(before)


@pytest.mark.skipif("avx512_winograd" not in _cpu.instruction_sets(), reason="needs AVX-512")
@pytest.mark.shapes(keep=lambda shape: shape.trained)
@pytest.mark.parametrize("mode", passes.MODES)
def bench_products(compare: Compare, shape: Shape, mode: passes.Mode) -> None:
    problem = peers.Problem(shape)

    def contender(name: str, isa: str) -> Contender:
        with selected(isa):  # A problem keeps its pack, and a pack its instruction set.
            fused = passes.fused(copy(problem), mode, name)
        return replace(fused, context=partial(selected, isa), read=lambda result: result[:1])

    subject, plain = contender("Winograd", "avx512_winograd"), contender("plain", "avx512")
    compare(TABLES[mode], shape.name, subject, [plain], expected=problem.expected[:1])
