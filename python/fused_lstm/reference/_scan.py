"""One direction of one layer, a step at a time, forward and backward."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fused_lstm._arrays import Array
from fused_lstm._native import CellWeights


class _Step(NamedTuple):
    """What backward needs of one step."""

    h_in: Array
    c_before: Array
    i: Array
    f: Array
    g: Array
    o: Array
    tanh_c: Array


def _sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


@dataclass
class Scan:
    weights: CellWeights
    reverse: bool
    active: Array
    """[steps, batch, 1], like `reset`."""
    reset: Array
    recurrent_mask: Array
    """[batch, output]: multiplies h where it enters the gates."""
    hold_h: Array
    """[steps, batch, output]: the share of the previous h that zoneout keeps."""
    hold_c: Array
    clip: float
    coupled: bool

    def order(self) -> range:
        steps = range(len(self.active))
        return steps[::-1] if self.reverse else steps

    def forward(self, x: Array, h: Array, c: Array) -> tuple[Array, Array, Array, Array]:
        """Returns h and c at every step, zero where it is not active, then the final h and c."""
        self._x = x
        self._steps: dict[int, _Step] = {}
        hs, cs = np.zeros((len(x), *h.shape)), np.zeros((len(x), *c.shape))
        for t in self.order():
            if not self.reverse:
                h, c = self._after_reset(t, h, c)
            self._steps[t], new_h, new_c = self._cell(x[t], h * self.recurrent_mask, c)
            new_h = self.hold_h[t] * h + (1 - self.hold_h[t]) * new_h
            new_c = self.hold_c[t] * c + (1 - self.hold_c[t]) * new_c
            h, c = np.where(self.active[t], new_h, h), np.where(self.active[t], new_c, c)
            hs[t], cs[t] = np.where(self.active[t], h, 0), np.where(self.active[t], c, 0)
            if self.reverse:
                h, c = self._after_reset(t, h, c)
        return hs, cs, h, c

    def backward(
        self, dhs: Array, dcs: Array, dh: Array, dc: Array
    ) -> tuple[Array, CellWeights, Array, Array]:
        """From the gradients of forward's results to those of x, the weights, h and c."""
        w = self.weights
        dx = np.zeros_like(self._x)
        dw = [None if array is None else np.zeros_like(array) for array in w]
        dw_ih, dw_hh, db_ih, db_hh, dw_hr, _ = dw
        for t in reversed(self.order()):
            if self.reverse:
                dh, dc = self._after_reset(t, dh, dc)
            active = self.active[t]
            h_in, c_before, i, f, g, o, tanh_c = self._steps[t]
            dh_step, dc_step = np.where(active, dh + dhs[t], 0), np.where(active, dc + dcs[t], 0)
            dnew_h, dnew_c = (1 - self.hold_h[t]) * dh_step, (1 - self.hold_c[t]) * dc_step
            if dw_hr is not None:
                dw_hr += dnew_h.T @ (o * tanh_c)
                dnew_h = dnew_h @ w.weight_hr
            dnew_c += dnew_h * o * (1 - tanh_c**2)
            di, df, dg, do = dnew_c * g, dnew_c * c_before, dnew_c * i, dnew_h * tanh_c
            dz = np.hstack([di * i * (1 - i), df * f * (1 - f), dg * (1 - g**2), do * o * (1 - o)])
            dx[t] = dz @ w.weight_ih
            dw_ih += dz.T @ self._x[t]
            dw_hh += dz.T @ h_in
            for db in (db_ih, db_hh):
                if db is not None:
                    db += dz.sum(axis=0)
            dh_before = self.hold_h[t] * dh_step + (dz @ w.weight_hh) * self.recurrent_mask
            dc_before = self.hold_c[t] * dc_step + dnew_c * f
            dh, dc = np.where(active, dh_before, dh), np.where(active, dc_before, dc)
            if not self.reverse:
                dh, dc = self._after_reset(t, dh, dc)
        return dx, CellWeights(*dw), dh, dc

    def _after_reset(self, t: int, h: Array, c: Array) -> tuple[Array, Array]:
        return np.where(self.reset[t], 0, h), np.where(self.reset[t], 0, c)

    def _cell(self, x: Array, h_in: Array, c_before: Array) -> tuple[_Step, Array, Array]:
        w = self.weights

        def clipped(z: Array) -> Array:
            return np.clip(z, -self.clip, self.clip)

        bias = sum(b for b in (w.bias_ih, w.bias_hh) if b is not None)
        zi, zf, zg, zo = np.split(x @ w.weight_ih.T + h_in @ w.weight_hh.T + bias, 4, axis=1)
        if w.peepholes is not None:
            zi, zf = zi + w.peepholes[0] * c_before, zf + w.peepholes[1] * c_before
        i = _sigmoid(clipped(zi))
        f = 1 - i if self.coupled else _sigmoid(clipped(zf))
        g = np.tanh(clipped(zg))
        c = f * c_before + i * g
        if w.peepholes is not None:
            zo = zo + w.peepholes[2] * c
        o = _sigmoid(clipped(zo))
        h = o * np.tanh(c)
        if w.weight_hr is not None:
            h = h @ w.weight_hr.T
        return _Step(h_in, c_before, i, f, g, o, np.tanh(c)), h, c
