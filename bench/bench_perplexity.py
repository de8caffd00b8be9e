"""A trained language model's test perplexity with its LSTM in each format, and in the peers'.

Needs --checkpoint, written by examples/language_model.py, and the same --data.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pytest
import torch

import fused_lstm as fl
from bench.harness import Row, Table, onnx_model, peers, threads
from bench.harness.peers import Floats
from bench.harness.race import relative_error
from bench.harness.report import Report
from wordlm import corpus
from wordlm.checkpoint import Checkpoint
from wordlm.model import Model

TABLE = Table("perplexity", "Test perplexity, as one stream", ratio=None, unit="")
STEPS = 256

Stream: TypeAlias = Callable[[Floats], Floats]
"""From one chunk of x to its y, keeping the state."""


def fused(weights: fl.Weights, format: str) -> Stream:
    packed = weights.pack(format)
    return partial(fl.fused_lstm, weights=packed, state=packed.zero_state(1))


def pytorch(weights: fl.Weights, format: str) -> Stream:
    dtype = getattr(torch, format)
    module, state = peers.torch_module(weights, dtype), None

    def advance(x: Floats) -> Floats:
        nonlocal state
        with torch.inference_mode():
            y, state = module(torch.tensor(x, dtype=dtype), state)
        return np.asarray(y.float().numpy())

    return advance


def onnx_runtime(weights: fl.Weights, format: str) -> Stream:
    model = onnx_model.build(weights, STEPS, 1)
    session = peers.onnx_session(model, format, threads.DEFAULT)
    names = [port.name for port in model.graph.input]
    state = onnx_model.by_layer(weights.zero_state(1), weights.num_layers)

    def advance(x: Floats) -> Floats:
        padded = np.resize(x, (STEPS, *x.shape[1:]))  # Only the last chunk is shorter.
        y, *state[:] = session.run(None, dict(zip(names, [padded, *state], strict=True)))
        return np.asarray(y[: len(x)])

    return advance


CASES = {
    **{f'pack("{f}")': (fused, f) for f in ("float32", "float16", "bfloat16", "int8")},
    **{f"PyTorch, {f}": (pytorch, f) for f in ("float32", "float16", "bfloat16")},
    "ONNX Runtime, dynamic int8": (onnx_runtime, "int8"),
}


@pytest.fixture(scope="module")
def model(text: corpus.Corpus, pytestconfig: pytest.Config) -> Model:
    if pytestconfig.option.checkpoint is None:
        pytest.skip("needs --checkpoint")
    model, vocabulary, _ = Checkpoint.load(pytestconfig.option.checkpoint)
    assert vocabulary == text.vocabulary, "the checkpoint was trained on another --data"
    return model


@pytest.fixture(scope="module")
def exact(model: Model, text: corpus.Corpus) -> list[Any]:
    """The y of each chunk, in float64."""
    stream = fused(model.lstm, "float64")
    table: Any = model.table.astype(np.float64)
    return [stream(table[batch.inputs]) for batch in corpus.batches(text.test, 1, STEPS)]


@pytest.mark.parametrize("case", CASES)
def bench_test_text(
    report: Report, text: corpus.Corpus, model: Model, exact: list[Any], case: str
) -> None:
    library, format = CASES[case]
    stream, loss, ys = library(model.lstm, format), 0.0, []
    for inputs, targets in corpus.batches(text.test, 1, STEPS):
        ys.append(stream(model.table[inputs]))
        loss += model.softmax.loss(ys[-1], targets)
    error = relative_error([np.concatenate(ys)], [np.concatenate(exact)])
    report.add(
        TABLE, Row(case, {"perplexity": math.exp(loss / len(text.test)), "error of y": error})
    )
