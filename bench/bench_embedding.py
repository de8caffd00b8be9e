"""Word-type dropout, against PyTorch masking only the distinct words, and against a copy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from numpy.typing import NDArray

import fused_lstm as fl
from bench.harness import Compare, Contender, Table, threads
from bench.harness.peers import Floats

FORWARD = Table("embedding", "Word-type dropout", mean=8.0, worst=3.0)
TRAINING = Table("embedding-training", "Word-type dropout, its gradient, and the table's update")
COPY = Table("embedding-copy", "The embedding with out= against a copy", worst=2.0, ratio="cost")
RATE = 0.1


@dataclass(frozen=True)
class Words:
    name: str
    ids: NDArray[np.int64]
    table: Floats

    def restored(self, x: Any) -> list[Floats]:
        """Contenders drop different words. Checks that types went whole, and puts them back."""
        x = np.asarray(x)
        gone = ~x.any(axis=-1)
        assert RATE / 4 < gone.mean() < RATE * 3
        for ids, flags in zip(self.ids.T, gone.T, strict=True):
            assert set(ids[flags]).isdisjoint(ids[~flags])
        return [np.where(gone[..., None], self.table[self.ids], x * (1 - RATE))]

    def pytorch(self, table: torch.Tensor) -> Callable[[], torch.Tensor]:
        ids = torch.from_numpy(self.ids)
        offsets = torch.arange(ids.shape[1]) * len(table)  # Each sequence draws on its own.

        def embed() -> torch.Tensor:
            distinct, places = torch.unique(ids + offsets, sorted=False, return_inverse=True)
            scales = torch.empty(len(distinct), 1).bernoulli_(1 - RATE).div_(1 - RATE)
            return torch.nn.functional.embedding(ids, table, sparse=True).mul_(scales[places])

        return embed


@pytest.fixture(
    scope="module",
    params=[
        (*size, vocabulary)
        for size in [(20, 20, 200), (35, 20, 650), (128, 64, 256)]
        for vocabulary in (10_000, 50_000, 500_000)
    ],
    ids=lambda sizes: "{}x{}x{}-of-{}".format(*sizes),
)
def words(request: pytest.FixtureRequest) -> Words:
    """Ids that follow Zipf's law, as words do."""
    steps, batch, features, vocabulary = request.param
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    weights = 1 / (1 + rng.permutation(vocabulary))
    ids = rng.choice(vocabulary, (steps, batch), p=weights / weights.sum())
    name = f"{steps}x{batch}x{features}, {vocabulary:,} words"
    return Words(name, ids, rng.random((vocabulary, features), np.float32))


def bench_forward(compare: Compare, words: Words) -> None:
    ids, table = words.ids, words.table
    call = partial(fl.embedding_dropout, ids, table, RATE, batch_first=False)
    embed = words.pytorch(torch.from_numpy(table))
    others = [
        Contender("PyTorch", embed, f"threads={n}", n, torch.inference_mode, words.restored)
        for n in threads.CHOICES
    ]
    subject = Contender("fused-lstm", call, read=words.restored)
    compare(FORWARD, words.name, subject, others, expected=[table[ids]])


def bench_training(compare: Compare, words: Words) -> None:
    """The step is too small to change a float32, so every call sees the same table."""
    ids, table, step = words.ids, words.table, 1e-20
    dx = np.ones_like(table[ids])
    parameter, upstream = torch.from_numpy(table).requires_grad_(), torch.from_numpy(dx)
    embed = words.pytorch(parameter)

    def fused() -> Any:
        x, backward = fl.embedding_dropout_vjp(ids, table, RATE, batch_first=False)
        backward(dx).add_to(table, step)
        return x

    def pytorch() -> Any:
        x = embed()
        (gradient,) = torch.autograd.grad(x, parameter, upstream)
        parameter.data.add_(gradient, alpha=step)
        return x.detach()

    others = [
        Contender("PyTorch", pytorch, f"threads={n}", n, read=words.restored)
        for n in threads.CHOICES
    ]
    subject = Contender("fused-lstm", fused, read=words.restored)
    compare(TRAINING, words.name, subject, others, expected=[table[ids]])


def bench_copy(compare: Compare, words: Words) -> None:
    source = words.table[words.ids]
    out = np.empty_like(source)
    call = partial(fl.embedding_dropout, words.ids, words.table, RATE, batch_first=False, out=out)
    copy = Contender("np.copyto", partial(np.copyto, out, source))
    compare(COPY, words.name, Contender("fused-lstm", call), [copy])
