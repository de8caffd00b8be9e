"""The problem sizes: those of real models in shapes.csv, and random ones that nobody tuned to."""

import csv
import math
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fused_lstm as fl


@dataclass(frozen=True)
class Shape:
    name: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int
    directions: int
    trained: bool = True

    @property
    def parameters(self) -> int:
        """The number of weights, without the biases."""
        inputs = self.input + (self.layers - 1) * self.directions * self.hidden
        return self.directions * 4 * self.hidden * (inputs + self.layers * self.hidden)

    @property
    def flops(self) -> int:
        """Of the forward products. Forward and backward together take three times as many."""
        return 2 * self.steps * self.batch * self.parameters

    def weights(self) -> fl.Weights:
        return fl.Weights.random(self.input, self.hidden, self.layers, self.directions == 2, seed=0)

    def x(self) -> NDArray[np.float32]:
        size = (self.steps, self.batch, self.input)
        return np.random.default_rng(1).standard_normal(size, np.float32)

    def state(self) -> fl.State:
        """Not zeros, which a peer might skip."""
        size = (2, self.layers * self.directions, self.batch, self.hidden)
        h, c = np.random.default_rng(2).uniform(-0.5, 0.5, size).astype(np.float32)
        return fl.State(h.copy(), c.copy())


def listed() -> dict[str, Shape]:
    sizes = ("steps", "batch", "input", "hidden", "layers", "directions")
    with (Path(__file__).parents[1] / "shapes.csv").open(newline="") as file:
        return {
            row["name"]: Shape(
                row["name"],
                **{size: int(row[size]) for size in sizes},
                trained=row["trained"] == "yes",
            )
            for row in csv.DictReader(file)
        }


def named(name: str) -> Shape:
    """A row of shapes.csv, or STEPSxBATCHxINPUTxHIDDENxLAYERSxDIRECTIONS."""
    shapes = listed()
    if name in shapes:
        return shapes[name]
    try:
        steps, batch, input_size, hidden, layers, directions = map(int, name.split("x"))
    except ValueError:
        raise ValueError(
            f"a shape is six sizes, as in 35x20x650x650x2x1, or one of {list(shapes)}; got {name!r}"
        ) from None
    return Shape(name, steps, batch, input_size, hidden, layers, directions, trained=steps > 1)


def drawn(count: int, seed: int) -> list[Shape]:
    """Shapes over the ranges of shapes.csv, with about its share of single steps and streams."""
    rng = random.Random(seed)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    shapes: list[Shape] = []
    while len(shapes) < count:
        steps = 1 if rng.random() < 0.25 else log_uniform(16, 600)
        batch = 1 if rng.random() < 0.4 else log_uniform(2, 256)
        hidden = log_uniform(16, 1500)
        input_size = hidden if rng.random() < 0.5 else log_uniform(1, 1024)
        layers = rng.choice((1, 1, 2, 2, 3, 4))
        directions = 2 if steps > 1 and rng.random() < 0.25 else 1
        shape = named(f"{steps}x{batch}x{input_size}x{hidden}x{layers}x{directions}")
        if shape.flops <= 2e10 and shape.parameters <= 4e7:  # Keeps a table under a minute.
            shapes.append(shape)
    return shapes
