"""The drop-in for `nn.LSTM`."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fused_lstm._native import CellWeights
from fused_lstm._options import Dropout, Tokens
from fused_lstm._state_dict import key_of
from fused_lstm.torch import _arguments, _dispatch, _recording, _shortcut, _unfused
from fused_lstm.torch._arguments import Extras, check_supported, check_tensor, checked_state
from fused_lstm.torch._call import Call, Pair, swapped
from fused_lstm.torch._packed import Padding

_EXTRAS = tuple(Extras.__annotations__)


class LSTM(nn.RNNBase):
    """`nn.LSTM`, with its arguments, parameters and results, on the fused kernels.

    It is a sibling of `nn.LSTM` and not a subclass, since `torch.compile` refuses those.
    """

    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]
    __prepare_scriptable__ = _recording.refuse_scripting

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            "LSTM", input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            proj_size, device, dtype,
        )  # fmt: skip
        self._name_weights()

    def _name_weights(self) -> None:
        """Lists the parameters as the `Inputs` have them."""
        keys = (
            key_of(stem, layer, reverse)
            for layer in range(self.num_layers)
            for reverse in range(2 if self.bidirectional else 1)
            for stem in CellWeights._fields
        )
        self._weight_names = tuple(k if k in self._flat_weights_names else None for k in keys)

    def _init_flat_weights(self) -> None:
        with torch.no_grad():  # A parametrised weight with a history would stop deepcopy.
            super()._init_flat_weights()

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    def zero_state(self, batch: int) -> Pair:
        """An (h, c) of zeros to carry with `inplace=True`. `c` is at least float32."""
        weight = next(self.parameters())
        rows = self.num_layers * (2 if self.bidirectional else 1), batch
        wide = torch.promote_types(weight.dtype, torch.float32)
        h = weight.new_zeros(*rows, self.proj_size or self.hidden_size)
        return h, weight.new_zeros(*rows, self.hidden_size, dtype=wide)

    def forward(
        self,
        input: Tensor | PackedSequence | Tokens,
        hx: Sequence[Tensor] | None = None,
        **extras: Unpack[Extras],
    ) -> Any:
        """Returns `output, (h_n, c_n)` as `nn.LSTM` does.

        Args:
            input: As for `nn.LSTM`, or `Tokens`.
            hx: The initial (h, c).
            inplace: Overwrites `hx` with the final state and returns it. No gradient passes
                through it, which is truncated back-propagation.
            cells: Adds a third result, every cell state: [steps, layers * directions, batch,
                hidden].
            dropout: A `Dropout`. It follows `train()` and `eval()`, and with no seed of its own,
                `torch.manual_seed`.
            precision: "tf32" or "ieee", overriding PyTorch's switch for cuDNN's RNNs.
            peepholes: [layers * directions, 3, hidden], for the i, f and o gates.
            slots, reverse, lengths, mask, reset, static, output, clip, coupled, out: As for
                `fused_lstm.fused_lstm`.
        """
        weights = _arguments.weights_of(self, self._weight_names)
        if _shortcut.applies(input, hx, weights, extras) and not (self.training and self.dropout):
            results = _shortcut.lstm(self, input, hx, weights, bool(extras))
            if results is not None:
                return results
        if isinstance(input, Tokens):
            if not isinstance(input.table, Tensor):
                raise TypeError(f"table must be a tensor, got {type(input.table).__name__}")
            if not isinstance(input.ids, Tensor):
                ids = _arguments.as_tensor("ids", input.ids)
                input = input._replace(ids=ids.to(weights[0].device))
            if input.ids.dim() != 2 or input.table.dim() != 2:
                ranks = f"{input.ids.dim()}D and {input.table.dim()}D"
                raise ValueError(f"Tokens must have 2D ids and a 2D table, got {ranks}")
            if not _recording.wants_stock(extras):
                return self._batched(weights, input, hx, self.batch_first, extras)
            tokens = _arguments.settled_tokens(input, self.training)
            input = _unfused.embed(tokens, Call(batch_first=self.batch_first))
        if _recording.wants_stock(extras):
            return nn.LSTM.forward(self, input, hx)  # type: ignore[call-overload]
        if isinstance(input, PackedSequence):
            return self._packed(weights, input, hx, extras)
        if not isinstance(input, Tensor):
            return _recording.as_leaf(self, input, hx, **extras)
        if input.dim() == 3:
            return self._batched(weights, input, hx, self.batch_first, extras)
        if input.dim() != 2:
            raise ValueError(f"LSTM: input must be 2D or 3D, got {input.dim()}D")
        return self._unbatched(weights, input, hx, extras)

    def _batched(
        self,
        weights: list[Any],
        x: Any,
        hx: Any,
        batch_first: bool,
        extras: Any,
        packed: bool = False,
    ) -> Any:
        weight, directions = weights[0], 2 if self.bidirectional else 1
        check_supported(weight)
        features = self.input_size
        if extras and (static := extras.get("static")) is not None:
            features -= static.shape[-1]
        tokens = isinstance(x, Tokens)
        if tokens:
            first, second = x.ids.shape
            check_tensor("table", x.table, (x.table.shape[0], features), weight)
        else:
            first, second, _ = x.shape
            dtype_error = RuntimeError if packed else ValueError
            check_tensor("input", x, (first, second, features), weight, dtype_error)
        steps, rows = (second, first) if batch_first else (first, second)
        if extras and hx is not None and extras.get("slots") is not None and hx[0].dim() == 3:
            rows = hx[0].shape[1]
        hidden, cells = self.hidden_size, self.num_layers * directions
        h, c = checked_state(hx, (cells, rows), self.proj_size or hidden, hidden, weight)

        call, inputs = Call(directions, batch_first), (x, None, h, c, *weights)
        between_layers = self.dropout if self.num_layers > 1 else 0.0
        if not (extras or tokens):
            if steps == 0:
                raise RuntimeError("input must have at least one step")
            if between_layers and self.training:
                call = _arguments.with_dropout(call, Dropout(between_layers), weight.device)
            y, h, c, _ = _dispatch.lstm(call, inputs)
            return y, (h, c)

        _arguments.check_names(self, extras, _EXTRAS)
        out, inplace = extras.pop("out", None), extras.get("inplace", False)
        call, given = _arguments.with_extras(call, inputs, self.training, between_layers, **extras)
        y, h, c, every_c = _dispatch.lstm(call, given, inplace, out, promotes=packed)
        state = hx if inplace else (h, c)
        return (y, state, every_c) if call.cells else (y, state)

    def _unbatched(self, weights: list[Any], x: Tensor, hx: Any, extras: Any) -> Any:
        """Every argument and result lacks its batch axis."""
        last, out = extras.get("output") == "last", extras.get("out")
        axes = {"slots": 0, "lengths": 0, "static": 0, "mask": 1, "reset": 1, "out": int(not last)}
        for name, axis in axes.items():
            if extras.get(name) is not None:
                extras[name] = _arguments.as_tensor(name, extras[name]).unsqueeze(axis)
        given = hx
        if isinstance(hx, (tuple, list)) and extras.get("slots") is None:
            if any(part.dim() != 2 for part in hx):
                raise RuntimeError("hx must hold 2D tensors to go with a 2D input")
            given = [part.unsqueeze(1) for part in hx]
        y, (h, c), *cells = self._batched(weights, x.unsqueeze(1), given, False, extras)
        if y is not None:
            y = y.squeeze(axes["out"]) if out is None else out
        state = hx if extras.get("inplace") else (h.squeeze(1), c.squeeze(1))
        return y, state, *(every_c.squeeze(2) for every_c in cells)

    def _packed(self, weights: list[Any], packed: PackedSequence, hx: Any, extras: Any) -> Any:
        """The state and the extras are as they would be for the padded batch."""
        for name in ("lengths", "out"):
            if extras.get(name) is not None:
                raise ValueError(f"{name} cannot be used with a PackedSequence")
        if packed.data.dim() != 2:
            raise RuntimeError(f"a PackedSequence must hold 2D data, got {packed.data.dim()}D")
        padding = Padding(packed)
        x = swapped(padding.pad(packed.data), self.batch_first)
        extras["lengths"] = padding.lengths
        y, *rest = self._batched(weights, x, hx, self.batch_first, extras, packed=True)
        if extras.get("output", "all") == "all":
            y = padding.pack(swapped(y, self.batch_first))
        return y, *rest
