"""The drop-in for `nn.LSTMCell`."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from fused_lstm.torch import _arguments, _autograd, _dispatch, _recording, _shortcut
from fused_lstm.torch._arguments import CellExtras, check_supported, check_tensor, checked_state
from fused_lstm.torch._call import C, H, Inputs, Pair

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", None, None)
_EXTRAS = tuple(CellExtras.__annotations__)


class LSTMCell(nn.LSTMCell):
    """`nn.LSTMCell` on the fused kernels."""

    __prepare_scriptable__ = _recording.refuse_scripting

    def zero_state(self, batch: int) -> Pair:
        """An (h, c) of zeros to carry with `inplace=True`. `c` is at least float32."""
        h = next(self.parameters()).new_zeros(batch, self.hidden_size)
        return h, torch.zeros_like(h, dtype=torch.promote_types(h.dtype, torch.float32))

    def forward(
        self, input: Tensor, hx: Sequence[Tensor] | None = None, **extras: Unpack[CellExtras]
    ) -> Any:
        """Returns the next (h, c).

        The extras are those of `LSTM.forward` that make sense for one step, without their axes for
        steps and layers. `precision` overrides PyTorch's switch for matrix products.
        """
        weights = _arguments.weights_of(self, _WEIGHT_NAMES)
        if _shortcut.applies(input, hx, weights, extras):
            results = _shortcut.cell(input, hx, weights, bool(extras))
            if results is not None:
                return results
        if not isinstance(input, Tensor):
            return _recording.as_leaf(self, input, hx, **extras)
        if input.dim() == 2:
            return self._batched(weights, input, hx, extras)
        return self._unbatched(weights, input, hx, extras)

    def _batched(self, weights: list[Any], input: Tensor, hx: Any, extras: Any) -> Any:
        if _recording.wants_stock(extras):
            return self._as_stock_lstm(input, hx, weights)

        weight, hidden, features = weights[0], self.hidden_size, self.input_size
        rows = batch = input.shape[0]
        if extras:
            if (static := extras.get("static")) is not None:
                features -= static.shape[-1]
            if hx is not None and extras.get("slots") is not None:
                rows = hx[0].shape[0]
        check_supported(weight)
        _check_ranks(hx)
        check_tensor("input", input, (batch, features), weight)
        h, c = checked_state(hx, (rows,), hidden, hidden, weight)

        inputs = (input, None, h, c, *weights)
        as_given = weight.itemsize > 2 and not _dispatch.is_autocast(weight)
        if extras or not (as_given and _dispatch.is_eager(input)):
            return self._as_sequence(inputs, hx, extras)
        if _dispatch.needs_gradient(inputs):
            return _autograd.FusedLstmCell.apply(_autograd.STEP, *inputs)  # type: ignore[no-untyped-call]
        return _autograd.step(_autograd.STEP, inputs, False)[:2]

    def _as_sequence(self, inputs: Inputs, hx: Any, extras: Any) -> Any:
        _arguments.check_names(self, extras, _EXTRAS)
        for name in ("mask", "reset", "peepholes"):
            if extras.get(name) is not None:
                extras[name] = _arguments.as_tensor(name, extras[name])[None]
        inplace = extras.get("inplace", False)
        if inplace:
            _arguments.check_carried(inputs[H], inputs[C])
        call, inputs = _arguments.with_extras(
            _autograd.STEP, _autograd.one_step(inputs), self.training, 0.0, output="none", **extras
        )
        _, h, c, _ = _dispatch.lstm(call, inputs, inplace, promotes=True)
        return hx if inplace else (h.squeeze(0), c.squeeze(0))

    def _unbatched(self, weights: list[Any], x: Tensor, hx: Any, extras: Any) -> Any:
        if x.dim() != 1:
            raise ValueError(f"LSTMCell: input must be 1D or 2D, got {x.dim()}D")
        _check_ranks(hx)
        for name in ("slots", "mask", "reset", "static"):
            if extras.get(name) is not None:
                extras[name] = _arguments.as_tensor(name, extras[name])[None]
        as_given = hx is None or extras.get("slots") is not None
        if not as_given and any(part.dim() != 1 for part in hx):
            raise RuntimeError("hx must hold 1D tensors to go with a 1D input")
        given = hx if as_given else [part[None] for part in hx]
        h, c = self._batched(weights, x[None], given, extras)
        return hx if extras.get("inplace") else (h.squeeze(0), c.squeeze(0))

    def _as_stock_lstm(self, x: Tensor, hx: Any, weights: list[Any]) -> Pair:
        """One step of PyTorch's sequence operator, which ONNX has a node for."""
        h, c = [x.new_zeros(x.shape[0], self.hidden_size)] * 2 if hx is None else hx
        given = [weight for weight in weights if weight is not None]
        state = h[None], c[None]
        _, h, c = torch.lstm(x[None], state, given, self.bias, 1, 0.0, self.training, False, False)
        return h.squeeze(0), c.squeeze(0)


def _check_ranks(hx: Any) -> None:
    for part in () if hx is None else hx:
        if isinstance(part, Tensor) and not 1 <= part.dim() <= 2:
            raise ValueError(f"LSTMCell: hx must hold 1D or 2D tensors, got {part.dim()}D")
