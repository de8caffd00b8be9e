"""Swaps the stock modules of an existing model."""

from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fused_lstm.torch._cell import LSTMCell
from fused_lstm.torch._lstm import LSTM

_FUSED: dict[type, type] = {nn.LSTM: LSTM, nn.LSTMCell: LSTMCell}

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Makes every `nn.LSTM` and `nn.LSTMCell` of a model fused, in place, and returns the model.

    Each module stays the same object and only changes its class, so parameters, optimisers, hooks,
    parametrisations and references to it carry on. Subclasses of the stock modules are left alone,
    since they may compute something else.
    """
    for module in model.modules():
        fused = _FUSED.get(parametrize.type_before_parametrizations(module))
        if fused is None:
            continue
        if parametrize.is_parametrized(module):
            # Parametrisations are properties of a class that is made for the one module.
            fused = type(type(module).__name__, (fused,), dict(vars(type(module))))
        module.__class__ = fused
        if isinstance(module, LSTM):
            module._name_weights()
    return model
