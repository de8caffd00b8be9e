"""A careless user: one argument of a valid call is spoiled, at random, at every entry point.

The call must give the reference's result, or raise an error that names the argument and write
nothing. `test_builds.py` runs 10,000 such cases under the sanitizers.
"""

import inspect
import itertools
import re

import numpy as np
import pytest
from cases import ALL_OPTIONS, OPTIONS, Case, build, draw
from devices import Cpu, Device
from tester import assert_close, run, seeds

import fused_lstm as fl
from fused_lstm import _cpu, reference
from fused_lstm._native import CellWeights

REFUSALS = (TypeError, ValueError, IndexError)
JUNK = [
    None, True, -1, 0, 2, 0.5, -0.1, 1.5, np.nan, np.inf, 2**70, 1j, "", "0.5", "all", b"all", [],
    [0.5], (1, 2), {1}, object(), np.float32(0.25), np.int64(1), np.True_, np.zeros(2), np.array(1),
]  # fmt: skip
DTYPES = ["f2", "f4", "f8", "c8", "i1", "i2", "i4", "i8", "u1", "u8", "?", "U3", "O"]
# A change to one of these makes the arguments that must agree with it look wrong instead.
DEFINES_SIZES = re.compile(
    r"x$|ids|table|weight|bias|peep|static|state\.h|batch_first|output|slots"
)


def misaligned(array):
    buffer = np.zeros(array.nbytes + 1, np.uint8)[1:]
    copy = buffer.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def field_of_a_record(array):
    """Strides that are no multiple of the element's size."""
    records = np.zeros(array.shape, [("value", array.dtype), ("pad", np.uint8)])
    records["value"] = array
    return records["value"]


def resized(array, rng):
    axis = rng.integers(array.ndim)
    shape = list(array.shape)
    shape[axis] = rng.choice([0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]])
    return np.resize(array, shape)


def with_a_wild_element(array, rng):
    if array.size and array.dtype.kind == "i":
        limits = np.iinfo(array.dtype)
        wild = [-1, array.flat[0], array.max() + 1, 1000, limits.min, limits.max]
        array.flat[rng.integers(array.size)] = rng.choice(wild)
    return array


SPOILERS = [
    lambda array, rng: array[None],
    lambda array, rng: array[..., None, None, None, None],
    lambda array, rng: np.asarray(array.sum(axis=0, dtype=array.dtype)),
    lambda array, rng: array.T,
    lambda array, rng: np.asfortranarray(array),
    lambda array, rng: np.flip(array),
    lambda array, rng: np.abs(array).astype(rng.choice(DTYPES)),
    lambda array, rng: array.astype(array.dtype.newbyteorder()),
    lambda array, rng: np.broadcast_to(array, array.shape),
    lambda array, rng: np.lib.stride_tricks.as_strided(array, strides=[0] * array.ndim),
    lambda array, rng: misaligned(array),
    lambda array, rng: field_of_a_record(array),
    lambda array, rng: array.tolist(),
    lambda array, rng: [array.tolist(), 0],
    lambda array, rng: JUNK[rng.integers(len(JUNK))],
    resized,
    resized,
    with_a_wild_element,
    with_a_wild_element,
]


def spoil(arguments, seed):
    """Spoils one of the named arguments, and returns its name."""
    rng = np.random.default_rng(seed)
    arrays = [name for name, value in arguments.items() if isinstance(value, np.ndarray)]
    name = str(rng.choice(arrays if rng.random() < 0.6 else list(arguments)))
    value = arguments[name]
    if name not in arrays:
        junk = JUNK[rng.integers(len(JUNK))]
        arguments[name] = 0 if junk is None and name.endswith("seed") else junk
    elif rng.random() < 0.9:
        arguments[name] = SPOILERS[rng.integers(len(SPOILERS))](value, rng)
    else:
        hosts = [arguments[other] for other in arrays if arguments[other].nbytes >= value.nbytes]
        host = hosts[rng.integers(len(hosts))].reshape(-1).view(np.uint8)[: value.nbytes]
        if value.dtype.kind != "b":
            arguments[name] = host.view(value.dtype).reshape(value.shape)
    return name


def assert_clean_refusal(error, name, arguments, originals):
    names = arguments if DEFINES_SIZES.search(name) else [name]
    words = "|".join(re.split(r"[:/]", each)[-1] for each in names)
    assert re.search(rf"\b({words})\b", str(error)), f"{error!r} does not name {name}"
    # By the time of backward, forward has rightly written its results.
    if not re.match(r"\w+ backward|add_to", str(error)):
        for key, array in arguments.items():
            if isinstance(array, np.ndarray) and array.dtype.kind != "O":
                assert array.tobytes() == originals[key].tobytes(), f"{key} was written"


