"""The one tester: runs a case on a device and in the reference, and compares every element."""

import os

import numpy as np
from cases import build

import fused_lstm as fl
from fused_lstm import reference
from fused_lstm._arrays import widened


def seeds(device, count, start=0):
    """The seeds of a property test. FUSED_LSTM_TEST_EFFORT multiplies how many there are."""
    effort = device.effort * float(os.environ.get("FUSED_LSTM_TEST_EFFORT", "1"))
    return range(start * 10**6, start * 10**6 + max(1, round(count * effort)))


def assert_close(actual, expected, tolerance, name="result", floor=1.0):
    """No element may be off by more than `tolerance` times the largest, or times `floor`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    bound = tolerance * np.abs(expected).max(initial=floor)
    error = np.abs(actual.astype(np.float64) - expected)
    wrong = ~(error <= bound)
    if wrong.any():
        worst = tuple(map(int, np.unravel_index(np.argmax(error), error.shape)))
        raise AssertionError(
            f"{name}{list(worst)} of {error.shape} is {actual[worst]}, expected {expected[worst]}"
            f" within {bound:.2g}; {wrong.sum()} of {wrong.size} elements are wrong, the first at"
            f" {np.argwhere(wrong)[0].tolist()}"
        )


def assert_same_bits(actual, expected):
    """For two results of `run`."""
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def put_strided(device, array, dtype, rng):
    """The array as a view with gaps, reversed axes or another axis order, among values to avoid."""
    strides = rng.choice([1, 1, 2, -1, -3], array.ndim).tolist()
    axis = int(rng.integers(array.ndim))
    shape = [size * abs(stride) + 1 for size, stride in zip(array.shape, strides, strict=True)]
    shape[axis], shape[-1] = shape[-1], shape[axis]

    def view(base):
        spaced = base.swapaxes(axis, -1)[tuple(slice(None, None, stride) for stride in strides)]
        return spaced[tuple(slice(1, size + 1) for size in array.shape)]

    base = np.full(shape, np.nan if array.dtype.kind == "f" else -99).astype(array.dtype)
    view(base)[...] = array
    return device.put_view(base, dtype, view)


def put(device, case, call=None):
    """The case's arrays on a device, and their values there, rounding included, in NumPy."""
    rng = np.random.default_rng(case.seed)
    placed = []

    def place(array, wide):
        dtype = None
        if array.dtype.kind == "f":
            dtype = widened(case.dtype) if wide else case.dtype
        strided = case.strided and rng.random() < 0.6
        placed.append(
            put_strided(device, array, dtype, rng) if strided else device.put(array, dtype)
        )
        return placed[-1]

    def fetch(array, wide):
        return device.get(placed.pop(0)).astype(array.dtype)

    call = call or build(case)
    return call.map(place), call.map(fetch)


def named_gradients(grads):
    sparse = hasattr(grads.x, "rows")
    arrays = {"x.rows": grads.x.rows, "x.values": grads.x.values} if sparse else {"x": grads.x}
    arrays |= {"state.h": grads.state.h, "state.c": grads.state.c, "static": grads.static}
    arrays |= grads.weights.state_dict()
    return {f"grads.{name}": array for name, array in arrays.items() if array is not None}


def run(module, call, get=np.array, backward=False, pack=None):
    """Every result of a call through `fused_lstm` or its reference, by name, in NumPy."""
    x, weights, state, options, upstream = call
    if backward:
        y, pullback = module.fused_lstm_vjp(x, weights, state, **options)
    else:
        y = module.fused_lstm(x, weights.pack(pack) if pack else weights, state, **options)
    assert y is options.get("out", y)
    results = {"y": y, "cells": options.get("cells")}
    for name, pair in (("state", state), ("final_state", options.get("final_state"))):
        if pair is not None:
            results |= {f"{name}.h": pair[0], f"{name}.c": pair[1]}
    if backward:
        results |= named_gradients(pullback(*upstream))
    return {name: get(array) for name, array in results.items() if array is not None}


def run_on(device, case, backward=False, call=None):
    """Every result of a case on a device."""
    with device.planned(case.plan):
        return run(fl, put(device, case, call)[0], device.get, backward, case.pack)


def check(device, case, backward=False, tolerance=None):
    """Compares the outputs, the states and, with `backward`, all gradients with the reference."""
    try:
        call, rounded = put(device, case)
        with device.selected(), device.planned(case.plan):
            actual = run(fl, call, device.get, backward, case.pack)
        expected = run(reference, rounded, backward=backward)
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            allowed = 0 if array.dtype.kind == "i" else tolerance or device.tolerance(case.dtype)
            assert_close(actual[name], array, allowed, name)
    except Exception as error:
        error.add_note(f"To reproduce: check({device!r}, {case!r}, backward={backward})")
        raise
