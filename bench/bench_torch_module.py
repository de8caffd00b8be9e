"""`fused_lstm.torch` against the stock modules, each of which runs at its best thread count."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import fused_lstm as fl
import fused_lstm.torch as flt
from bench.harness import Compare, Contender, Shape, Table, floor, peers, shapes, threads

INFERENCE = Table("torch-inference", "float32 inference through the module", 2.2, 1.15)
TRAINING = Table("torch-training", "float32 forward and backward through the module", 2.2, 1.4)
STREAMING = Table("torch-training-streams", "The same, on shapes made for inference", worst=1.0)
WHOLE_STEP = Table("torch-whole-step", "A whole training step around the module", worst=1.0)
NARROW = Table("torch-bfloat16", "Inference through a bfloat16 module", format="bfloat16")
PACKED = Table("torch-packed", "Forward and backward on a PackedSequence", worst=1.0)
CELL = Table("torch-cell", "One step of LSTMCell", worst=1.0)
FRAME = Table("torch-frame", "One frame of vad-step: at most 10 µs more is the goal", ratio="cost")

Work = Callable[[Any], Callable[[], Any]]
"""From a module to the call to time."""


@contextmanager
def _mode(gradients: bool, onednn: bool = True) -> Iterator[None]:
    with torch.inference_mode(not gradients), torch.backends.mkldnn.flags(onednn, allow_tf32=None):
        yield


def _arrays(result: Any) -> list[Any]:
    return [tensor.double().numpy(force=True) for tensor in tree_leaves(result)]


def _contenders(
    stock: nn.Module, work: Work, gradients: bool, short: bool
) -> tuple[Contender, list[Contender]]:
    """A `short` sequence may not repay oneDNN's copy of the weights, so it also runs without."""
    fused = flt.convert(copy.deepcopy(stock))
    subject = Contender("fused-lstm", work(fused), context=partial(_mode, gradients), read=_arrays)
    return subject, [
        Contender(
            "PyTorch",
            work(stock),
            f"{'oneDNN' if onednn else 'native'}, threads={count}",
            count,
            partial(_mode, gradients, onednn),
            _arrays,
        )
        for count in threads.CHOICES
        for onednn in ((True, False) if short else (True,))
    ]


def bench_inference(compare: Compare, shape: Shape) -> None:
    problem = peers.Problem(shape)
    arguments = problem.tensors(torch.float32)
    stock = peers.torch_module(problem.weights).eval()
    race = _contenders(stock, lambda lstm: partial(lstm, *arguments), False, shape.steps <= 4)
    row = compare(INFERENCE, shape.name, *race, expected=problem.expected, flops=shape.flops)
    row.floor = floor.inference(shape)


def bench_bfloat16(compare: Compare, shape: Shape) -> None:
    problem = peers.Problem(shape)
    arguments = problem.tensors(torch.bfloat16)
    stock = peers.torch_module(problem.weights, torch.bfloat16).eval()
    race = _contenders(stock, lambda lstm: partial(lstm, *arguments), False, shape.steps <= 4)
    compare(NARROW, shape.name, *race, expected=problem.expected, tolerance=0.05)


def _gradients(lstm: nn.Module, x: Tensor, state: Any, dy: Tensor) -> Any:
    return torch.autograd.grad(lstm(x, state)[0], (x, *lstm.parameters()), dy)


def bench_training(compare: Compare, shape: Shape) -> None:
    """The gradients of the input and of every parameter, from a given gradient of the output."""
    problem = peers.Problem(shape)
    dy = torch.randn(shape.steps, shape.batch, shape.directions * shape.hidden)

    def work(lstm: nn.Module, dtype: torch.dtype = torch.float32) -> Callable[[], Any]:
        x, state = problem.tensors(dtype)
        return partial(_gradients, lstm, x.requires_grad_(), state, dy.to(dtype))

    expected = _arrays(work(peers.torch_module(problem.weights, torch.float64), torch.float64)())
    race = _contenders(peers.torch_module(problem.weights), work, True, shape.steps <= 4)
    table = TRAINING if shape.trained else STREAMING
    row = compare(table, shape.name, *race, expected=expected, flops=3 * shape.flops)
    row.floor = floor.training(shape)


