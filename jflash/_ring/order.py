"""Which tokens each device of a ring holds."""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import auto_axes

from jflash import _checks
from jflash._jax import internals
from jflash._jax.numbers import Numeric, array_module, as_int32

#: How many runs of neighbouring tokens a device holds, by the name of the order.
CHUNKS = {"contiguous": 1, "zigzag": 2}

_Array = TypeVar("_Array", jax.Array, np.ndarray)


class Order(NamedTuple):
    """The sequence is cut into `shards * chunks` equal chunks.

    Device d holds the d-th from the start, and if it has two, then the d-th from the end. If
    `is_swapped`, it holds the 2d-th from the start and the 2d-th from the end, the earlier first.
    """

    shards: int
    chunks: int
    is_swapped: bool = False

    def place(self, device: Numeric, chunk: Numeric) -> Numeric:
        """Where a device's first or second chunk stands among all chunks."""
        if self.is_swapped:
            device = array_module(device).minimum(2 * device, 2 * (self.shards - device) - 1)
        return device + chunk * (2 * (self.shards - device) - 1)

    def share(self, length: Numeric | None, device: jax.Array, count: int) -> jax.Array | None:
        """How many of a device's `count` tokens lie before `length`. They are its first ones."""
        if length is None:
            return None
        size = count // self.chunks
        length = as_int32(length).clip(0)
        starts = (self.place(device, chunk) * size for chunk in range(self.chunks))
        return sum((length - start).clip(0, size) for start in starts)  # type: ignore[return-value]


def to_zigzag(x: _Array, shards: int, axis: int = 1) -> _Array:
    """Reorders tokens for attention with `order="zigzag"` on this many devices.

    Each device's share then holds an early and a late part of the sequence. Apply it to all that
    has a token axis: tokens, positions, segment ids and labels. NumPy arrays stay NumPy arrays,
    and JAX arrays keep their sharding. Under `jax.jit`, that is XLA's choice along Auto axes.

    Examples:
      >>> import jflash, numpy as np
      >>> jflash.to_zigzag(np.arange(8), shards=2, axis=0)
      array([0, 1, 6, 7, 2, 3, 4, 5])
    """
    return _reordered(x, shards, axis, undo=False)


def from_zigzag(x: _Array, shards: int, axis: int = 1) -> _Array:
    """Restores the order that tokens had before `to_zigzag`, given the same arguments."""
    return _reordered(x, shards, axis, undo=True)


def _reordered(x: Any, shards: int, axis: int, undo: bool) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        raise TypeError(f"x must be a JAX or NumPy array, got {type(x).__name__}")
    shards = int(_checks.static_int("shards", shards, 1))
    axis = _checks.static_int("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    if x.shape[axis] % (2 * shards):
        raise ValueError(
            f"axis {axis} of x must be a multiple of 2 * shards, {2 * shards}, got shape {x.shape}"
        )
    order = Order(shards, 2).place(*np.indices((shards, 2))).ravel()
    places = tuple(np.argsort(order) if undo else order)
    take = functools.partial(_take_chunks, places, axis)
    if isinstance(x, np.ndarray):
        return take(x)
    if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:
        return auto_axes(take, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(x)
    if sharding.mesh.auto_axes and not isinstance(x, internals.Tracer):
        return jax.jit(_take_chunks, static_argnums=(0, 1), out_shardings=x.sharding)(
            places, axis, x
        )
    return take(x)


def _take_chunks(places: tuple[int, ...], axis: int, x: Any) -> Any:
    shape = *x.shape[:axis], len(places), x.shape[axis] // len(places), *x.shape[axis + 1 :]
    return array_module(x).take(x.reshape(shape), np.array(places), axis).reshape(x.shape)
