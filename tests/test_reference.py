"""The reference itself, against finite differences and against PyTorch."""

import numpy as np
import pytest
from cases import OPTIONS, Case, build, draw
from devices import Device
from peer import run_pytorch
from tester import assert_close, run

import fused_lstm as fl
from fused_lstm import reference


def loss(module, call):
    """The number whose gradient `backward(*call.upstream)` is. NaN marks what is not read."""
    x, weights, state, options, (dy, dstate, dcells) = call
    batch = (x.ids if isinstance(x, fl.Tokens) else x).shape[0 if options["batch_first"] else 1]
    rows = options.get("slots", np.arange(batch))
    final = weights.zero_state(batch + 3 if "slots" in options else batch)
    y = module.fused_lstm(x, weights, state, **options | {"final_state": final})
    pairs = [(y, dy), (options.get("cells"), dcells)]
    pairs += zip((part[:, rows] for part in final), dstate or (None, None), strict=True)
    return sum(np.nansum(result * weight) for result, weight in pairs if weight is not None)


@pytest.mark.parametrize("module", [reference, fl], ids=["reference", "native"])
@pytest.mark.parametrize("seed", range(30))
def test_gradients_match_finite_differences(module, seed):
    case = draw(Device(), seed, sometimes=OPTIONS, state="final_state", padding_idx=None)
    call = build(case)
    x, weights, state, options, upstream = call
    grads = module.fused_lstm_vjp(x, weights, state, **options)[1](*upstream)

    pairs = list(zip(weights.arrays(), grads.weights.arrays(), strict=True))
    for part, gradient in zip(state, grads.state, strict=True):
        scattered = np.zeros_like(part)
        scattered[:, options.get("slots", slice(None))] = gradient
        pairs.append((part, scattered))
    if case.vocabulary:
        pairs.append((x.table, np.zeros_like(x.table)))
        grads.x.add_to(pairs[-1][1])
    else:
        pairs.append((x, grads.x))
    if case.static:
        pairs.append((options["static"], grads.static))

    rng, step = np.random.default_rng(seed), 1e-6
    for array, gradient in pairs:
        direction, before = rng.standard_normal(array.shape), array.copy()
        array[...] = before + step * direction
        above = loss(module, call)
        array[...] = before - step * direction
        below = loss(module, call)
        array[...] = before
        slope = (above - below) / (2 * step)
        assert slope == pytest.approx(np.sum(gradient * direction), rel=1e-6, abs=1e-7), case


@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 4]])
@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(biases=0, batch_first=True),
        Case(layers=3),
        Case(layers=2, bidirectional=True),
        Case(layers=2, bidirectional=True, projection=3, batch_first=True),
    ],
    ids=repr,
)
def test_reference_matches_pytorch(case, lengths):
    call = build(case.but(steps=5, batch=4))
    if lengths:
        call.options["lengths"] = lengths
    expected = run_pytorch(call)
    actual = run(reference, call, backward=True)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], 1e-14, name)