class _Classifier(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.directions * shape.hidden
        self.encoder = nn.Sequential(nn.Linear(32, shape.input), nn.ReLU())
        self.lstm = peers.torch_module(shape.weights())
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 64))

    def forward(self, x: Tensor) -> Any:
        return self.head(self.lstm(self.encoder(x))[0])


def bench_whole_step(compare: Compare, shape: Shape) -> None:
    """An encoder, the LSTM, a normalised head, cross-entropy, clipping and SGD.

    The thread count also governs those other operations, so here both sides get their best one.
    """
    x = torch.randn(shape.steps, shape.batch, 32)
    labels = torch.randint(64, (shape.steps * shape.batch,))

    def work(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def step() -> None:
            nn.functional.cross_entropy(model(x).flatten(0, 1), labels).backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    subject, stock = _contenders(_Classifier(shape), work, True, shape.steps <= 4)
    alone = replace(subject, setting="threads=1", threads=1)
    compare(WHOLE_STEP, shape.name, subject, [alone, *stock])


@pytest.mark.shapes(keep=lambda shape: shape.trained and shape.batch > 1 and shape.flops < 5e9)
def bench_packed(compare: Compare, shape: Shape) -> None:
    """Lengths are spread evenly from 1 to the maximum. Large shapes take PyTorch minutes."""
    lengths = torch.linspace(1, shape.steps, shape.batch).long()
    x = pack_padded_sequence(torch.tensor(shape.x()), lengths, enforce_sorted=False)
    x.data.requires_grad_()
    dy = torch.randn(len(x.data), shape.directions * shape.hidden)

    def work(lstm: nn.Module) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(lstm(x)[0].data, (x.data, *lstm.parameters()), dy)

    stock = peers.torch_module(shape.weights())
    expected = _arrays(work(stock)())
    compare(PACKED, shape.name, *_contenders(stock, work, True, False), expected=expected)


@pytest.mark.parametrize("gradients", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 128), (8, 640), (64, 256)])
def bench_cell(compare: Compare, batch: int, hidden: int, gradients: bool) -> None:
    x, h, c, dh = torch.randn(4, batch, hidden)
    state = h.requires_grad_(gradients), c.requires_grad_(gradients)

    def work(cell: nn.Module) -> Callable[[], Any]:
        if not gradients:
            return partial(cell, x, state)
        return lambda: torch.autograd.grad(cell(x, state)[0], (*state, *cell.parameters()), dh)

    stock = nn.LSTMCell(hidden, hidden)
    case = f"batch {batch}, hidden {hidden}, {'training' if gradients else 'inference'}"
    compare(
        CELL, case, *_contenders(stock, work, gradients, False), expected=_arrays(work(stock)())
    )


@pytest.mark.parametrize("way", ["LSTM", "LSTM, inplace", "LSTMCell", "LSTMCell, inplace"])
def bench_frame(compare: Compare, way: str) -> None:
    """Against the cheapest call that `fused_lstm` has: packed weights, NumPy arrays and `out=`."""
    problem = peers.Problem(shapes.named("vad-step"))
    x, state = problem.tensors(torch.float32)
    module: nn.Module = flt.convert(peers.torch_module(problem.weights))
    if way.startswith("LSTMCell"):
        checkpoint = {key.removesuffix("_l0"): value for key, value in module.state_dict().items()}
        module = flt.LSTMCell(problem.shape.input, problem.shape.hidden)
        module.load_state_dict(checkpoint)
        x, state = x[0], (state[0][0], state[1][0])
    extras = {"inplace": True} if way.endswith("inplace") else {}
    call = partial(module.eval(), x, state, **extras)
    subject = Contender("module", call, context=torch.inference_mode)
    unpacked = partial(fl.fused_lstm, problem.x, problem.weights, problem.state.copy())
    compare(FRAME, way, subject, [peers.packed(problem), Contender("not packed", unpacked)])
