"""The passage from traced values to the NumPy views that the kernels take."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fused_lstm._arrays import Array


def host_call(kernel: Callable[[Any, Any], None], results: Any, arguments: Any) -> Any:
    """Stages `kernel(results, arguments)` on XLA's own buffers. Both are pytrees."""
    argument_tree: Any
    result_tree: Any
    leaves, argument_tree = jax.tree.flatten(arguments)
    shapes, result_tree = jax.tree.flatten(results)

    def callback(context: object, outputs: list[Any], *inputs: Any) -> None:
        kernel(
            result_tree.unflatten(map(np.asarray, outputs)),
            argument_tree.unflatten(map(np.asarray, inputs)),
        )

    outputs = buffer_callback(callback, shapes, vmap_method="sequential")(*leaves)
    return result_tree.unflatten(varying_together(outputs, leaves))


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
