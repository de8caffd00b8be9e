"""The kernel's options as extra arguments, on every path that can run a call."""

import contextlib

import numpy as np
import pytest
import torch
from cases import ALL_OPTIONS, OPTIONS, build, draw
from devices import Device
from tester import assert_close, run
from torch.utils._python_dispatch import TorchDispatchMode
from torch_support import assert_same, loss_of, on_each_device, randn, twins, with_gradients

import fused_lstm as fl
import fused_lstm.torch as flt
from fused_lstm import reference


class Listening(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


PATHS = {
    "eager": contextlib.nullcontext,
    "operator": Listening,
    "unfused": torch.autograd.forward_ad.dual_level,
    "unfused backward": contextlib.nullcontext,
}


def random_case(seed, options):
    sizes = Device()
    sizes.widths = (2, 3, 5)
    case = draw(sizes, seed, sometimes=options, dtype="float64")
    state = "in place" if case.slots else case.state.replace("final_state only", "none")
    return case.but(
        state=state, biases=2 * (seed % 2), projection=min(case.projection, case.hidden - 1)
    )


def through_module(case, place, learns, create_graph=False):
    """A case's results under the names that `tester.run` gives them."""

    def put(array, wide=False):
        return torch.tensor(array, device=place)

    x, weights, state, options, (dy, dstate, dcells) = build(case).map(put)
    module = flt.LSTM(
        weights.input_size, case.hidden, case.layers, bool(case.biases), case.batch_first, 0,
        case.bidirectional, case.projection, place, torch.float64,
    )  # fmt: skip
    module.load_state_dict(weights.state_dict(), strict=not case.peepholes)
    if case.peepholes:
        options["peepholes"] = torch.stack([cell.peepholes for cell in weights.cells])
    del options["batch_first"]
    options.pop("final_state", None)
    options |= {"cells": case.cells, "inplace": case.state == "in place"}
    leaves = {f"grads.{name}": parameter for name, parameter in module.named_parameters()}
    leaves |= {"grads.x": x.table if case.vocabulary else x, "grads.static": options.get("static")}
    if case.state == "final_state":
        leaves |= {"grads.state.h": state.h, "grads.state.c": state.c}
    leaves = {name: t.requires_grad_(learns) for name, t in leaves.items() if t is not None}

    y, (h, c), *cells = module(x, state, **options)
    assert y is options.get("out", y)
    prefix = "state" if case.state == "in place" else "final_state"
    results = {"y": y, f"{prefix}.h": h, f"{prefix}.c": c, "cells": cells[0] if cells else None}
    if case.state == "none":
        del results["final_state.h"], results["final_state.c"]
    given = zip((y, h, c, results["cells"]), (dy, *(dstate or (None, None)), dcells), strict=True)
    pairs = [(t, g) for t, g in given if g is not None and t.requires_grad]
    if pairs:
        outputs, upstream = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, [*leaves.values()], upstream, create_graph=create_graph, materialize_grads=True
        )
        results |= zip(leaves, found, strict=True)
    return {name: t.numpy(force=True) for name, t in results.items() if t is not None}


def check(case, actual, backward):
    call = build(case)
    if case.state == "in place":
        call = call._replace(upstream=(call.upstream[0], None, call.upstream[2]))
    expected = run(reference, call, backward=backward)
    if backward and case.vocabulary:
        expected["grads.x"] = np.zeros_like(call.x.table)
        expected["grads.x"][expected["grads.x.rows"]] = expected["grads.x.values"]
    for name, array in actual.items():
        assert_close(array, expected[name], 1e-12, f"{case}: {name}")


@on_each_device
@pytest.mark.parametrize("path", PATHS)
def test_options_and_gradients_match_the_reference(place, path):
    differentiated = 0
    for seed in range(100):
        case = random_case(seed, [name for name in OPTIONS if name != "out"])
        with PATHS[path]():
            actual = through_module(case, place, True, create_graph=path == "unfused backward")
        check(case, actual, backward=True)
        differentiated += "grads.x" in actual
    assert differentiated > 70


@on_each_device
@pytest.mark.parametrize("path", ["eager", "operator"])
def test_inference_options_match_the_reference(place, path):
    for seed in range(100, 170):
        case = random_case(seed, ALL_OPTIONS)
        with PATHS[path]():
            check(case, through_module(case, place, False), backward=False)


@on_each_device
def test_a_carried_state_gives_truncated_backpropagation(place):
    stock, fused = twins("LSTM", 3, 4, 2, device=place)
    state, carried = fused.zero_state(2), None
    losses, expected = [], []
    for chunk in torch.randn(3, 5, 2, 3, dtype=torch.float64, device=place):
        y, returned = fused(chunk, state, inplace=True)
        assert returned is state
        losses.append(loss_of(y))
        y, carried = stock(chunk, carried)
        carried = tuple(part.detach() for part in carried)
        expected.append(loss_of(y))
    assert_same(state, carried)
    for create_graph in (True, False):  # Every chunk's backward comes after the last overwrite.
        found = [
            torch.autograd.grad(sum(total), [*m.parameters()], None, True, create_graph and own)
            for total, m, own in ((losses, fused, True), (expected, stock, False))
        ]
        assert_same(*found)


@pytest.mark.parametrize("inplace", [False, True])
def test_streaming_without_gradients(inplace):
    for kind, frames in (("LSTM", randn(6, 1, 2, 3)), ("LSTMCell", randn(6, 2, 3))):
        stock, fused = twins(kind, 3, 4)
        state, expected = fused.zero_state(2), None
        for frame in frames:
            with torch.no_grad():
                results = fused(frame, state, **({"inplace": True} if inplace else {}))
                expected = stock(frame, expected)
            assert_same(results, expected)
            carried, expected = (results[1], expected[1]) if kind == "LSTM" else (results, expected)
            assert (carried is state) == inplace
            state = carried
        assert state[0]._version == (6 if inplace else 0)


