"""Whether time grows in proportion to the steps and to the batch."""

import dataclasses

import pytest

import fused_lstm as fl
from bench.harness import Compare, Contender, Shape, Table, shapes

TABLE = Table("scaling", "Time at ten times the size (goal: about 10)", ratio="cost")


def contender(name: str, shape: Shape, training: bool) -> Contender:
    x, weights = shape.x(), shape.weights()
    packed = weights.pack()

    def train() -> None:
        y, backward = fl.fused_lstm_vjp(x, weights)
        backward(y)

    return Contender(name, train if training else lambda: fl.fused_lstm(x, packed))


@pytest.mark.parametrize("axis", ["steps", "batch"])
@pytest.mark.parametrize("work", ["inference", "training"])
@pytest.mark.parametrize("name", ["forecast", "ptb-small"])
def bench_ten_times(compare: Compare, name: str, work: str, axis: str) -> None:
    shape, training = shapes.named(name), work == "training"
    larger = dataclasses.replace(shape, **{axis: 10 * getattr(shape, axis)})
    base = contender("as listed", shape, training)
    compare(TABLE, f"{name}, {work}, {axis}", contender("ten times", larger, training), [base])
