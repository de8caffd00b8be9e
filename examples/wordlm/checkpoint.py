"""A model, its vocabulary and its progress in one safetensors file, replaced atomically."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import fused_lstm as fl
from wordlm.model import Model
from wordlm.softmax import Softmax

_EXTRA = ("embedding.weight", "decoder.weight", "decoder.bias")


class Checkpoint(NamedTuple):
    model: Model
    vocabulary: list[str]
    epochs: int
    """How many are done."""

    def save(self, path: Path) -> None:
        softmax = self.model.softmax.weight
        arrays = (self.model.table, softmax[:, :-1], softmax[:, -1])
        metadata = {"vocabulary": " ".join(self.vocabulary), "epochs": str(self.epochs)}
        extra = dict(zip(_EXTRA, arrays, strict=True))
        self.model.lstm.save(path, "lstm.", extra=extra, metadata=metadata)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        lstm, extra, metadata = fl.Weights.load_checkpoint(path, "lstm.")
        if not {*_EXTRA, "vocabulary", "epochs"} <= {*extra, *metadata}:
            raise ValueError(f"{path} holds an LSTM, but not a language model")
        table, weight, bias = (extra[name] for name in _EXTRA)
        model = Model(table, lstm, Softmax(np.column_stack([weight, bias])))
        return cls(model, metadata["vocabulary"].split(), int(metadata["epochs"]))
