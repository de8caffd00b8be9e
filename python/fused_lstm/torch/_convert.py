"""Swaps the stock modules of an existing model."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fused_lstm.torch._cell import LSTMCell
from fused_lstm.torch._embedding import EmbeddingDropout
from fused_lstm.torch._lstm import LSTM

_FUSED: dict[type, type] = {nn.LSTM: LSTM, nn.LSTMCell: LSTMCell}
_STOCK: dict[type, type] = {LSTM: nn.LSTM, LSTMCell: nn.LSTMCell, EmbeddingDropout: nn.Embedding}

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Makes every `nn.LSTM` and `nn.LSTMCell` of a model fused, in place, and returns the model.

    Each module stays the same object and only changes its class, so parameters, optimisers, hooks,
    parametrisations and references to it carry on. Subclasses of the stock modules are left alone,
    since they may compute something else.
    """
    return _swap(model, _FUSED)


def revert(model: Model) -> Model:
    """Undoes `convert`, for tools that know only the stock modules.

    An `EmbeddingDropout` becomes an `nn.Embedding`, which is the same in evaluation mode.
    """
    return _swap(model, _STOCK)


def _swap(model: Model, classes: dict[type, type]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for module in model.modules():
        new = classes.get(parametrize.type_before_parametrizations(module))
        if new is None:
            continue
        if parametrize.is_parametrized(module):
            # Parametrisations are properties of a class that is made for the one module.
            new = type(type(module).__name__, (new,), dict(vars(type(module))))
        module.__class__ = new
        if isinstance(module, LSTM):
            module._name_weights()
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
    return model
