"""The output layer and its loss, in NumPy.

Most of a training step is spent here, on an array of [words, vocabulary]. So that array is
allocated once and worked on in place, and whatever can be is done to a smaller one: the bias rides
in the product as a last column, and the division by each row's sum is applied after the products.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from wordlm.corpus import Ids

Floats: TypeAlias = NDArray[np.float32]


class Softmax:
    """`weight` is [vocabulary, hidden + 1], with the bias last. Calls share scratch memory."""

    def __init__(self, weight: Floats) -> None:
        self.weight = weight
        self._gradient = np.empty_like(weight)
        self._scratch = np.empty((0, len(weight)), weight.dtype)
        self._ones = np.ones(len(weight), weight.dtype)

    def logits(self, y: Floats) -> Floats:
        """[words, vocabulary], valid until the next call."""
        return self._logits(_with_ones(y))

    def loss(self, y: Floats, targets: Ids) -> float:
        """The negative log-likelihood of the targets, summed."""
        return self._forward(_with_ones(y), targets.ravel())[0]

    def gradients(self, y: Floats, targets: Ids, scale: float) -> tuple[float, Floats, Floats]:
        """The loss, and `scale` times its gradients for `y` and for `weight`.

        The last is valid until the next call.
        """
        inputs, targets = _with_ones(y), targets.ravel()
        loss, odds, sums = self._forward(inputs, targets)
        odds[np.arange(len(targets)), targets] -= sums  # Now sums * (probabilities - one-hot).
        factors = (scale / sums)[:, None]
        dy = odds @ self.weight[:, :-1]
        dy *= factors
        inputs *= factors
        np.matmul(odds.T, inputs, out=self._gradient)
        return loss, dy.reshape(y.shape), self._gradient

    def _logits(self, inputs: Floats) -> Floats:
        if len(self._scratch) < len(inputs):
            self._scratch = np.empty((len(inputs), len(self.weight)), self.weight.dtype)
        return np.matmul(inputs, self.weight.T, out=self._scratch[: len(inputs)])

    def _forward(self, inputs: Floats, targets: Ids) -> tuple[float, Floats, Floats]:
        """The loss, the probabilities before their division, and each row's divisor."""
        logits = self._logits(inputs)
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(len(targets)), targets]
        odds = np.exp(logits, out=logits)
        sums = odds @ self._ones
        return float(np.sum(np.log(sums) - chosen, dtype=np.float64)), odds, sums


def _with_ones(y: Floats) -> Floats:
    rows = y.reshape(-1, y.shape[-1])
    return np.hstack([rows, np.ones((len(rows), 1), y.dtype)])
