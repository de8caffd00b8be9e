"""The promises of docs/interface.md that the property tests do not already hold every call to."""

import itertools
import sys

import numpy as np
import pytest
import torch
from cases import OPTIONS, Case, build, draw
from processes import execute
from tester import assert_close, assert_same_bits, named_gradients, put, run, run_on, seeds

import fused_lstm as fl
from fused_lstm import _cpu, reference

EVERYTHING = Case(
    steps=5, batch=4, layers=2, bidirectional=True, projection=3, slots=True, lengths=True,
    mask=True, reset=True, static=2, cells=True, out=True, recurrent=0.25, zoneout=0.25,
)  # fmt: skip


class OnlyDLPack:
    """An array of a library that this package has never heard of."""

    def __init__(self, array):
        self.shape, self.dtype = array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("vocabulary", [0, 9])
@pytest.mark.parametrize(
    ("wrap", "kind"),
    [(torch.from_numpy, torch.Tensor), (OnlyDLPack, object)],
    ids=["torch", "other"],
)
def test_other_arrays_go_in_through_dlpack_and_the_same_kind_comes_out(wrap, kind, vocabulary):
    def get(array):
        assert isinstance(array, kind)
        return np.from_dlpack(array)

    case = EVERYTHING.but(vocabulary=vocabulary, out=False)
    actual = run(fl, build(case).map(lambda array, _: wrap(array)), get, backward=True)
    assert_same_bits(actual, run(fl, build(case), backward=True))


@pytest.mark.parametrize(("given", "own"), [("float64", "float32"), ("float32", "float64")])
def test_precision_is_never_changed_silently(device, given, own):
    weights = device.put_weights(fl.Weights.random(2, 3), own)
    with pytest.raises(TypeError, match=f"x must be {own}.* got {given}"):
        fl.fused_lstm(device.put(np.ones((1, 1, 2)), given), weights)


