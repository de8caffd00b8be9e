"""Weights from and to the layouts of Keras, ONNX, Flax and TensorFlow 1.

PyTorch's layout is our own: see `Weights.from_state_dict` and `Weights.state_dict`. No framework is
imported here. Results are copies: JAX arrays for JAX arrays, traced or not, and otherwise NumPy.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from fused_lstm._arrays import Array, is_jax, on_host
from fused_lstm._native import CellWeights
from fused_lstm._weights import Weights

__all__ = ["from_flax", "from_keras", "from_onnx", "from_tf1", "to_flax", "to_keras", "to_onnx"]

FlaxStyle: TypeAlias = Literal["linen", "nnx", "nnx-optimized"]

_GATES, _ONNX_GATES, _TF1_GATES = "ifgo", "iofg", "igfo"
_PEEPHOLES, _ONNX_PEEPHOLES = "ifo", "iof"


def from_keras(layers: Iterable[Sequence[Array]]) -> Weights:
    """Takes `[layer.get_weights(), ...]` of stacked `LSTM` or `Bidirectional(LSTM)` layers."""
    stack = []
    for layer in layers:
        if not isinstance(layer, list | tuple) or len(layer) not in (2, 3, 4, 6):
            raise ValueError(
                "from_keras takes [layer.get_weights(), ...], with a kernel, a recurrent kernel "
                "and perhaps a bias for each direction of each layer"
            )
        arrays = [_array(array) for array in layer]
        half = len(arrays) // 2
        directions = [arrays] if len(arrays) < 4 else [arrays[:half], arrays[half:]]
        stack.append([_from_kernels(*direction) for direction in directions])
    return _stacked(stack)


def to_keras(weights: Weights) -> list[list[Array]]:
    """For each layer, what `set_weights` takes. Two biases become their sum."""
    return [
        [array for cell in layer for array in _to_kernels(cell) if array is not None]
        for layer in _layers(weights, "Keras", lacks=("weight_hr", "peepholes"))
    ]


def from_onnx(layers: Iterable[Mapping[str, Array]]) -> Weights:
    """Takes the inputs "W", "R" and perhaps "B" and "P" of each of a stack of LSTM nodes."""
    stack = []
    for layer in layers:
        items = layer.items() if isinstance(layer, Mapping) else ()
        given = {name: _array(array) for name, array in items if array is not None}
        if not {"W", "R"} <= set(given) <= {"W", "R", "B", "P"}:
            raise ValueError(
                "from_onnx takes a list with a mapping of 'W', 'R' and perhaps 'B' and 'P' "
                "for each layer"
            )
        directions, _, hidden = _shaped("R", given["R"], "directions", "4 * hidden", "hidden")
        _shaped("R", given["R"], directions, 4 * hidden, hidden)
        _shaped("W", given["W"], directions, 4 * hidden, "input")
        for name, blocks in (("B", 8), ("P", 3)):
            if name in given:
                _shaped(name, given[name], directions, blocks * hidden)
        stack.append(
            [
                _from_onnx_cell(**{name: array[direction] for name, array in given.items()})
                for direction in range(directions)
            ]
        )
    return _stacked(stack)


def to_onnx(weights: Weights) -> list[dict[str, Array]]:
    """For each layer, its node's inputs "W" and "R", and "B" and "P" if the weights have them."""
    nodes = []
    for layer in _layers(weights, "ONNX", lacks=("weight_hr",)):
        cells = [_to_onnx_cell(cell) for cell in layer]
        xp = _xp(cells[0]["W"])
        nodes.append({name: xp.stack([cell[name] for cell in cells]) for name in cells[0]})
    return nodes


def from_flax(cells: Iterable[Mapping[str, Any]], bidirectional: bool = False) -> Weights:
    """Takes the parameters of `LSTMCell`s or `OptimizedLSTMCell`s, of Linen or NNX.

    Args:
        cells: A nested dict for each layer, or for each layer's forward and then backward cell.
        bidirectional: Whether each layer has two cells.
    """
    return Weights(map(_from_flax_cell, cells), bidirectional)


