"""ONNX's reference evaluator with fused_lstm.onnx.LSTM against the same with its own operator."""

from functools import partial
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator

from bench.harness import Compare, Contender, Shape, Table, peers
from fused_lstm.onnx import LSTM

TABLE = Table("onnx-evaluator", "onnx.reference.ReferenceEvaluator")


def bench_evaluator(compare: Compare, shape: Shape) -> None:
    problem = peers.Problem(shape)
    feeds, _ = problem.bindings(problem.results())

    def contender(name: str, new_ops: Any) -> Contender:
        call = partial(ReferenceEvaluator(problem.model, new_ops=new_ops).run, None, feeds)
        return Contender(
            name, call, read=lambda out: (out[0], np.stack(out[1::2]), np.stack(out[2::2]))
        )

    ours, stock = contender("fused-lstm", [LSTM]), contender("stock", None)
    compare(TABLE, shape.name, ours, [stock], expected=problem.expected, flops=shape.flops)
