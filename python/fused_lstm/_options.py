"""The small value types that describe a call."""

import operator
import os
import random
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fused_lstm._arrays import Array, dtype_name, runtime_of

Scope: TypeAlias = Literal["sequence", "batch", "token"]
Output: TypeAlias = Literal["all", "last", "none"]
Seed: TypeAlias = int | Array | None

# Seeded by the system, as each forked child is again. Asking it at every call takes microseconds.
_fresh_seeds = random.Random()
os.register_at_fork(after_in_child=_fresh_seeds.seed)


class Tokens(NamedTuple):
    """Word ids as the LSTM's input: `embedding_dropout`'s arguments, with no sequence stored."""

    ids: Array
    table: Array
    p: float = 0.0
    seed: Seed = None
    scope: Scope = "sequence"
    padding_idx: int | None = None


class Dropout(NamedTuple):
    """Dropout inside the LSTM. Each rate is the probability of dropping a unit.

    Attributes:
        between_layers: On the output of every layer but the last, with a new mask at each step.
        input: On each layer's input, with one mask per sequence.
        recurrent: On `h` where it enters the gates, with one mask per sequence.
        zoneout: The chance that a unit of `h` or `c` keeps its previous value at a step.
        seed: Calls with one seed share their masks. None draws a fresh one.
        step_offset: The position of this chunk in its stream, for the masks that change by step.
        training: False turns off every mask, that of `Tokens` too, and makes zoneout a blend.
    """

    between_layers: float = 0.0
    input: float = 0.0
    recurrent: float = 0.0
    zoneout: float = 0.0
    seed: Seed = None
    step_offset: int = 0
    training: bool = True


def settled(seed: Seed, copy: bool = False) -> int | Array:
    """A seed that gives the same masks each time it is used."""
    if seed is None:
        return _fresh_seeds.getrandbits(64)
    if isinstance(seed, np.integer):
        return operator.index(seed)
    if copy and hasattr(seed, "__dlpack__"):
        return runtime_of(seed).convert(seed, dtype_name(seed))
    return seed
