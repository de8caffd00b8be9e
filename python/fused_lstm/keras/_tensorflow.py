"""The kernels on Keras's TensorFlow back end, which reaches them through `tf.numpy_function`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from fused_lstm import _cpu
from fused_lstm._arrays import NUMPY, Array
from fused_lstm._embedding import SparseGradient
from fused_lstm._native import CellWeights, GradientBuffers, Options, Upstream
from fused_lstm._options import Dropout, Output, Scope, Tokens

if TYPE_CHECKING:
    from fused_lstm.keras._backend import Call


def can_run(tensor: Array) -> bool:
    """XLA cannot compile a call into Python."""
    compiling = tf.__internal__.get_enclosing_xla_context() is not None
    return not compiling and not tf.config.get_visible_devices("GPU")


def lstm(
    call: "Call", reverse: bool, output: Output, dropout: Dropout | None, training: bool
) -> tuple[Array | None, Array, Array]:
    floats = [call.x, call.h, call.c]
    floats += [tensor for cell in call.cells for tensor in cell if tensor is not None]
    dtype, directions = call.x.dtype, len(call.cells)
    width = directions * call.cells[0].weight_hh.shape[0]

    def cells(arrays: Sequence[Array]) -> list[CellWeights]:
        each = len(arrays) // directions
        return [
            CellWeights(*arrays[n : n + each]).transposed() for n in range(0, len(arrays), each)
        ]

    def options(mask: Array, seed: Array) -> Options:
        seeded = dropout and dropout._replace(seed=_integer(seed))
        return Options(mask=mask, batch_first=True, reverse=reverse, output=output, dropout=seeded)

    def forward(record: bool, mask: Array, seed: Array, floats: Sequence[Array]) -> list[Array]:
        """Returns h, c, then y if there is one, then the tape if it is recorded."""
        x, h, c, *weights = floats
        final = np.empty_like(h), np.empty_like(c)
        native, tape = (cells(weights), directions), record or None
        results = _cpu.forward(
            x, native, (h, c), final, options(mask, seed), None, None, tape, None
        )
        return [*final, *(result for result in results if result is not None)]

    def backward(
        mask: Array, seed: Array, floats: Sequence[Array], tape: Array, upstream: Sequence[Array]
    ) -> list[Array]:
        if tape is None:
            tape = forward(True, mask, seed, floats)[-1]
        x, _, _, *weights = floats
        dx, dh, dc, *dweights = gradients = [NUMPY.empty(each.shape, each.dtype) for each in floats]
        dy = upstream[2] if output == "all" else None
        _cpu.backward(
            x, (cells(weights), directions), options(mask, seed), tape, Upstream(dy, *upstream[:2]),
            GradientBuffers(dx, cells(dweights), (dh, dc)), None,
        )  # fmt: skip
        return gradients

    shapes = [call.h.shape, call.c.shape] + [(*call.x.shape[:2], width)] * (output == "all")

    @tf.custom_gradient
    def fused(*floats: Array) -> Any:
        specs = [tf.TensorSpec(shape, dtype) for shape in shapes + [None] * training]
        results = _host_call(
            lambda *each: forward(training, *each), specs, call.mask, call.seed, floats
        )
        tape = results.pop() if training else None

        def gradient(*upstream: Array) -> list[Array]:
            specs = [tf.TensorSpec(tensor.shape, dtype) for tensor in floats]
            return _host_call(backward, specs, call.mask, call.seed, floats, tape, upstream)

        return results, gradient

    h, c, *y = fused(*floats)
    return y[0] if y else None, h, c


def embed(ids: Array, table: Array, p: float, seed: Array, scope: Scope) -> Array:
    shape, dtype = tuple(table.shape), table.dtype

    def backward(ids: Array, seed: Array, dx: Array) -> list[Array]:
        tokens = Tokens(ids, np.broadcast_to(dx.dtype.type(0), shape), p, _integer(seed), scope)
        gradient = SparseGradient(tokens, NUMPY)
        _cpu.embed_backward(tokens, True, dx, gradient.buffers, None)
        return [gradient.values, gradient.rows]

    def forward(ids: Array, seed: Array, table: Array) -> list[Array]:
        return [_cpu.embed(Tokens(ids, table, p, _integer(seed), scope), True, None, None)]

    @tf.custom_gradient
    def fused(table: Array) -> Any:
        def gradient(dx: Array) -> Any:
            specs = [tf.TensorSpec((None, shape[1]), dtype), tf.TensorSpec((None,), tf.int64)]
            values, rows = _host_call(backward, specs, ids, seed, dx)
            return tf.IndexedSlices(values, rows, tf.constant(shape, tf.int64))

        spec = tf.TensorSpec((*ids.shape, shape[1]), dtype)
        return _host_call(forward, [spec], ids, seed, table)[0], gradient

    return fused(table)


def _host_call(
    kernel: Callable[..., list[Array]], specs: list[Any], *arguments: Any
) -> list[Array]:
    """Runs `kernel(*arguments)` on NumPy arrays. An argument is a tensor, a sequence or None."""
    leaves = tf.nest.flatten(arguments)
    present = [leaf is not None for leaf in leaves]
    skeleton = tf.nest.map_structure(lambda leaf: 0, arguments)

    def on_arrays(*arrays: np.ndarray) -> list[Array]:
        given = iter(arrays)
        filled = [next(given) if here else None for here in present]
        return kernel(*tf.nest.pack_sequence_as(skeleton, filled))

    tensors = [tf.convert_to_tensor(leaf) for leaf in leaves if leaf is not None]
    results = tf.numpy_function(on_arrays, tensors, [spec.dtype for spec in specs], stateful=False)
    results = tf.nest.flatten(results)
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)


def _integer(seed: np.ndarray) -> int:
    return int(seed[0]) << 32 | int(seed[1])
