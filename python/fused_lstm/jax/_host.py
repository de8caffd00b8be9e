"""The two passages from traced values to the kernels, and the types that go through them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback

from fused_lstm import _cpu
from fused_lstm._arrays import Array

_TARGET = "fused_lstm_forward"
jax.ffi.register_ffi_target(_TARGET, _cpu.xla_forward, platform="cpu")


def direct_forward(results: Sequence[Any], operands: Sequence[Array], **attributes: Any) -> Any:
    """Stages the call of csrc/bindings/xla_handler.cpp. None passes as a scalar, both ways."""

    def filled(arrays: Sequence[Any]) -> list[Any]:
        return [np.zeros((), bool) if array is None else array for array in arrays]

    call: Any = jax.ffi.ffi_call(_TARGET, like(filled(results)), vmap_method="sequential")
    outputs = varying_together(call(*varying_together(filled(operands)), **attributes), operands)
    return [None if kind is None else output for kind, output in zip(results, outputs, strict=True)]


def host_call(kernel: Callable[[Any, Any], None], results: Any, arguments: Any) -> Any:
    """Stages `kernel(results, arguments)` on NumPy views of XLA's buffers. Both are pytrees."""
    leaves = jax.tree.leaves(arguments)
    shapes, result_tree = jax.tree.flatten(results)
    tree: Any = jax.tree.structure((results, arguments))

    def callback(context: object, outputs: list[Buffer], *inputs: Buffer) -> None:
        # `np.asarray` would take twice as long, looking for other protocols first.
        kernel(*tree.unflatten(map(Buffer.__array__, (*outputs, *inputs))))

    outputs = buffer_callback(callback, shapes, vmap_method="sequential")(*leaves)
    return jax.tree.unflatten(result_tree, varying_together(outputs, leaves))


def varying_together(tree: Any, others: Any = ()) -> Any:
    """Under `shard_map`, marks each leaf as varying across every mesh axis that any leaf does.

    JAX's own operations do this, and it is what sums the gradient of replicated weights.
    """

    def varying(leaf: Array) -> frozenset[Any]:
        return frozenset(jax.typeof(leaf).mat.varying)

    axes = frozenset().union(*map(varying, jax.tree.leaves((tree, others))))
    return jax.tree.map(
        lambda leaf: jax.lax.pcast(leaf, tuple(axes - varying(leaf)), to="varying"), tree
    )


def like(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)


def widened(array: Array) -> Array:
    """The kernels compute in at least float32."""
    array = jnp.asarray(array)
    return array.astype(jnp.float32) if array.dtype in (jnp.float16, jnp.bfloat16) else array


def indices(value: Any, name: str) -> Array:
    """Any integers as int32 or int64. None stays None."""
    if value is None:
        return None
    array = jnp.asarray(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array if array.dtype == jnp.int32 else array.astype(int)


def words(value: Any, name: str) -> Array:
    """An integer or a key as uint32 [high, low], since JAX has no 64-bit integers by default."""
    if isinstance(value, int | np.integer):
        return np.array(divmod(operator.index(value) % 2**64, 2**32), np.uint32)
    if not hasattr(value, "dtype"):
        raise TypeError(f"{name} must be an integer or a jax.random key, got {value!r}")
    if value.shape == () and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.bits(value, (2,), jnp.uint32)
    if value.shape == (2,) and value.dtype == jnp.uint32:
        return value
    if value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
        return jnp.stack([value >> 31 >> 1, value]).astype(jnp.uint32)
    raise TypeError(f"{name} must be one integer or key, got {value.dtype}{list(value.shape)}")


def integer(words: np.ndarray | None) -> int:
    """The inverse of `words`, as a signed 64-bit number. None is 0."""
    return 0 if words is None else int(words[:1].view(np.int32)[0]) << 32 | int(words[1])
