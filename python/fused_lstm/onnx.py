"""The ONNX LSTM operator, as a function, for ONNX's reference evaluator, and from model files."""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from fused_lstm._arrays import Array
from fused_lstm._lstm import fused_lstm
from fused_lstm._packed import PackedWeights
from fused_lstm._weights import Weights
from fused_lstm.layouts import from_onnx

__all__ = ["LSTM", "Node", "load", "lstm"]

Outputs: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Y, Y_h and Y_c."""

_ATTRIBUTES = {
    "activations": None,
    "clip": None,
    "direction": "forward",
    "hidden_size": None,
    "input_forget": 0,
    "layout": 0,
}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


class Node:
    """One LSTM node: its weights and attributes. Calling it runs the operator.

    Attributes:
        name: The node's name in its model.
        weights: In our layout. May be replaced by a `pack` of them.
        options: The node's attributes as keywords of `fused_lstm`.
    """

    def __init__(
        self,
        W: Array,
        R: Array,
        B: Array | None = None,
        P: Array | None = None,
        name: str = "",
        **attributes: Any,
    ) -> None:
        weights = from_onnx([{"W": W, "R": R, "B": B, "P": P}])
        self.name = name
        self.options = _options(attributes, weights)
        self._dtype = weights.cells[0].weight_ih.dtype
        # 16-bit models are computed in float32.
        narrow = self._dtype.itemsize == 2
        self.weights: Weights | PackedWeights = weights.to(dtype="float32") if narrow else weights

    def __repr__(self) -> str:
        return f"Node(name={self.name!r}, weights={self.weights}, options={self.options})"

    def __call__(
        self,
        X: np.ndarray,
        sequence_lens: np.ndarray | None = None,
        initial_h: np.ndarray | None = None,
        initial_c: np.ndarray | None = None,
    ) -> Outputs:
        """Returns Y, Y_h and Y_c. The arguments are left as they are."""
        weights, batch_first = self.weights, self.options["batch_first"]
        X = self._checked("X", X)
        directions, batch = weights.directions, X.shape[0 if batch_first else 1]
        leading = (batch, directions) if batch_first else (directions, batch)
        shape, dtype = (*leading, weights.hidden_size), weights.dtype
        h, c = (
            np.zeros(shape, dtype)
            if given is None
            else self._checked(name, given, shape).astype(dtype)
            for name, given in (("initial_h", initial_h), ("initial_c", initial_c))
        )
        state = (h.swapaxes(0, 1), c.swapaxes(0, 1)) if batch_first else (h, c)

        x = X.astype(dtype, copy=False)
        y = fused_lstm(x, weights, state, lengths=sequence_lens, **self.options)
        y = y.reshape(*y.shape[:2], directions, weights.hidden_size)
        if sequence_lens is not None:  # As ONNX Runtime does; the specification is silent.
            for part in state:
                part[:, np.equal(sequence_lens, 0)] = 0
        Y = y if batch_first else y.swapaxes(1, 2)
        if X is x:
            return Y, h, c
        return Y.astype(X.dtype), h.astype(X.dtype), c.astype(X.dtype)

    def _checked(self, name: str, given: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
        array = np.asarray(given)
        if array.dtype != self._dtype:
            raise TypeError(f"{name} must be {self._dtype} like W, got {array.dtype}")
        if array.ndim != 3 or shape not in (None, array.shape):
            wanted = f"shape {shape}" if shape else "3 axes"
            raise ValueError(f"{name} must have {wanted}, got shape {array.shape}")
        return array


def lstm(
    X: np.ndarray,
    W: np.ndarray,
    R: np.ndarray,
    B: np.ndarray | None = None,
    sequence_lens: np.ndarray | None = None,
    initial_h: np.ndarray | None = None,
    initial_c: np.ndarray | None = None,
    P: np.ndarray | None = None,
    **attributes: Any,
) -> Outputs:
    """The operator with its own inputs and attributes. A `Node` converts the weights only once."""
    return Node(W, R, B, P, **attributes)(X, sequence_lens, initial_h, initial_c)


class LSTM(OpRun):
    """The operator for `onnx.reference.ReferenceEvaluator(model, new_ops=[LSTM])`."""

    op_domain = ""
    _kept: tuple[Sequence[Any], dict[str, Any], Node] | None = None

    def _run(
        self,
        X: np.ndarray,
        W: np.ndarray,
        R: np.ndarray,
        B: np.ndarray | None = None,
        sequence_lens: np.ndarray | None = None,
        initial_h: np.ndarray | None = None,
        initial_c: np.ndarray | None = None,
        P: np.ndarray | None = None,
        **attributes: Any,
    ) -> tuple[np.ndarray | None, ...]:
        outputs = self._node((W, R, B, P), attributes)(X, sequence_lens, initial_h, initial_c)
        return outputs[: len(self.onnx_node.output)]

    def _node(self, arrays: Sequence[Any], attributes: dict[str, Any]) -> Node:
        """Weights that nobody can edit, as a model file's initializers, are packed once."""
        if kept := self._kept:
            kept_arrays, kept_attributes, node = kept
            same = all(old is new for old, new in zip(kept_arrays, arrays, strict=True))
            if same and kept_attributes == attributes:
                return node
        node = Node(*arrays, **attributes)
        if isinstance(node.weights, Weights) and all(map(_is_immutable, arrays)):
            node.weights = node.weights.pack()
            self._kept = arrays, attributes, node
        return node


