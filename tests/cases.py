"""Random calls. A `Case` is a small printable description, from which the arrays follow."""

import dataclasses
from typing import NamedTuple

import numpy as np

import fused_lstm as fl
from fused_lstm._native import CellWeights


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    seed: int = 0
    steps: int = 3
    batch: int = 2
    input: int = 5  # Per step: static features come on top.
    hidden: int = 7
    layers: int = 1
    bidirectional: bool = False
    projection: int = 0
    biases: int = 2
    dtype: str = "float32"
    state: str = "in place"  # Or "final_state", "final_state only", "none".
    slots: bool = False
    batch_first: bool = False
    reverse: bool = False
    lengths: bool = False
    mask: bool = False
    reset: bool = False
    static: int = 0
    output: str = "all"
    cells: bool = False
    out: bool = False
    vocabulary: int = 0  # Above 0, the input is Tokens.
    words: float = 0.0
    scope: str = "sequence"
    padding_idx: int | None = None
    between_layers: float = 0.0
    input_dropout: float = 0.0
    recurrent: float = 0.0
    zoneout: float = 0.0
    step_offset: int = 0
    training: bool = True
    peepholes: bool = False
    clip: float | None = None
    coupled: bool = False
    precision: str | None = None
    upstream: str = "y h c cells"  # The gradients that backward is given.
    strided: bool = False
    pack: str | None = None
    plan: object = None

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return f"Case({', '.join(f'{f.name}={v!r}' for f, v in values if v != f.default)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def directions(self):
        return 2 if self.bidirectional else 1

    @property
    def differentiable(self):
        return not (self.pack or self.peepholes or self.clip or self.coupled)


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _rate(rng):
    return _pick(rng, (0.1, 0.25, 0.25, 0.5, 0.5, 1.0))


