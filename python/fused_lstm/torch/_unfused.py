"""The same calls in ordinary PyTorch operations, with the kernel's masks.

The kernels have one derivative, in reverse mode. Whatever needs more runs here: second derivatives,
forward mode and the transforms of `torch.func`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fused_lstm._native import CellWeights
from fused_lstm._options import Tokens
from fused_lstm.torch._call import (
    WEIGHTS,
    Call,
    Inputs,
    Results,
    SparseTokens,
    by_cell,
    steps_and_batch,
    swapped,
    timeline,
)
from fused_lstm.torch._masks import Purpose, dropped_units, dropped_words, survivor_scale


def drop_words(x: Tensor, tokens: Tokens, call: Call) -> Tensor:
    """Applies the word-type mask to `x`, the rows that the tokens name."""
    if tokens.p == 0:
        return x
    ids = swapped(tokens.ids, call.batch_first)
    dropped = dropped_words(ids, tokens.p, tokens.seed, tokens.scope, call.slots, call.step_offset)
    return _scaled(x, swapped(dropped, call.batch_first)[..., None], tokens.p)


def embed(tokens: Tokens, call: Call) -> Tensor:
    ids, table = tokens.ids, tokens.table
    active, _ = timeline(call, steps_and_batch(tokens, call.batch_first)[0], ids.device)
    if active is not None:  # Padding may hold any id.
        ids = torch.where(swapped(active, call.batch_first), ids, 0)
    sparse = isinstance(tokens, SparseTokens)
    x = functional.embedding(ids, table, tokens.padding_idx, sparse=sparse)
    return drop_words(x, tokens._replace(ids=ids), call)


def lstm(call: Call, inputs: Inputs) -> Results:
    """With slots, h and c are the gathered rows."""
    if call.clip is not None or call.coupled or inputs[-1] is not None:
        raise ValueError("peepholes, clip and coupled are for inference and have no gradient")
    x, *rest = inputs
    dtype = inputs[WEIGHTS].dtype
    wide = torch.promote_types(dtype, torch.float32)
    with torch.autocast(inputs[WEIGHTS].device.type, enabled=False):
        x = embed(x, call) if isinstance(x, Tokens) else x
        widened = [None if tensor is None else tensor.to(wide) for tensor in (x, *rest)]
        y, h, c, cells = _Walk(call, widened[0]).run(widened)
    return None if y is None else y.to(dtype), h.to(dtype), c, cells


def _scaled(values: Tensor, dropped: Tensor, p: float) -> Tensor:
    return torch.where(dropped, 0, values * survivor_scale(p))


class _Walk:
    """Over the layers, directions and steps of one call."""

    def __init__(self, call: Call, x: Any) -> None:
        self.call, self.device = call, x.device
        self.steps, self.batch = steps_and_batch(x, call.batch_first)
        self.active, self.resets = timeline(call, self.steps, x.device)

    def run(self, inputs: Inputs) -> Results:
        call, (x, static, h, c) = self.call, inputs[:WEIGHTS]
        weights = [CellWeights(*cell) for cell in by_cell(inputs[WEIGHTS:])]
        if h is None:
            gates, output = weights[0].weight_hh.shape
            h, c = (x.new_zeros(len(weights), self.batch, size) for size in (output, gates // 4))
        x = swapped(x, call.batch_first)
        if static is not None:
            x = torch.cat([x, static.expand(self.steps, -1, -1)], 2)
        if self.active is not None:
            x = torch.where(self.active[..., None], x, 0)

        scans = []
        for layer in range(len(weights) // call.directions):
            if layer:
                x = self._drop(x, Purpose.BETWEEN_LAYERS, layer - 1)
            for cell in range(layer * call.directions, (layer + 1) * call.directions):
                scans.append(self._scan(cell, weights[cell], x, h[cell], c[cell]))
            x = torch.cat([scan["all"] for scan in scans[-call.directions :]], 2)

        y = None
        if call.output == "all":
            y = swapped(x, call.batch_first)
        elif call.output == "last":
            y = torch.cat([scan["last"] for scan in scans[-call.directions :]], 1)
        h, c = (torch.stack([scan[name] for scan in scans]) for name in "hc")
        return y, h, c, torch.stack([scan["cells"] for scan in scans], 1) if call.cells else None

    def _scan(self, cell: int, w: CellWeights, x: Tensor, h: Tensor, c: Tensor) -> dict[str, Any]:
        reverse = self.call.reverse != (cell % self.call.directions == 1)
        projected = functional.linear(self._drop(x, Purpose.INPUT, cell), w.weight_ih, w.bias_ih)
        recurrent = self._drop(torch.ones_like(h)[None], Purpose.RECURRENT, cell)[0]
        hold_h = self._held(h, Purpose.ZONEOUT_H, cell)
        hold_c = self._held(c, Purpose.ZONEOUT_C, cell)

        # The empty first entries let a sequence have no steps.
        hs, cs, last = [h[None][:0]], [c[None][:0]], torch.zeros_like(h)
        steps = list(enumerate(projected.unbind()))
        for t, z in reversed(steps) if reverse else steps:
            if not reverse:
                h, c = self._after_reset(t, h), self._after_reset(t, c)
            i, f, g, o = (z + functional.linear(h * recurrent, w.weight_hh, w.bias_hh)).chunk(4, 1)
            new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            new_h = o.sigmoid() * new_c.tanh()
            if w.weight_hr is not None:
                new_h = functional.linear(new_h, w.weight_hr)
            if hold_h is not None and hold_c is not None:
                new_h, new_c = new_h.lerp(h, hold_h[t]), new_c.lerp(c, hold_c[t])
            h, c = self._if_active(t, new_h, h), self._if_active(t, new_c, c)
            last = self._if_active(t, h, last)
            hs.append(self._if_active(t, h, 0)[None])
            cs.append(self._if_active(t, c, 0)[None])
            if reverse:
                h, c = self._after_reset(t, h), self._after_reset(t, c)
        outputs, cells = (torch.cat(parts[::-1] if reverse else parts) for parts in (hs, cs))
        return {"all": outputs, "last": last, "cells": cells, "h": h, "c": c}

    def _if_active(self, t: int, value: Tensor, otherwise: Tensor | int) -> Tensor:
        if self.active is None:
            return value
        return torch.where(self.active[t, :, None], value, otherwise)

    def _after_reset(self, t: int, state: Tensor) -> Tensor:
        return state if self.resets is None else torch.where(self.resets[t, :, None], 0, state)

    def _drop(self, values: Tensor, purpose: Purpose, place: int) -> Tensor:
        p = self.call.rates[purpose.value]
        if p == 0 or not self.call.training:
            return values
        return _scaled(values, self._dropped(p, purpose, place, values.shape[2]), p)

    def _held(self, state: Tensor, purpose: Purpose, cell: int) -> Tensor | None:
        """The share of its previous value that zoneout leaves each unit, at each step."""
        p = self.call.rates[Purpose.ZONEOUT_H.value]
        if p == 0:
            return None
        if not self.call.training:
            return state.new_full((self.steps,), p)
        return self._dropped(p, purpose, cell, state.shape[1]).to(state.dtype)

    def _dropped(self, p: float, purpose: Purpose, place: int, units: int) -> Tensor:
        call = self.call
        streams = torch.arange(self.batch, device=self.device) if call.slots is None else call.slots
        if purpose in (Purpose.INPUT, Purpose.RECURRENT):
            counters = torch.arange(1, device=self.device)
        else:
            counters = torch.arange(self.steps, device=self.device) + call.step_offset
        flags: Tensor = dropped_units(p, call.seed, purpose.value, place, streams, counters, units)
        return flags
