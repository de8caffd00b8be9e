"""An LSTM as the ONNX graph that suits the runtimes best: fixed sizes, and a state per layer."""

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

import fused_lstm as fl


def build(weights: fl.Weights, steps: int, batch: int) -> ModelProto:
    """Inputs are x, then h and c of each layer; outputs are y, then h and c of each layer."""
    hidden, directions = weights.hidden_size, weights.directions
    width = directions * hidden
    inputs = [_tensor("y0", steps, batch, weights.input_size)]
    outputs = [_tensor(f"y{weights.num_layers}", steps, batch, width)]
    constants = {"y_shape": np.array([steps, batch, width], np.int64)}
    nodes = []
    for n, arrays in enumerate(fl.layouts.to_onnx(weights)):
        constants |= {f"{name}{n}": arrays[name] for name in "WRB"}
        inputs += [_tensor(f"{part}{n}", directions, batch, hidden) for part in "hc"]
        outputs += [_tensor(f"final_{part}{n}", directions, batch, hidden) for part in "hc"]
        nodes.append(
            helper.make_node(
                "LSTM",
                [f"y{n}", f"W{n}", f"R{n}", f"B{n}", "", f"h{n}", f"c{n}"],
                [y := f"stacked{n}", f"final_h{n}", f"final_c{n}"],
                hidden_size=hidden,
                direction="bidirectional" if directions == 2 else "forward",
            )
        )
        if directions == 2 and batch > 1:  # From [steps, directions, batch, hidden].
            nodes.append(
                helper.make_node("Transpose", [y], [y := f"swapped{n}"], perm=[0, 2, 1, 3])
            )
        nodes.append(helper.make_node("Reshape", [y, "y_shape"], [f"y{n + 1}"]))
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "lstm", inputs, outputs, initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def by_layer(state: fl.State, layers: int) -> list[NDArray[np.float32]]:
    """Views of a state, in the order of the graph's inputs and outputs."""
    pairs = zip(np.split(state.h, layers), np.split(state.c, layers), strict=True)
    return [part for pair in pairs for part in pair]


def _tensor(name: str, *shape: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
