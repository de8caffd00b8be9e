"""fused_lstm.onnx against ONNX's conformance cases and ONNX Runtime."""

import importlib
import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

import fused_lstm as fl
import fused_lstm.onnx as fused

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
OUTPUTS = ("Y", "Y_h", "Y_c")

# Importing this module registers its cases. Collecting those of every operator takes a minute.
importlib.import_module("onnx.backend.test.case.node.lstm")
CONFORMANCE = {case.name: case for case in node_cases._NodeTestCases if "lstm" in case.name}


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def draw(seed, dtype="float32"):
    """Inputs and attributes in layout 0, with each optional one present or not."""
    rng = np.random.default_rng(seed)
    steps, batch, size, hidden = (int(n) for n in rng.integers(1, [9, 6, 20, 40]))
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    directions = 1 + (direction == "bidirectional")

    def floats(*shape):
        return rng.uniform(-0.5, 0.5, shape).astype(dtype)

    def some(**choices):
        return {name: value for name, value in choices.items() if rng.random() < 0.5}

    inputs = {
        "X": floats(steps, batch, size) * np.array(4, dtype),
        "W": floats(directions, 4 * hidden, size),
        "R": floats(directions, 4 * hidden, hidden),
    } | some(
        B=floats(directions, 8 * hidden),
        sequence_lens=rng.integers(0, steps + 1, batch, np.int32),
        initial_h=floats(directions, batch, hidden),
        initial_c=floats(directions, batch, hidden),
        P=floats(directions, 3 * hidden),
    )
    attributes = {"direction": direction, "hidden_size": hidden} | some(
        clip=rng.uniform(0.2, 2),
        input_forget=1,
        activations=["Sigmoid", "Tanh", "Tanh"] * directions,
    )
    return inputs, attributes


def described(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


def as_model(graph):
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def model_of(inputs, attributes, constants="", outputs=OUTPUTS):
    names = [name if name in inputs else "" for name in INPUTS]
    node = helper.make_node("LSTM", names, outputs, name="rnn", **attributes)
    graph = helper.make_graph(
        [node],
        "lstm",
        [described(name, array) for name, array in inputs.items() if name not in constants],
        [described(name, inputs["X"]) for name in outputs if name],
        [numpy_helper.from_array(inputs[name], name) for name in constants if name in inputs],
    )
    return as_model(graph)


def fed(inputs):
    return {name: array for name, array in inputs.items() if name not in "WRBP"}


def evaluator(model):
    return ReferenceEvaluator(model, new_ops=[fused.LSTM])


def by_runtime(inputs, attributes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = model_of(inputs, attributes).SerializeToString()
    return onnxruntime.InferenceSession(model, options).run(None, inputs)


def test_the_conformance_cases_were_found():
    assert {"test_lstm_defaults", "test_lstm_with_peepholes", "test_lstm_batchwise"} <= {
        *CONFORMANCE
    }


@pytest.mark.parametrize("name", CONFORMANCE)
def test_conformance(name):
    model = CONFORMANCE[name].model
    session = evaluator(model)
    assert isinstance(session.rt_nodes_[0], fused.LSTM)
    for inputs, expected in CONFORMANCE[name].data_sets:
        feeds = dict(zip(session.input_names, inputs, strict=True))
        assert_close(session.run(None, feeds), expected, 1e-6)


@pytest.mark.parametrize("seed", range(150))
def test_random_nodes_match_onnx_runtime(seed):
    inputs, attributes = draw(seed)
    Y, Y_h, Y_c = by_runtime(inputs, attributes)
    if seed % 2:  # ONNX Runtime has no layout 1.
        attributes["layout"] = 1
        for name in {"X", "initial_h", "initial_c"} & {*inputs}:
            inputs[name] = inputs[name].swapaxes(0, 1).copy()
        Y, Y_h, Y_c = Y.transpose(2, 0, 1, 3), Y_h.swapaxes(0, 1), Y_c.swapaxes(0, 1)
    for array in inputs.values():
        array.flags.writeable = False

    model = model_of(inputs, attributes, "WRBP")
    assert_close(fused.lstm(**inputs, **attributes), (Y, Y_h, Y_c))
    assert_close(evaluator(model).run(None, fed(inputs)), (Y, Y_h, Y_c))
    assert_close(fused.load(model)[0](**fed(inputs)), (Y, Y_h, Y_c))


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("float64", 1e-5), ("float16", 1e-3), ("bfloat16", 1e-2)]
)
def test_other_dtypes(kind, tolerance):
    inputs, attributes = draw(3, kind)
    as_float32 = {k: v if v.dtype == np.int32 else v.astype(np.float32) for k, v in inputs.items()}
    outputs = evaluator(model_of(inputs, attributes, "WRBP")).run(None, fed(inputs))
    assert {output.dtype.name for output in outputs} == {kind}
    widened = [output.astype(np.float32) for output in outputs]
    assert_close(widened, by_runtime(as_float32, attributes), tolerance)


