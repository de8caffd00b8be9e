"""The same work for inference or for training, by this package or by a function in PyTorch.

Inference gives (y,). Training runs forward and backward, and gives y and the weights' gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

import fused_lstm as fl
from bench.harness import threads
from bench.harness.peers import Floats, Problem, torch_module
from bench.harness.race import Contender

Mode: TypeAlias = Literal["inference", "training"]
MODES: tuple[Mode, ...] = ("inference", "training")


def upstream(problem: Problem) -> Floats:
    """The gradient of y."""
    return np.random.default_rng(3).standard_normal(problem.results()[0].shape, np.float32)


def fused(
    problem: Problem, mode: Mode, name: str = "fused-lstm", x: Any = None, **options: Any
) -> Contender:
    """One call with `options`, on packed weights in inference."""
    x = problem.x if x is None else x
    state = problem.state.copy()
    if mode == "inference":
        packed, out = problem.packed, problem.results()[0]
        return Contender(name, lambda: [fl.fused_lstm(x, packed, state, out=out, **options)])
    dy = upstream(problem)

    def train() -> tuple[Floats, fl.Gradients]:
        y, backward = fl.fused_lstm_vjp(x, problem.weights, state, **options)
        return y, backward(dy)

    return Contender(name, train, read=lambda result: [result[0], *result[1].weights.arrays()])


Forward: TypeAlias = Callable[[torch.nn.LSTM, torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]


def stock(module: torch.nn.LSTM, x: torch.Tensor, state: Any) -> torch.Tensor:
    y: torch.Tensor = module(x, state)[0]
    return y


def pytorch(
    problem: Problem, mode: Mode, name: str = "nn.LSTM", forward: Forward = stock
) -> Iterator[Contender]:
    """`forward(module, x, state)` at each thread count."""
    module, dy = torch_module(problem.weights), torch.from_numpy(upstream(problem))
    x, state = problem.tensors(torch.float32)
    leaves = [x.requires_grad_(), *module.parameters()]

    def call() -> list[torch.Tensor]:
        y = forward(module, x, state)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)[1:]] if mode == "training" else [y]

    def read(tensors: list[torch.Tensor]) -> list[Floats]:
        return [tensor.numpy() for tensor in tensors]

    context = nullcontext if mode == "training" else torch.inference_mode
    for count in threads.CHOICES:
        yield Contender(name, call, f"{forward.__name__}, threads={count}", count, context, read)