def trial(make_arguments, invoke, seed, tolerance):
    """Returns whether the spoiled call was refused."""
    arguments, twin = make_arguments(), make_arguments()
    name, _ = spoil(arguments, seed), spoil(twin, seed)
    try:
        try:
            actual = invoke(fl, arguments)
        except REFUSALS as error:
            assert_clean_refusal(error, name, arguments, twin)
            return True
        with np.errstate(all="ignore"):
            expected = invoke(reference, twin)
        assert actual.keys() == expected.keys()
        floats = [a for a in twin.values() if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
        # Another type's bytes, read as floats, can be too wild to compare.
        if all(np.all(np.abs(array) < 1e3) for array in floats):
            for key in expected:
                assert_close(actual[key], expected[key], tolerance, key)
        return False
    except Exception as error:
        error.add_note(f"Seed {seed} spoiled {name}: {arguments[name]!r}")
        raise


def lstm_arguments(case):
    """A call as a flat dictionary. What comes before a colon or a slash only makes a key unique."""

    def clean(array, _):
        return np.nan_to_num(array).astype(
            case.dtype if array.dtype.kind == "f" else array.dtype, "C"
        )

    x, weights, state, options, (dy, dstate, dcells) = build(case).map(clean)
    arguments = {"precision": None} | options
    if isinstance(x, fl.Tokens):
        arguments |= x._replace(ids=x.ids % case.vocabulary)._asdict()
    else:
        arguments["x"] = x
    for index, cell in enumerate(weights.cells):
        arguments |= {f"{index}/{k}": v for k, v in cell._asdict().items() if v is not None}
    if dropout := arguments.pop("dropout", None):
        arguments |= {f"dropout.{key}": value for key, value in dropout._asdict().items()}
    pairs = {"state": state, "final_state": arguments.pop("final_state", None)}
    if case.differentiable:
        pairs["backward:dstate"] = dstate
        arguments |= {"backward:dy": dy, "backward:dcells": dcells}
    for name, pair in pairs.items():
        if pair is not None:
            arguments |= {f"{name}.h": pair[0], f"{name}.c": pair[1]}
    return arguments


def invoke_lstm(case, module, arguments):
    rest = dict(arguments)

    def take(prefix, fields):
        keys = [prefix + field for field in fields]
        return [rest.pop(key, None) for key in keys] if rest.keys() & keys else None

    x = fl.Tokens(*take("", fl.Tokens._fields)) if case.vocabulary else rest.pop("x")
    cells = range(case.layers * case.directions)
    weights = [CellWeights(*take(f"{index}/", CellWeights._fields)) for index in cells]
    if dropout := take("dropout.", fl.Dropout._fields):
        rest["dropout"] = fl.Dropout(*dropout)
    state, final_state, dstate = (
        take(f"{name}.", "hc") for name in ("state", "final_state", "backward:dstate")
    )
    dy, dcells = take("backward:", ["dy", "dcells"]) or (None, None)
    rest["final_state"] = final_state
    if rest.get("out", 0) is None:
        del rest["out"]
    call = x, fl.Weights(weights, case.bidirectional), state, rest, (dy, dstate, dcells)
    return run(module, call, backward=case.differentiable, pack=module is fl and case.pack)


def test_the_lstm():
    device, refused = Cpu(_cpu.instruction_set()), []
    device.widths = (1, 2, 5, 16, 17)
    for seed in seeds(device, 1500):
        case = draw(device, seed, sometimes=OPTIONS, strided=False)
        if seed % 3 == 0:
            case = draw(device, seed, sometimes=ALL_OPTIONS, strided=False, dtype=case.dtype)
            case = case.but(pack=case.dtype if seed % 2 else None)
        with device.planned(case.plan):
            refused.append(
                trial(
                    lambda case=case: lstm_arguments(case),
                    lambda *arguments, case=case: invoke_lstm(case, *arguments),
                    seed,
                    device.tolerance(case.dtype),
                )
            )
    assert 0.3 < np.mean(refused) < 0.9


def invoke_embedding(module, arguments):
    options = dict(arguments)
    dx, table, scale = (options.pop(f"backward:{name}") for name in ("dx", "table", "scale"))
    plain = module.embedding_dropout(**options).copy()
    x, backward = module.embedding_dropout_vjp(**options)
    gradient = backward(dx)
    gradient.add_to(table, scale)
    return {"x": x, "plain": plain, "rows": gradient.rows, "values": gradient.values, "sum": table}


def test_the_embedding():
    def make_arguments():
        rng = np.random.default_rng(0)
        return {
            "ids": rng.integers(0, 6, (3, 4)),
            "table": rng.random((6, 19), np.float32),
            "p": 0.25,
            "batch_first": False,
            "seed": 1,
            "scope": "sequence",
            "padding_idx": 2,
            "out": np.zeros((3, 4, 19), np.float32),
            "backward:dx": rng.random((3, 4, 19), np.float32),
            "backward:table": rng.random((6, 19), np.float32),
            "backward:scale": 0.5,
        }

    refused = [trial(make_arguments, invoke_embedding, seed, 1e-5) for seed in seeds(Device, 500)]
    assert 0.3 < np.mean(refused) < 0.9


WEIGHTS = fl.Weights.random(2, 3)
X = np.ones((1, 1, 2), np.float32)
WHOLE_ARGUMENTS = [
    (fl.Weights.random, {"input_size": 2, "hidden_size": 3}, name)
    for name in inspect.signature(fl.Weights.random).parameters
]
WHOLE_ARGUMENTS += [
    (WEIGHTS.zero_state, {}, "batch"),
    (WEIGHTS.pack, {}, "format"),
    (WEIGHTS.to, {}, "device"),
    (WEIGHTS.to, {}, "dtype"),
    (WEIGHTS.zero_state(1).zero_, {}, "rows"),
    (WEIGHTS.map, {}, "function"),
    (fl.Weights.from_state_dict, {}, "mapping"),
    (fl.Weights.from_state_dict, {"mapping": WEIGHTS.state_dict()}, "prefix"),
    (fl.fused_lstm_vjp(X, WEIGHTS)[1], {"dy": None}, "dstate"),
]
WHOLE_ARGUMENTS += itertools.product(
    [WEIGHTS.save], [{"path": "saved", "prefix": "rnn"}], ["prefix", "extra", "metadata"]
)
WHOLE_ARGUMENTS += itertools.product(
    [fl.fused_lstm, fl.fused_lstm_vjp],
    [{"x": X, "weights": WEIGHTS}],
    ["x", "weights", "state", "final_state", "dropout", "lengths", "mask", "static", "out"],
)


@pytest.mark.parametrize(
    ("function", "valid", "name"),
    WHOLE_ARGUMENTS,
    ids=[f"{function.__name__}-{name}" for function, _, name in WHOLE_ARGUMENTS],
)
def test_junk_for_a_whole_argument(function, valid, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages = []
    for junk in JUNK:
        try:
            function(**valid | {name: junk})
        except REFUSALS as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if name not in message] == []


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        *itertools.product(["lengths", "slots", "ids", "mask", "reset"], [np.ndarray.tolist]),
        *itertools.product(["lengths", "slots", "ids"], ["uint8", "int16", "uint64", ">i4"]),
        *itertools.product(["mask", "reset"], ["uint8", "int64", "float32"]),
        *itertools.product(["lengths", "slots"], [tuple, misaligned]),
        *itertools.product(["table", "static", "state.h", "0/weight_hh"], [np.asfortranarray]),
        ("p", np.float32),
        ("seed", np.uint64),
        ("dropout.step_offset", np.int32),
        ("batch_first", int),
        ("reverse", np.bool_),
    ],
)
def test_ordinary_input_just_works(name, convert):
    case = Case(slots=True, lengths=True, mask=True, reset=True, static=2, vocabulary=9, words=0.25)
    arguments = lstm_arguments(case)
    value = arguments[name]
    arguments[name] = value.astype(convert) if isinstance(convert, str) else convert(value)
    expected = invoke_lstm(case, fl, lstm_arguments(case))
    for key, result in invoke_lstm(case, fl, arguments).items():
        assert_close(result, expected[key], 1e-6, key)


def test_packed_weights_and_onnx_variants_have_no_gradient():
    with pytest.raises(TypeError, match="packed weights are for inference"):
        fl.fused_lstm_vjp(X, WEIGHTS.pack())
    with pytest.raises(ValueError, match="peepholes"):
        fl.fused_lstm_vjp(*build(Case(peepholes=True))[:2])