def test_backward_needs_only_x_static_and_the_weights(device):
    for seed in seeds(device, 8):
        case = draw(
            device, seed, always=["out"], sometimes=OPTIONS, state="in place", strided=False
        )
        expected = run_on(device, case, backward=True)
        x, weights, state, options, upstream = put(device, case)[0]
        with device.planned(case.plan):
            _, backward = fl.fused_lstm_vjp(x, weights, state, **options)
            fl.fused_lstm_vjp(x, weights, state, **options)
            names = ("slots", "lengths", "mask", "reset", "cells", "out")
            ids = [x.ids] if case.vocabulary else []
            for array in [*state, *ids, *(options[name] for name in names if name in options)]:
                array[...] = 1
            for _ in range(2):
                grads = named_gradients(backward(*upstream))
                actual = {name: device.get(array) for name, array in grads.items()}
                assert_same_bits(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("vocabulary", [0, 9])
def test_inputs_may_be_read_only_and_no_two_gradients_share_memory(vocabulary):
    def read_only(array, _):
        return np.broadcast_to(array, array.shape)

    call = build(EVERYTHING.but(vocabulary=vocabulary, state="final_state"))
    x, weights, state, options, upstream = call.map(read_only)
    options |= {name: call.options[name] for name in ("final_state", "cells", "out")}
    y, backward = fl.fused_lstm_vjp(x, weights, state, **options)
    first, second = (named_gradients(backward(*upstream)).values() for _ in range(2))
    for a, b in itertools.combinations([*first, *second, y, upstream[0], *upstream[1]], 2):
        assert not np.shares_memory(a, b)


@pytest.mark.parametrize("steps", [1, 40])
def test_edits_to_the_weights_are_seen_by_the_next_call_but_not_by_a_pack(device, steps):
    x, weights, *_ = put(device, Case(steps=steps, batch=4))[0]
    packed = weights.pack()
    before = device.get(fl.fused_lstm(x, packed))
    assert device.get(fl.fused_lstm(x, weights)).all()
    for array in weights.arrays():
        array[...] = 0
    assert not device.get(fl.fused_lstm(x, weights)).any()
    np.testing.assert_array_equal(device.get(fl.fused_lstm(x, packed)), before)


def test_the_same_call_gives_the_same_bits(device):
    for seed in seeds(device, 8):
        case = draw(device, seed, sometimes=OPTIONS)
        assert_same_bits(*(run_on(device, case, backward=True) for _ in range(2)))


@pytest.mark.parametrize("pack", [None, "own", "bfloat16", "int8"])
def test_forward_gives_the_same_bits_however_its_work_is_split(cpu, pack):
    """Its plan follows a measured latency, and so may differ from one run to the next."""
    for seed in seeds(cpu, 8):
        case = draw(cpu, seed, sometimes=OPTIONS)
        case = case.but(hidden=cpu.depths[seed % 6], layers=1) if seed % 8 == 0 else case
        if pack:
            case = (
                case.but(pack=case.dtype) if pack == "own" else case.but(pack=pack, dtype="float32")
            )
        rng, backward = np.random.default_rng(seed), case.differentiable and seed % 3 == 0
        by_the_call = {"pack": seed % 2, "winograd": 1 if seed % 4 > 1 else -1, "runs": seed % 3}
        cases = [case.but(plan=(cpu.draw_plan(rng) or {}) | by_the_call) for _ in range(4)]
        first, *others = (run_on(cpu, each, backward) for each in cases)
        for each, other in zip(cases[1:], others, strict=True):
            for name in (name for name in first if not name.startswith("grads")):
                np.testing.assert_array_equal(other[name], first[name], f"{name} of {each}")


def test_a_fresh_seed_is_drawn_for_each_call_and_reused_by_backward(device):
    """With no bias and no state, an input that is dropped gives 0 and gets no gradient."""
    weights = device.put_weights(fl.Weights.random(1, 1, biases=0, seed=0))
    x, dropout = device.put(np.ones((1, 100, 1), np.float32)), fl.Dropout(input=0.5)
    y, backward = fl.fused_lstm_vjp(x, weights, dropout=dropout)
    np.testing.assert_array_equal(device.get(backward(x).x) == 0, device.get(y) == 0)
    assert not np.array_equal(device.get(y), device.get(fl.fused_lstm(x, weights, dropout=dropout)))


def test_token_input_is_the_two_calls_in_one(device):
    tokens, weights, *_ = put(device, Case(steps=9, batch=3, vocabulary=6, words=0.5))[0]
    x = fl.embedding_dropout(*tokens[:3], batch_first=False, seed=tokens.seed)
    fused, apart = (device.get(fl.fused_lstm(given, weights)) for given in (tokens, x))
    assert_close(fused, apart, device.tolerance("float32"))


@pytest.mark.parametrize("halves", [np.s_[:7, 7:], np.s_[::2, 1::2]], ids=["apart", "interleaved"])
def test_a_state_may_be_two_halves_of_one_array(halves):
    x, weights, *_ = build(Case())
    both, expected = np.zeros((1, 2, 14)), weights.zero_state(2)
    state = [both[..., half] for half in halves]
    fl.fused_lstm(x, weights, expected)
    fl.fused_lstm(x, weights, state)
    np.testing.assert_array_equal(state, expected)


def test_importing_the_package_imports_no_framework():
    modules = execute(sys.executable, "-c", "import fused_lstm.reference, sys; print(*sys.modules)")
    frameworks = {"torch", "jax", "flax", "keras", "tensorflow", "onnx", "cupy", "ml_dtypes"}
    assert not frameworks & set(modules.split())


def test_info_names_the_instruction_set_and_a_variable_forces_one():
    code = "import fused_lstm; print(fused_lstm.info().isa)"
    slowest, fastest = _cpu.instruction_sets()[0], _cpu.instruction_sets()[-1]
    assert execute(sys.executable, "-c", code, FUSED_LSTM_ISA=None).strip() == fastest
    assert execute(sys.executable, "-c", code, FUSED_LSTM_ISA=slowest).strip() == slowest
    with pytest.raises(AssertionError, match=f"ValueError: FUSED_LSTM_ISA.*{slowest}.*mmx"):
        execute(sys.executable, "-c", code, FUSED_LSTM_ISA="mmx")


@pytest.mark.parametrize("corner", [None, (0, 0, 0), (-1, -1, -1)])
def test_a_state_of_zeros_or_all_but_zeros(device, corner):
    """The CPU skips the first recurrent product for the former."""
    weights = fl.Weights.random(3, 17, 2, True, seed=0)
    x, state = np.ones((2, 3, 3), np.float32), weights.zero_state(3)
    state.c[...] = 0.5
    if corner:
        state.h[corner] = 1
    placed = fl.State(*map(device.put, state))
    y = fl.fused_lstm(device.put(x), device.put_weights(weights), placed)
    expected = reference.fused_lstm(x, weights, state)
    assert_close(device.get(y), expected, device.tolerance("float32"))
