"""An embedding, an LSTM and a softmax: one step of training, perplexity, and sampling."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import fused_lstm as fl
from wordlm.corpus import END_ID, Batch
from wordlm.recipes import Recipe
from wordlm.softmax import Floats, Softmax


class Gradients(NamedTuple):
    table: fl.SparseGradient
    lstm: fl.Weights
    softmax: Floats


@dataclass
class Model:
    table: Floats
    lstm: fl.Weights
    softmax: Softmax

    @classmethod
    def random(cls, vocabulary: int, recipe: Recipe, seed: int) -> "Model":
        rng = np.random.default_rng(seed)
        hidden, scale = recipe.hidden, recipe.scale
        return cls(
            rng.uniform(-scale, scale, (vocabulary, hidden)).astype(np.float32),
            fl.Weights.random(hidden, hidden, recipe.layers, biases=1, scale=scale, seed=rng),
            Softmax(rng.uniform(-scale, scale, (vocabulary, hidden + 1)).astype(np.float32)),
        )

    def gradients(
        self, batch: Batch, state: fl.State, recipe: Recipe, rng: np.random.Generator
    ) -> tuple[float, Gradients]:
        """The summed loss of a batch, and the gradients of its mean over rows. Advances `state`."""
        steps, rows = batch.inputs.shape
        state, seed = _first_rows(state, rows), int(rng.integers(2**63))
        variational = recipe.variational_dropout
        per_step = 0.0 if variational else recipe.dropout
        dropout = fl.Dropout(per_step, input=variational, recurrent=variational, seed=seed)

        def mask(p: float, steps: int) -> Floats:
            draws = rng.random((steps, rows, recipe.hidden), np.float32)
            return np.where(draws < p, np.float32(0), np.float32(1 / (1 - p)))

        if per_step:  # A mask on each element needs the embedded sequence itself.
            x, embedding_backward = fl.embedding_dropout_vjp(
                batch.inputs, self.table, recipe.word_dropout, batch_first=False, seed=seed
            )
            x *= (input_mask := mask(per_step, steps))
        else:
            x = fl.Tokens(batch.inputs, self.table, recipe.word_dropout, seed)
        y, backward = fl.fused_lstm_vjp(x, self.lstm, state, dropout=dropout)

        output_mask = mask(per_step, steps) if per_step else mask(variational, 1)
        y *= output_mask
        loss, dy, dsoftmax = self.softmax.gradients(y, batch.targets, 1 / recipe.batch)
        dy *= output_mask

        dx: Any  # Sparse for `Tokens`, dense for an array.
        dx, dlstm, _, _ = backward(dy)
        dtable = embedding_backward(dx * input_mask) if per_step else dx
        return loss, Gradients(dtable, dlstm, dsoftmax)

    def descend(self, gradients: Gradients, rate: float, max_norm: float) -> None:
        """One step of SGD, in place, with the gradient's norm clipped. Overwrites `gradients`."""
        dense = [*gradients.lstm.arrays(), gradients.softmax]
        norm = math.sqrt(sum(np.vdot(array, array) for array in (*dense, gradients.table.values)))
        if not math.isfinite(norm):
            raise FloatingPointError("training has diverged: the gradient is not finite")
        step = -rate * max_norm / max(norm, max_norm)
        gradients.table.add_to(self.table, step)
        for array, gradient in zip([*self.lstm.arrays(), self.softmax.weight], dense, strict=True):
            gradient *= step
            array += gradient

    def perplexity(self, batches: Iterable[Batch], format: str = "float32") -> float:
        """Over any number of batches, with a state of its own and the LSTM packed in `format`."""
        packed = self.lstm.pack(format)
        state, loss, words = None, 0.0, 0
        for inputs, targets in batches:
            rows = inputs.shape[1]
            state = state or packed.zero_state(rows)
            y = fl.fused_lstm(fl.Tokens(inputs, self.table), packed, _first_rows(state, rows))
            loss += self.softmax.loss(y, targets)
            words += targets.size
        return math.exp(loss / words)

    def sample(self, words: int, rng: np.random.Generator, format: str = "float32") -> list[int]:
        """Generates text, one call for each word."""
        packed = self.lstm.pack(format)
        state, ids = packed.zero_state(1), [END_ID]
        for _ in range(words):
            y = fl.fused_lstm(fl.Tokens([[ids[-1]]], self.table), packed, state)
            logits = self.softmax.logits(y)
            ids.append(int(np.argmax(logits + rng.gumbel(size=logits.shape))))
        return ids[1:]


def _first_rows(state: fl.State, rows: int) -> fl.State:
    """Views, so that a batch with fewer rows still advances the state in place."""
    return fl.State(state.h[:, :rows], state.c[:, :rows])
