"""The dropout masks of csrc/core/masks.h, bit for bit. Arguments broadcast against each other."""

from enum import IntEnum

import numpy as np

from fused_lstm._arrays import Array
from fused_lstm._options import Scope, Seed, settled

_DRAW_BITS = 24


class Purpose(IntEnum):
    BETWEEN_LAYERS = 0
    INPUT = 1
    RECURRENT = 2
    ZONEOUT_H = 3
    ZONEOUT_C = 4
    WORD = 5


def seed_value(seed: Seed) -> int:
    """A seed as a number below 2**64. None draws a fresh one."""
    value = settled(seed)
    return (value if isinstance(value, int) else int(value.item())) % 2**64


def step_counters(steps: int, step_offset: int) -> Array:
    """The position of each step in its stream, modulo 2**64."""
    return np.arange(steps, dtype=np.uint64) + np.uint64(int(step_offset) % 2**64)


def survivor_scale(p: float) -> float:
    return 1 / (1 - float(p)) if p < 1 else 0.0


def dropped(
    p: float, seed: int, purpose: Purpose, place: int, stream: Array, counter: Array, unit: Array
) -> Array:
    """Whether each unit is dropped."""
    key = _words(0)
    for part in (seed, place * 8 + purpose, stream, counter):
        key = _scramble(key ^ _words(part))
    low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)
    x = _words(unit).astype(np.uint32) * 0x9E3779B9 + low
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) ^ high
    x = (x ^ (x >> 15)) * 0x735A2D97
    return (x >> (32 - _DRAW_BITS)) < int(float(p) * 2**_DRAW_BITS + 0.5)


def dropped_words(
    ids: Array, p: float, seed: int, scope: Scope, streams: Array, step_offset: int = 0
) -> Array:
    """Whether each of the [steps, batch] `ids` is dropped."""
    place = ("sequence", "batch", "token").index(scope)
    stream = np.zeros_like(streams) if scope == "batch" else streams
    counter = step_counters(len(ids), step_offset)[:, None] if scope == "token" else ids
    return dropped(p, seed, Purpose.WORD, place, stream, counter, 0)


def _words(value: Array) -> Array:
    """At least one axis, since NumPy warns when scalars wrap around but not when arrays do."""
    return np.atleast_1d(value).astype(np.uint64)


def _scramble(x: Array) -> Array:
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