def to_flax(weights: Weights, style: FlaxStyle = "linen") -> list[dict[str, dict[str, Array]]]:
    """The parameters of each cell, in `from_flax`'s order. Flax has exactly one bias.

    Args:
        weights: What to convert.
        style: "linen" for both of Linen's cells, "nnx" for `nnx.LSTMCell`, and "nnx-optimized"
            for `nnx.OptimizedLSTMCell`.
    """
    if style not in _FLAX_NAMES:
        raise ValueError(f"style must be one of {tuple(_FLAX_NAMES)}, got {style!r}")
    inputs, recurrent = _FLAX_NAMES[style]
    trees = []
    for layer in _layers(weights, "Flax", lacks=("weight_hr", "peepholes")):
        for cell in layer:
            kernel, recurrent_kernel, bias = _to_kernels(cell)
            xp = _xp(kernel)
            bias = xp.zeros_like(recurrent_kernel[0]) if bias is None else bias
            tree: dict[str, dict[str, Array]] = {name: {} for name in inputs + recurrent}
            for names, leaf, array in (
                (inputs, "kernel", kernel),
                (recurrent, "kernel", recurrent_kernel),
                (recurrent, "bias", bias),
            ):
                for name, part in zip(names, xp.split(array, len(names), axis=-1), strict=True):
                    tree[name][leaf] = part.copy()
            trees.append(tree)
    return trees


def from_tf1(
    cells: Iterable[tuple[Array, Array]], *, forget_bias: float, bidirectional: bool = False
) -> Weights:
    """Takes the variables of TensorFlow 1's `BasicLSTMCell`, or of a plain `LSTMCell`.

    Args:
        cells: (kernel, bias) for each layer, or for each layer's forward and then backward cell.
        forget_bias: What the cell was constructed with, 1.0 unless its author chose otherwise. It
            has no default here, since checkpoints do not record it.
        bidirectional: Whether each layer has two cells.
    """
    if not isinstance(forget_bias, int | float | np.number):
        raise TypeError(f"forget_bias must be a number, got {forget_bias!r}")
    converted = []
    for cell in cells:
        if not isinstance(cell, list | tuple) or len(cell) != 2:
            raise ValueError("from_tf1 takes a list with a (kernel, bias) pair for each cell")
        kernel, bias = map(_array, cell)
        hidden = _shaped("bias", bias, "4 * hidden")[0] // 4
        _shaped("bias", bias, 4 * hidden)
        inputs = _shaped("kernel", kernel, "input + hidden", 4 * hidden)[0] - hidden
        if inputs < 0:
            raise ValueError(f"kernel must have at least {hidden} rows, got {kernel.shape}")
        weight_ih, weight_hh, bias = (
            _reorder(array, _TF1_GATES, _GATES)
            for array in (kernel[:inputs].T, kernel[inputs:].T, bias)
        )
        offset = np.repeat([forget_bias * (gate == "f") for gate in _GATES], hidden)
        converted.append(CellWeights(weight_ih, weight_hh, bias + offset.astype(bias.dtype)))
    return Weights(converted, bidirectional)