def test_the_evaluator_sees_weights_that_change():
    inputs, attributes = draw(1)
    model = model_of(inputs, attributes, "WRBP")
    session, before = evaluator(model), by_runtime(inputs, attributes)
    for _ in range(2):
        assert_close(session.run(None, fed(inputs)), before)
    overrides = fed(inputs) | {"W": inputs["W"]}
    for _ in range(2):
        inputs["W"] *= -0.5
        assert_close(session.run(None, overrides), by_runtime(inputs, attributes))


@pytest.mark.parametrize(
    ("attribute", "cause"),
    [
        ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "activations .*'Relu'.* not implemented"),
        ({"activations": ["Tanh", "Tanh", "Sigmoid"]}, "activations .* not implemented"),
        ({"activation_alpha": [0.5]}, "'activation_alpha' is not implemented"),
        ({"activation_beta": [0.5]}, "'activation_beta' is not implemented"),
        ({"output_sequence": 1}, "'output_sequence' is not implemented"),
        ({"direction": "backward"}, "direction must be one of"),
        ({"direction": "bidirectional"}, "W has 1 direction"),
        ({"hidden_size": 3}, "hidden_size is 3, but R has 2"),
        ({"layout": 2}, "layout must be 0 or 1"),
    ],
)
def test_attributes_are_refused_by_name(attribute, cause):
    inputs = {"X": np.ones((1, 1, 3)), "W": np.ones((1, 8, 3)), "R": np.ones((1, 8, 2))}
    model = model_of(inputs, attribute, "WR")
    with pytest.raises(ValueError, match=cause):
        evaluator(model).run(None, fed(inputs))
    with pytest.raises(ValueError, match=f"in LSTM node 'rnn': .*{cause}"):
        fused.load(model)


def test_bad_inputs_are_named():
    node, X = fused.Node(np.ones((1, 8, 3)), np.ones((1, 8, 2))), np.ones((4, 2, 3))
    with pytest.raises(TypeError, match="X must be float64 like W, got float32"):
        node(X.astype(np.float32))
    with pytest.raises(ValueError, match="X must have 3 axes"):
        node(X[0])
    with pytest.raises(ValueError, match=r"initial_c must have shape \(1, 2, 2\)"):
        node(X, initial_c=np.ones((2, 1, 2)))
    with pytest.raises((ValueError, IndexError), match="lengths"):
        node(X, np.array([5, 1], np.int32))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folded", [True, False])
def test_load_a_model_that_pytorch_exported(tmp_path, folded):
    module, x = torch.nn.LSTM(3, 5, 2, bidirectional=True), torch.randn(4, 2, 3)
    exported = io.BytesIO()
    torch.onnx.export(module, (x,), exported, dynamo=False, do_constant_folding=folded)
    path = tmp_path / "model.onnx"
    model = onnx.load_from_string(exported.getvalue())
    onnx.save(model, path, save_as_external_data=True, size_threshold=256)

    nodes = fused.load(path)
    weights = fl.Weights([cell for node in nodes for cell in node.weights.cells], True)
    for ours, theirs in zip(weights.arrays(), module.state_dict().values(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert_close([fl.fused_lstm(x.numpy(), weights)], [module(x)[0].detach().numpy()])


def test_load_looks_into_branches_and_functions():
    inputs, attributes = draw(2)
    plain = model_of(inputs, attributes, "WRBP")
    (node,), graph = plain.graph.node, plain.graph
    branch = helper.make_graph([node], "branch", [], graph.output)
    nodes = [
        helper.make_node("If", ["which"], ["a", "b", "c"], then_branch=branch, else_branch=branch),
        helper.make_node("Layer", [*inputs], ["d"], domain="local"),
    ]
    model = as_model(helper.make_graph(nodes, "outer", graph.input, [], graph.initializer))
    model.functions.append(
        helper.make_function("local", "Layer", [*inputs], ["Y"], [node], plain.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    loaded = fused.load(model)
    assert len(loaded) == 3
    for each in loaded:
        assert_close(each(**fed(inputs)), by_runtime(inputs, attributes))


def test_load_names_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match="depend on 'R', which is not a constant"):
        fused.load(model_of(*draw(0), "WBP"))
    with pytest.raises(ValueError, match="no LSTM node"):
        fused.load(as_model(helper.make_graph([], "empty", [], [])))
    with pytest.raises(TypeError, match="model must be a path or a ModelProto, got int"):
        fused.load(3)
    path = tmp_path / "cut.onnx"
    path.write_bytes(model_of(*draw(0), "WRBP").SerializeToString()[:-50])
    with pytest.raises(ValueError, match=r"cut\.onnx is damaged, or not an ONNX model"):
        fused.load(path)
