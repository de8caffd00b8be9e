"""Packed float32 inference against PyTorch, ONNX Runtime and OpenVINO."""

import pytest

from bench.harness import Compare, Shape, Table, floor, peers

TABLE = Table("inference-float32", "float32 inference, packed", mean=2.0, worst=1.15)


def bench_float32(compare: Compare, shape: Shape, pytestconfig: pytest.Config) -> None:
    problem = peers.Problem(shape)
    libraries = (
        () if pytestconfig.option.alone else (peers.pytorch, peers.onnx_runtime, peers.open_vino)
    )
    others = [contender for library in libraries for contender in library(problem)]
    subject = peers.packed(problem)
    row = compare(TABLE, shape.name, subject, others, expected=problem.expected, flops=shape.flops)
    row.floor = floor.inference(shape)