def _tokens(rng):
    vocabulary = _pick(rng, (1, 3, 10, 200))
    return {
        "vocabulary": vocabulary,
        "words": _pick(rng, (0.0, _rate(rng), _rate(rng))),
        "scope": _pick(rng, ("sequence", "batch", "token")),
        "padding_idx": _pick(rng, (None, 0, -1, vocabulary // 2)),
    }


# Each option, as a draw of the fields that turn it on.
OPTIONS = {
    "slots": lambda rng: {"slots": True},
    "reverse": lambda rng: {"reverse": True},
    "lengths": lambda rng: {"lengths": True},
    "mask": lambda rng: {"mask": True},
    "reset": lambda rng: {"reset": True},
    "projection": lambda rng: {"projection": _pick(rng, (1, 3, 8, 16, 17, 35))},
    "static": lambda rng: {"static": _pick(rng, (1, 3, 16, 19))},
    "output": lambda rng: {"output": _pick(rng, ("last", "last", "none"))},
    "cells": lambda rng: {"cells": True},
    "out": lambda rng: {"out": True},
    "tokens": _tokens,
    "between_layers": lambda rng: {"between_layers": _rate(rng), "layers": _pick(rng, (2, 3))},
    "input_dropout": lambda rng: {"input_dropout": _rate(rng)},
    "recurrent": lambda rng: {"recurrent": _rate(rng)},
    "zoneout": lambda rng: {"zoneout": _rate(rng)},
    "evaluation": lambda rng: {"training": False, "recurrent": 0.5, "zoneout": _rate(rng)},
    "strided": lambda rng: {"strided": True},
}
INFERENCE_OPTIONS = {
    "peepholes": lambda rng: {"peepholes": True},
    "clip": lambda rng: {"clip": _pick(rng, (0.25, 1.0))},
    "coupled": lambda rng: {"coupled": True},
}
ALL_OPTIONS = OPTIONS | INFERENCE_OPTIONS


def draw(device, seed, always=(), sometimes=(), **fixed):
    """A case with random sizes, the options `always`, and a random few of `sometimes`."""
    rng = np.random.default_rng(seed)
    fields = {
        "seed": seed,
        "steps": _pick(rng, device.steps),
        "batch": _pick(rng, device.batches),
        "input": _pick(rng, device.widths),
        "hidden": _pick(rng, device.widths),
        "layers": _pick(rng, (1, 1, 2, 3)),
        "bidirectional": _pick(rng, (False, False, True)),
        "biases": _pick(rng, (0, 1, 2)),
        "dtype": _pick(rng, device.dtypes),
        "state": _pick(rng, ("in place", "in place", "final_state", "final_state only", "none")),
        "batch_first": _pick(rng, (False, True)),
        "step_offset": _pick(rng, (0, 0, 5, 2**40)),
        "upstream": _pick(rng, ("y h c cells", "y h c cells", "y", "h c", "y c", "h cells")),
        "plan": device.draw_plan(rng),
    }
    share = _pick(rng, (0.15, 0.3, 0.6))
    for name in [*always, *(name for name in sometimes if rng.random() < share)]:
        fields |= ALL_OPTIONS[name](rng)
    return Case(**fields | fixed)


class Call(NamedTuple):
    """The arguments of `fused_lstm`, and those of its backward function."""

    x: object
    weights: fl.Weights
    state: object
    options: dict
    upstream: tuple

    def map(self, function):
        """The call with `function(array, holds_cell_state)` in place of each array."""

        def one(value, wide=False):
            return function(value, wide) if isinstance(value, np.ndarray) else value

        def pair(state):
            return None if state is None else fl.State(one(state[0]), one(state[1], True))

        x = fl.Tokens(*map(one, self.x)) if isinstance(self.x, fl.Tokens) else one(self.x)
        options = {
            name: pair(value) if name == "final_state" else one(value, name == "cells")
            for name, value in self.options.items()
        }
        dy, dstate, dcells = self.upstream
        upstream = one(dy), pair(dstate), one(dcells, True)
        return Call(x, self.weights.map(one), pair(self.state), options, upstream)


def random_weights(case, rng):
    """Each matrix is scaled by its depth, so that the gates neither vanish nor saturate."""

    def matrix(rows, depth):
        return rng.uniform(-1, 1, (rows, depth)) * (2 / max(depth, 2)) ** 0.5

    gates, output, directions = 4 * case.hidden, case.projection or case.hidden, case.directions
    cells = [
        CellWeights(
            matrix(gates, directions * output if layer else case.input + case.static),
            matrix(gates, output),
            rng.uniform(-0.5, 0.5, gates) if case.biases >= 1 else None,
            rng.uniform(-0.5, 0.5, gates) if case.biases == 2 else None,
            matrix(case.projection, case.hidden) if case.projection else None,
            rng.uniform(-1, 1, (3, case.hidden)) if case.peepholes else None,
        )
        for layer in range(case.layers)
        for _ in range(directions)
    ]
    return fl.Weights(cells, case.bidirectional)


def build(case):
    """The case in float64 NumPy. What must not be read is NaN, or an id far out of range."""
    rng = np.random.default_rng(case.seed)
    steps, batch, output = case.steps, case.batch, case.projection or case.hidden
    cells, width = case.layers * case.directions, output * case.directions
    weights = random_weights(case, rng)

    def ordered(sequence):
        return sequence.swapaxes(0, 1) if case.batch_first else sequence

    def state(rows):
        return fl.State(*(rng.uniform(-1, 1, (cells, rows, n)) for n in (output, case.hidden)))

    def indices(array):
        return array.astype(_pick(rng, (np.int32, np.int64)))

    options = {"batch_first": case.batch_first, "reverse": case.reverse, "output": case.output}
    rows = batch + 3 if case.slots else batch
    if case.slots:
        options["slots"] = indices(rng.permutation(rows)[:batch])
    active = np.ones((steps, batch), bool)
    if case.lengths:
        options["lengths"] = indices(rng.integers(0, steps + 1, batch))
        active &= np.arange(steps)[:, None] < options["lengths"]
    if case.mask:
        mask = rng.random((steps, batch)) < _pick(rng, (0.3, 0.7, 0.7))
        options["mask"] = ordered(mask)
        active &= mask
    if case.reset:
        options["reset"] = ordered(rng.random((steps, batch)) < 0.3)

    def sequence(features):
        values = rng.standard_normal((steps, batch, features))
        return ordered(np.where(active[..., None], values, np.nan))

    if case.vocabulary:
        garbage = rng.choice([-(2**31), -1, case.vocabulary, 2**31 - 1], (steps, batch))
        ids = np.where(active, rng.integers(0, case.vocabulary, (steps, batch)), garbage)
        table = rng.standard_normal((case.vocabulary, case.input))
        seed = int(rng.integers(2**63))
        x = fl.Tokens(ordered(indices(ids)), table, case.words, seed, case.scope, case.padding_idx)
    else:
        x = sequence(case.input)
    if case.static:
        options["static"] = rng.standard_normal((batch, case.static))
    rates = case.between_layers, case.input_dropout, case.recurrent, case.zoneout
    if any(rates) or case.vocabulary:
        seed = int(rng.integers(2**64, dtype=np.uint64))
        options["dropout"] = fl.Dropout(*rates, seed, case.step_offset, case.training)
    if case.precision:
        options["precision"] = case.precision
    if case.clip or case.coupled:
        options |= {"clip": case.clip, "coupled": case.coupled}

    initial = state(rows) if case.state in ("in place", "final_state") else None
    if case.state.startswith("final_state"):
        options["final_state"] = state(rows)
    dy = {"all": sequence(width), "last": rng.standard_normal((batch, width))}.get(case.output)
    if case.out and dy is not None:
        options["out"] = np.full(dy.shape, np.nan)
    dcells = None
    if case.cells:
        options["cells"] = np.full((steps, cells, batch, case.hidden), np.nan)
        values = rng.standard_normal(options["cells"].shape)
        dcells = np.where(active[:, None, :, None], values, np.nan)

    given = case.upstream.split()
    dstate = [
        part if name in given else None for name, part in zip("hc", state(batch), strict=True)
    ]
    upstream = (
        dy if "y" in given else None,
        dstate if "h" in given or "c" in given else None,
        dcells if "cells" in given else None,
    )
    return Call(x, weights, initial, options, upstream)


def ones(*shape, dtype=np.float32):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)
