"""What the options cost over the plain call, and what they save over the alternatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest
import torch

import fused_lstm as fl
from bench.harness import Compare, Contender, Shape, Table, passes, peers, shapes
from bench.harness.passes import MODES, Mode
from fused_lstm.reference.masks import Purpose, dropped
from wordlm import corpus

pytestmark = pytest.mark.parametrize("mode", MODES)

LOOPS = Table("loops", "Options against the PyTorch loop written for them", worst=3.0)
TOKENS = Table("tokens", "Token input against an embedding call and an LSTM call", worst=1.0)
RATE, SEED = 0.25, 7


def events(shape: Shape) -> Any:
    """[steps, batch], true at one step in fifty. More holes in a mask would save it work."""
    return np.random.default_rng(4).random((shape.steps, shape.batch)) < 0.02


@pytest.mark.shapes(keep=lambda shape: shape.trained)
def bench_costs(compare: Compare, shape: Shape, mode: Mode) -> None:
    problem = peers.Problem(shape)
    options: dict[str, dict[str, Any]] = {
        "mask": {"mask": ~events(shape)},
        "reset": {"reset": events(shape)},
    }
    for kind in ("between_layers", "input", "recurrent", "zoneout"):
        options[kind] = {"dropout": fl.Dropout(seed=SEED)._replace(**{kind: RATE})}  # type: ignore[arg-type]
    others = [passes.fused(problem, mode, name, **given) for name, given in options.items()]
    table = Table(f"options-{mode}", f"Options in {mode}", worst=1.1, ratio="dearest")
    compare(table, shape.name, passes.fused(problem, mode, "plain"), others)


@pytest.mark.shapes(keep=lambda shape: shape.steps >= 16 and shape.batch >= 8)
def bench_lengths(compare: Compare, shape: Shape, mode: Mode) -> None:
    problem = peers.Problem(shape)
    spread = np.linspace(1, shape.steps, shape.batch).round().astype(np.int64)
    lengths = np.random.default_rng(5).permutation(spread)
    table = Table(f"lengths-{mode}", f"Evenly spread lengths in {mode}", worst=0.65, ratio="cost")
    subject = passes.fused(problem, mode, "lengths", lengths=lengths)
    compare(table, shape.name, subject, [passes.fused(problem, mode, "padded")])


@pytest.mark.parametrize("name", ["rl", "forecast"])
@pytest.mark.parametrize("option", ["reset", "recurrent"])
def bench_loops(compare: Compare, name: str, option: str, mode: Mode) -> None:
    """The loops get their masks for free, and the faster way to write them counts."""
    shape = shapes.named(name)
    problem, reset = peers.Problem(shape), events(shape)
    keep = torch.tensor(~reset[..., None], dtype=torch.float32)
    rows, units = np.arange(shape.batch)[:, None], np.arange(shape.hidden)
    drops = [dropped(RATE, SEED, Purpose.RECURRENT, n, rows, 0, units) for n in range(shape.layers)]
    mask = torch.tensor(~np.array(drops) / (1 - RATE), dtype=torch.float32)

    def module_per_step(lstm: Any, x: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
        (h, c), ys = state, []
        for frame, kept in zip(torch.split(x, 1), keep, strict=True):
            y, (h, c) = lstm(frame, (h * kept, c * kept) if option == "reset" else (h * mask, c))
            ys.append(y)
        return torch.cat(ys)

    def cell_per_step(lstm: Any, x: torch.Tensor, state: Sequence[torch.Tensor]) -> torch.Tensor:
        frames = list(x)
        for h, c, weights, held in zip(*state, lstm.all_weights, mask, strict=True):
            for t, kept in enumerate(keep):
                before = (h * kept, c * kept) if option == "reset" else (h * held, c)
                h, c = torch.lstm_cell(frames[t], before, *weights)
                frames[t] = h
        return torch.stack(frames)

    others = [
        contender
        for loop in (module_per_step, cell_per_step)
        for contender in passes.pytorch(problem, mode, "PyTorch loop", loop)
    ]
    if option == "reset":
        subject = passes.fused(problem, mode, reset=reset)
    else:
        subject = passes.fused(problem, mode, dropout=fl.Dropout(recurrent=RATE, seed=SEED))
    case = f"{name}, {option}, {mode}"
    compare(LOOPS, case, subject, others, expected=others[-1].result(), tolerance=1e-4)


@pytest.mark.parametrize("name", ["ptb-small", "ptb-medium", "ptb-large"])
def bench_tokens(compare: Compare, name: str, mode: Mode, text: corpus.Corpus) -> None:
    """On the batch of the training text that has the median number of distinct words."""
    shape = shapes.named(name)
    problem = peers.Problem(shape)
    batches = [batch.inputs for batch in corpus.batches(text.train, shape.batch, shape.steps)][:-2]
    ids = sorted(batches, key=lambda ids: len(np.unique(ids)))[len(batches) // 2]
    table = np.random.default_rng(6).standard_normal(
        (len(text.vocabulary), shape.input), np.float32
    )
    state, out, dy = problem.state.copy(), problem.results()[0], passes.upstream(problem)

    def infer() -> list[Any]:
        x = fl.embedding_dropout(ids, table, p, batch_first=False, seed=SEED, out=problem.x)
        return [fl.fused_lstm(x, problem.packed, state, out=out)]

    def train() -> list[Any]:
        x, embedding_backward = fl.embedding_dropout_vjp(
            ids, table, p, batch_first=False, seed=SEED
        )
        y, backward = fl.fused_lstm_vjp(x, problem.weights, state)
        gradients = backward(dy)
        embedding_backward(gradients.x)
        return [y, *gradients.weights.arrays()]

    p = 0.1 if mode == "training" else 0.0
    separate = Contender("two calls", train if mode == "training" else infer)
    expected = separate.result()
    state = problem.state.copy()
    subject = passes.fused(problem, mode, "Tokens", fl.Tokens(ids, table, p, SEED))
    case = f"{name}, {mode}, {len(np.unique(ids))} distinct of {ids.size}"
    compare(TOKENS, case, subject, [separate], expected=expected, tolerance=1e-4)