def load(model: str | os.PathLike[str] | onnx.ModelProto) -> list[Node]:
    """The LSTM nodes of a model or model file in order, those of branches and functions included.

    Their weights must be initializers, or be computed from initializers and constants.
    """
    if isinstance(model, str | os.PathLike):
        path = model
        try:
            model = onnx.load(path)
        except DecodeError as error:
            raise ValueError(f"{path} is damaged, or not an ONNX model ({error})") from None
    elif not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model must be a path or a ModelProto, got {type(model).__name__}")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    nodes = []
    for proto, scope in _lstm_protos(model.graph, ChainMap()):
        inputs = dict(zip("XWRB___P", proto.input, strict=False))
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
        try:
            W, R, B, P = (_constant(inputs.get(role, ""), scope, opsets) for role in "WRBP")
            nodes.append(Node(W, R, B, P, proto.name, **attributes))
        except ValueError as error:
            raise ValueError(f"in LSTM node {proto.name or len(nodes)!r}: {error}") from None
    if not nodes:
        raise ValueError("the model has no LSTM node")
    return nodes


def _options(attributes: Mapping[str, Any], weights: Weights) -> dict[str, Any]:
    """Checks a node's attributes against its weights, and restates them for `fused_lstm`."""
    given = {
        name: value for name, value in attributes.items() if np.size(value) and value is not None
    }
    if unknown := sorted(given.keys() - _ATTRIBUTES.keys()):
        raise ValueError(f"the attribute {unknown[0]!r} is not implemented")
    settings = _ATTRIBUTES | given

    direction = _text(settings["direction"])
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction must be one of {tuple(_DIRECTIONS)}, got {direction!r}")
    if _DIRECTIONS[direction] != weights.directions:
        raise ValueError(f"direction is {direction!r}, but W has {weights.directions} direction(s)")
    if settings["hidden_size"] not in (None, weights.hidden_size):
        raise ValueError(f"hidden_size is {given['hidden_size']}, but R has {weights.hidden_size}")
    for name in ("layout", "input_forget"):
        if settings[name] not in (0, 1):
            raise ValueError(f"{name} must be 0 or 1, got {settings[name]!r}")
    if "activations" in given:
        names = [_text(name) for name in given["activations"]]
        plain = ["Sigmoid", "Tanh", "Tanh"] * weights.directions
        if [name.capitalize() for name in names] != plain:
            raise ValueError(f"the activations {names} are not implemented, only {plain}")
    return {
        "batch_first": bool(settings["layout"]),
        "reverse": direction == "reverse",
        "clip": settings["clip"],
        "coupled": bool(settings["input_forget"]),
    }


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _is_immutable(array: Any) -> bool:
    """True for views of a `bytes`. NumPy's read-only flag alone says nothing of other views."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return array is None or isinstance(owner, bytes)


# What defines each name that a graph can see. None marks an input.
_Scope: TypeAlias = ChainMap[str, onnx.TensorProto | onnx.NodeProto | None]


def _lstm_protos(graph: onnx.GraphProto, outer: _Scope) -> Iterator[tuple[onnx.NodeProto, _Scope]]:
    scope = outer.new_child(dict.fromkeys(value.name for value in graph.input))
    scope.update({tensor.name: tensor for tensor in graph.initializer})
    for node in graph.node:
        if node.op_type == "LSTM" and node.domain in ("", "ai.onnx"):
            yield node, scope
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _lstm_protos(attribute.g, scope)
        scope.update(dict.fromkeys(node.output, node))


def _constant(name: str, scope: _Scope, opsets: dict[str, int]) -> Any:
    """Exporters often leave the reordering of the gates in the graph, as slices and joins."""
    if not name:
        return None
    source = scope.get(name)
    if source is None:
        raise ValueError(f"the weights depend on {name!r}, which is not a constant")
    if isinstance(source, onnx.TensorProto):
        return onnx.numpy_helper.to_array(source)
    feeds = {needed: _constant(needed, scope, opsets) for needed in source.input if needed}
    results: Any = ReferenceEvaluator(source, opsets=opsets).run([name], feeds)
    return results[0]
