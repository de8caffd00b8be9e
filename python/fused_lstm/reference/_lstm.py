"""The walk over layers and directions, and every option around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fused_lstm._arrays import Array
from fused_lstm._lstm import Backward, Gradients
from fused_lstm._options import Dropout, Output, Tokens
from fused_lstm._state import State
from fused_lstm._weights import Weights
from fused_lstm.reference import masks
from fused_lstm.reference._embedding import delivered, embed, swapped
from fused_lstm.reference._scan import Scan
from fused_lstm.reference.masks import Purpose


def _float64(array: Array) -> Array:
    return np.array(array, np.float64)


@dataclass
class _Masks:
    """The masks of one call, as factors that broadcast against [steps, batch, units]."""

    dropout: Dropout
    seed: int
    streams: Array
    steps: int

    def variational(self, purpose: Purpose, p: float, cell: int, units: int) -> Array:
        return self._scaled(p, self._dropped(p, purpose, cell, 0, units))

    def between_layers(self, layer: int, units: int) -> Array:
        p = self.dropout.between_layers
        return self._scaled(p, self._dropped_by_step(p, Purpose.BETWEEN_LAYERS, layer, units))

    def zoneout(self, purpose: Purpose, cell: int, units: int) -> Array:
        held = self._dropped_by_step(self.dropout.zoneout, purpose, cell, units)
        return (
            _float64(held)
            if self.dropout.training
            else np.full(held.shape, float(self.dropout.zoneout))
        )

    def _scaled(self, p: float, dropped: Array) -> Array:
        return np.where(dropped, 0, masks.survivor_scale(p)) if self.dropout.training else 1.0

    def _dropped_by_step(self, p: float, purpose: Purpose, place: int, units: int) -> Array:
        counters = masks.step_counters(self.steps, self.dropout.step_offset)
        return self._dropped(p, purpose, place, counters[:, None, None], units)

    def _dropped(self, p: float, purpose: Purpose, place: int, counter: Array, units: int) -> Array:
        streams = self.streams[:, None]
        return masks.dropped(p, self.seed, purpose, place, streams, counter, np.arange(units))


class _Call:
    """One call. Making it runs forward, and keeps what `backward` needs."""

    def __init__(
        self,
        x: Array | Tokens,
        weights: Weights,
        state: Sequence[Array] | None = None,
        *,
        final_state: Sequence[Array] | None = None,
        slots: Array | None = None,
        batch_first: bool = False,
        reverse: bool = False,
        lengths: Array | None = None,
        mask: Array | None = None,
        reset: Array | None = None,
        static: Array | None = None,
        output: Output = "all",
        cells: Array | None = None,
        dropout: Dropout | None = None,
        precision: str | None = None,
        clip: float | None = None,
        coupled: bool = False,
        out: Array | None = None,
    ) -> None:
        if not isinstance(weights, Weights):
            raise TypeError(f"the reference takes plain Weights, got {type(weights).__name__}")
        self.weights = weights = weights.map(_float64)
        self.batch_first, self.output, self.has_static = batch_first, output, static is not None
        dropout = dropout or Dropout()
        given = swapped(x.ids if isinstance(x, Tokens) else x, batch_first)
        steps, batch = given.shape[:2]
        streams = np.arange(batch) if slots is None else np.array(slots, np.int64)
        draws = _Masks(dropout, masks.seed_value(dropout.seed), streams, steps)

        within = np.arange(steps)[:, None] < (np.full(batch, steps) if lengths is None else lengths)
        active = within if mask is None else within & (swapped(mask, batch_first) != 0)
        resets = within & (False if reset is None else swapped(reset, batch_first) != 0)
        self.active = active[..., None]

        self.embed_backward = None
        if isinstance(x, Tokens):
            tokens = x._replace(ids=given, p=x.p if dropout.training else 0.0)
            given, self.embed_backward = embed(tokens, active, streams, dropout.step_offset)
        self.step_features = given.shape[2]
        features = np.zeros((batch, 0)) if static is None else _float64(static)
        repeated = np.broadcast_to(features, (steps, *features.shape))
        inputs = np.where(self.active, np.concatenate([_float64(given), repeated], axis=2), 0)

        output_size = weights.proj_size or weights.hidden_size
        self.scans = [
            Scan(
                cell_weights,
                bool(reverse) != (cell % weights.directions == 1),
                self.active,
                resets[..., None],
                draws.variational(Purpose.RECURRENT, dropout.recurrent, cell, output_size),
                draws.zoneout(Purpose.ZONEOUT_H, cell, output_size),
                draws.zoneout(Purpose.ZONEOUT_C, cell, weights.hidden_size),
                math.inf if clip is None else float(clip),
                coupled,
            )
            for cell, cell_weights in enumerate(weights.cells)
        ]
        self.input_masks = []
        for cell, cell_weights in enumerate(weights.cells):
            below, units = cell // weights.directions - 1, cell_weights.weight_ih.shape[1]
            between = draws.between_layers(below, units) if below >= 0 else 1.0
            variational = draws.variational(Purpose.INPUT, dropout.input, cell, units)
            self.input_masks.append(between * variational)

        h, c = weights.zero_state(batch)
        if state is not None:
            h, c = (_float64(part)[:, streams] for part in state)
        self.cells = np.zeros((steps, *c.shape))
        for layer in self._layers():
            outputs = []
            for cell in layer:
                hs, self.cells[:, cell], h[cell], c[cell] = self.scans[cell].forward(
                    inputs * self.input_masks[cell], h[cell].copy(), c[cell].copy()
                )
                outputs.append(hs)
            inputs = np.concatenate(outputs, axis=2)
        self.sequence = inputs

        if (destination := state if final_state is None else final_state) is not None:
            destination[0][:, streams], destination[1][:, streams] = h, c
        if cells is not None:
            cells[...] = self.cells
        self.y = None
        if output == "all":
            self.y = delivered(swapped(self.sequence, batch_first).copy(), out)
        elif output == "last":
            self.y = delivered(np.where(self._is_last(), self.sequence, 0).sum(axis=0), out)

    def backward(
        self, dy: Array | None, dstate: Sequence[Array] | None = None, dcells: Array | None = None
    ) -> Gradients:
        dsequence = np.zeros_like(self.sequence)
        if dy is not None and self.output == "all":
            dsequence = swapped(_float64(dy), self.batch_first)
        elif dy is not None:
            dsequence = np.where(self._is_last(), _float64(dy), 0)
        dcells = np.zeros_like(self.cells) if dcells is None else _float64(dcells)
        dh, dc = self.weights.zero_state(self.sequence.shape[1])
        for total, given in zip((dh, dc), dstate or (None, None), strict=True):
            if given is not None:
                total += given

        dweights = {}
        for layer in reversed(self._layers()):
            dinputs = []
            for cell, dhs in zip(layer, np.split(dsequence, len(layer), axis=2), strict=True):
                dx, dweights[cell], dh[cell], dc[cell] = self.scans[cell].backward(
                    dhs, dcells[:, cell], dh[cell], dc[cell]
                )
                dinputs.append(dx * self.input_masks[cell])
            dsequence = np.sum(dinputs, axis=0)

        dx, dstatic = np.split(dsequence, [self.step_features], axis=2)
        return Gradients(
            self.embed_backward(dx) if self.embed_backward else swapped(dx, self.batch_first),
            Weights((dweights[cell] for cell in sorted(dweights)), self.weights.bidirectional),
            State(dh, dc),
            dstatic.sum(axis=0) if self.has_static else None,
        )

    def _layers(self) -> list[range]:
        """The cells of each layer."""
        directions = self.weights.directions
        return [range(first, first + directions) for first in range(0, len(self.scans), directions)]

    def _is_last(self) -> Array:
        """Marks, in the top layer's output, each direction's last active step."""
        taken = np.cumsum(self.active, axis=0)
        earliest = self.active & (taken == 1)
        latest = self.active & (taken == self.active.sum(axis=0))
        marks = [earliest if self.scans[cell].reverse else latest for cell in self._layers()[-1]]
        return np.repeat(np.concatenate(marks, axis=2), self.sequence.shape[2] // len(marks), 2)


def fused_lstm(
    x: Array | Tokens, weights: Weights, state: Sequence[Array] | None = None, **options: Any
) -> Array:
    """As `fused_lstm.fused_lstm`, with the same options, for weights that are not packed."""
    return _Call(x, weights, state, **options).y


def fused_lstm_vjp(
    x: Array | Tokens, weights: Weights, state: Sequence[Array] | None = None, **options: Any
) -> tuple[Array, Backward]:
    """As `fused_lstm.fused_lstm_vjp`, with the same options."""
    if options.get("clip") or options.get("coupled") or weights.cells[0].peepholes is not None:
        raise ValueError("peepholes, clip and coupled are for inference and have no gradient")
    call = _Call(x, weights, state, **options)
    return call.y, call.backward