def test_writes_raise_the_version_counters():
    module, x = flt.LSTM(3, 4), torch.randn(5, 2, 3)
    state, out, scale = module.zero_state(2), torch.zeros(5, 2, 4), torch.ones(4).requires_grad_()
    losses = [(tensor * scale).sum() for tensor in (*state, out)]
    with torch.no_grad():
        module(x, state, inplace=True, out=out)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_masks_may_be_overwritten_before_backward():
    module, x = flt.LSTM(3, 4, dtype=torch.float64), randn(5, 2, 3)
    extras = {"reset": torch.rand(5, 2) < 0.5, "lengths": torch.tensor([4, 2])}
    (expected,) = torch.autograd.grad(loss_of(module(x, **extras)), x)
    loss = loss_of(module(x, **extras))
    for tensor in extras.values():
        tensor.zero_()
    assert_same(torch.autograd.grad(loss, x)[0], expected)


def test_unbatched_and_packed_inputs_take_extras():
    module = flt.LSTM(5, 4, batch_first=True, dtype=torch.float64)
    x, static, reset = randn(3, 6, 3), randn(3, 2), torch.rand(3, 6) < 0.4
    lengths = [3, 6, 5]
    y, (h, c), cells = module(x, static=static, reset=reset, lengths=lengths, cells=True)
    assert_same(
        module(x[2], static=static[2], reset=reset[2], lengths=5, cells=True),
        (y[2], (h[:, 2], c[:, 2]), cells[:, :, 2]),
    )
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    state = module.zero_state(3)
    last, _ = module(packed, state, static=static, reset=reset, output="last", inplace=True)
    assert_same((last, state), (h[0], (h, c)))


def test_cell_extras():
    stock, fused = twins("LSTMCell", 5, 4)
    x, static = randn(3, 3), randn(3, 2)
    state = tuple(torch.randn(2, 6, 4, dtype=torch.float64))
    slots, reset = torch.tensor([4, 0, 2]), torch.tensor([False, True, False])
    rows = [torch.where(reset[:, None], 0, part[slots]) for part in state]
    stepped = stock(torch.cat([x, static], 1), rows)
    expected = [
        part.index_copy(0, slots[:2], new[:2]) for part, new in zip(state, stepped, strict=True)
    ]
    extras = {"slots": slots, "reset": reset, "mask": [1, 1, 0], "static": static}
    assert fused(x, state, inplace=True, **extras) is state
    assert_same(list(state), expected)
    assert_same(fused(x[0], static=static[0]), stock(torch.cat([x[0], static[0]])))
    with pytest.raises(TypeError, match="'lengths'"):
        fused(randn(3, 5), lengths=[1, 1, 1])


def test_extra_dropout_follows_the_mode_and_the_generator():
    module, x = flt.LSTM(3, 8, dtype=torch.float64), randn(5, 2, 3)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(module(x, dropout=fl.Dropout(input=0.3, recurrent=0.3))[0])
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert_same(
        with_gradients(module.eval(), x, dropout=fl.Dropout(input=0.3, recurrent=0.3)),
        with_gradients(module, x),
    )


STATE = torch.zeros(1, 2, 4)
REFUSALS = [
    (ValueError, "needs a state", {"inplace": True, "hx": None}),
    (ValueError, "separate tensors", {"inplace": True, "hx": (STATE, STATE)}),
    (ValueError, "overlap", {"inplace": True, "hx": (STATE, STATE.view(1, 2, 4))}),
    (ValueError, "overlap", {"inplace": True, "hx": (STATE, torch.zeros(4).expand(1, 2, 4))}),
    (RuntimeError, "must not require", {"inplace": True, "hx": (STATE, STATE + randn(1).float())}),
    (ValueError, "needs inplace", {"slots": [0, 1]}),
    (ValueError, "distinct", {"inplace": True, "slots": [1, 1]}),
    (IndexError, "slots", {"inplace": True, "slots": [0, 2]}),
    (ValueError, "lengths", {"inplace": True, "lengths": [1, 6]}),
    (TypeError, "lengths", {"lengths": [1.5, 2]}),
    (TypeError, "lengths must be a tensor", {"lengths": "abc"}),
    (TypeError, "inplace must be True or False", {"inplace": "no"}),
    (ValueError, "mask", {"mask": torch.ones(5, 1)}),
    (ValueError, "output", {"output": "first"}),
    (ValueError, "precision", {"precision": "fast"}),
    (ValueError, "recurrent", {"dropout": fl.Dropout(recurrent=2)}),
    (TypeError, "dropout", {"dropout": 0.5}),
    (TypeError, "cells", {"cells": torch.zeros(5, 1, 2, 4)}),
    (RuntimeError, "out=", {"out": torch.zeros(5, 2, 4)}),
    (ValueError, "no gradient", {"clip": 1.0}),
    (TypeError, "LSTM.*'length'", {"length": [1, 2]}),
]


@pytest.mark.parametrize("path", ["eager", "operator"])
@pytest.mark.parametrize(("error", "message", "extras"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_refusals_leave_the_state_alone(path, error, message, extras):
    module = flt.LSTM(3, 4)
    extras = {"hx": module.zero_state(2)} | extras
    before = [part.clone() for part in extras["hx"] or ()]
    with PATHS[path](), pytest.raises(error, match=message):
        module(torch.ones(5, 2, 3), **extras)
    assert_same(list(extras["hx"] or ()), before)
