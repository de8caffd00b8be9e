"""Forward and backward through `fused_lstm_vjp`, against `nn.LSTM`."""

import pytest

from bench.harness import Compare, Shape, Table, floor, passes, peers

TABLE = Table("training", "float32 forward and backward through fused_lstm_vjp")


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_vjp(compare: Compare, shape: Shape, pytestconfig: pytest.Config) -> None:
    problem = peers.Problem(shape)
    others = list(passes.pytorch(problem, "training"))
    row = compare(
        TABLE,
        shape.name,
        passes.fused(problem, "training"),
        [] if pytestconfig.option.alone else others,
        expected=others[-1].result(),
        tolerance=1e-4,
        flops=3 * shape.flops,
    )
    row.floor = floor.training(shape)