# The sub-modules that hold the input kernel, and those that hold the recurrent kernel and the bias.
_FLAX_NAMES: dict[str, tuple[list[str], list[str]]] = {
    "linen": (["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    "nnx": (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    "nnx-optimized": (["dense_i"], ["dense_h"]),
}


def _from_flax_cell(tree: Mapping[str, Any]) -> CellWeights:
    def joined(names: list[str], leaf: str) -> Array:
        for name in names:
            if not isinstance(tree[name], Mapping) or leaf not in tree[name]:
                raise ValueError(f"{name!r} of a Flax LSTM cell must hold a {leaf!r}")
        parts = [_array(tree[name][leaf]) for name in names]
        return _xp(parts[0]).concatenate(parts, axis=-1)

    if not isinstance(tree, Mapping):
        raise ValueError("from_flax takes a list with the parameters of each cell")
    for inputs, recurrent in _FLAX_NAMES.values():
        if all(name in tree for name in inputs + recurrent):
            return _from_kernels(
                joined(inputs, "kernel"), joined(recurrent, "kernel"), joined(recurrent, "bias")
            )
    raise ValueError(
        f"a Flax LSTM cell has 'ii' to 'ho', or 'dense_i' and 'dense_h': got {[*tree]}"
    )


def _from_onnx_cell(W: Array, R: Array, B: Array = None, P: Array = None) -> CellWeights:
    biases = () if B is None else _xp(B).split(B, 2)
    cell = CellWeights(*(_reorder(array, _ONNX_GATES, _GATES) for array in (W, R, *biases)))
    if P is None:
        return cell
    return cell._replace(peepholes=_reorder(P.reshape(3, -1), _ONNX_PEEPHOLES, _PEEPHOLES))


def _to_onnx_cell(cell: CellWeights) -> dict[str, Array]:
    def reordered(array: Array) -> Array:
        return _reorder(array, _GATES, _ONNX_GATES)

    inputs = {"W": reordered(cell.weight_ih), "R": reordered(cell.weight_hh)}
    if cell.bias_ih is not None:
        xp = _xp(cell.bias_ih)
        second = xp.zeros_like(cell.bias_ih) if cell.bias_hh is None else cell.bias_hh
        inputs["B"] = xp.concatenate([reordered(cell.bias_ih), reordered(second)])
    if cell.peepholes is not None:
        inputs["P"] = _reorder(cell.peepholes, _PEEPHOLES, _ONNX_PEEPHOLES).reshape(-1)
    return inputs


def _from_kernels(kernel: Array, recurrent_kernel: Array, bias: Array = None) -> CellWeights:
    """Keras and Flax keep our gate order, with the gates in the columns."""
    hidden, _ = _shaped("the recurrent kernel", recurrent_kernel, "hidden", "4 * hidden")
    _shaped("the recurrent kernel", recurrent_kernel, hidden, 4 * hidden)
    _shaped("the kernel", kernel, "input", 4 * hidden)
    return CellWeights(
        kernel.T.copy(), recurrent_kernel.T.copy(), None if bias is None else bias.copy()
    )


def _to_kernels(cell: CellWeights) -> tuple[Array, Array, Array | None]:
    bias = None
    if cell.bias_ih is not None:
        bias = cell.bias_ih.copy() if cell.bias_hh is None else cell.bias_ih + cell.bias_hh
    return cell.weight_ih.T.copy(), cell.weight_hh.T.copy(), bias


def _reorder(array: Array, source: str, target: str) -> Array:
    """A row-major copy with the gates' blocks, which lie along the first axis, in another order."""
    size = len(array) // len(source)
    starts = np.array([source.index(gate) * size for gate in target])
    return array.take(np.add.outer(starts, np.arange(size)).ravel(), axis=0)


def _stacked(layers: list[list[CellWeights]]) -> Weights:
    directions = {len(layer) for layer in layers}
    if directions not in ({1}, {2}):
        raise ValueError(
            "there must be at least one layer, and all must have 1 direction or all 2, "
            f"got {[len(layer) for layer in layers]}"
        )
    return Weights((cell for layer in layers for cell in layer), directions == {2})


def _layers(weights: Weights, framework: str, lacks: Sequence[str]) -> list[Sequence[CellWeights]]:
    if not isinstance(weights, Weights):
        raise TypeError(f"weights must be Weights, got {type(weights).__name__}")
    for field in lacks:
        if getattr(weights.cells[0], field) is not None:
            raise ValueError(f"{framework}'s LSTM has no place for {field}")
    cells, directions = weights.map(_array).cells, weights.directions
    return [cells[start : start + directions] for start in range(0, len(cells), directions)]


def _shaped(name: str, array: Array, *shape: int | str) -> tuple[int, ...]:
    """The array's shape, which must match the numbers in `shape`. Words stand for any size."""
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
    return tuple(array.shape)


def _array(array: Array) -> Array:
    return array if is_jax(array) else on_host(array, "each weight")


def _xp(array: Array) -> Any:
    return array.__array_namespace__()
