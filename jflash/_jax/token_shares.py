"""What one device runs to share a kernel's work with the devices that hold its other tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._jax.named import Arrays, Axes, NamedKernel, QueryRun
from jflash._jax.numbers import accumulator_dtype

#: An array's axis of tokens and the axis that takes over its sharding, or None if it stays.
Move = tuple[int, int] | None


def exchanged(
    run: Callable[..., Arrays],
    mesh_axes: Axes,
    inputs: Sequence[Move],
    outputs: Sequence[Move],
    *arrays: jax.Array,
) -> Arrays:
    """`run` on all tokens of some heads or batch rows, between two all-to-alls, as in Ulysses."""

    def there(x: jax.Array, move: Move) -> jax.Array:
        return x if move is None else lax.all_to_all(x, mesh_axes, move[1], move[0], tiled=True)

    def back(y: jax.Array, move: Move) -> jax.Array:
        return there(y, move and move[::-1])

    return list(map(back, run(*map(there, arrays, inputs)), outputs))


def in_halves(
    kernel: NamedKernel, mesh: Any, mesh_axes: Axes, gathers: bool, *arrays: jax.Array
) -> Arrays:
    """Runs as many queries as the device holds against all keys. With `gathers` it holds a share.

    Each device swaps the later half of its queries with the device that is as far from the end as
    it is from the start. The positions of any device's queries then have the same mean, which
    balances a causal mask. With four devices:

        queries     0 1 | 2 3 | 4 5 | 6 7
        device      0 3 | 1 2 | 2 1 | 3 0
    """
    assert kernel.for_queries is not None
    last = lax.axis_size(mesh_axes) - 1
    device = lax.axis_index(mesh_axes)
    count = kernel.size("t", arrays)
    kept = count - count // 2
    alignment = math.gcd(count, kept)

    def swapped(x: jax.Array) -> jax.Array:
        # `ppermute` wants the mesh's order. A reversal is the same in any order of the axes.
        in_order = tuple(name for name in mesh.axis_names if name in mesh_axes)
        return lax.ppermute(x, in_order, [(i, last - i) for i in range(last + 1)])

    def halves(x: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
        if (axis := _axis(x, axes, "t", "i")) is not None:
            early, late = lax.split(x, (kept, count - kept), axis)
            return early, swapped(late) if count > 1 else late
        if gathers and (axis := _axis(x, axes, "s")) is not None:
            x = lax.all_gather(x, mesh_axes, axis=axis, tiled=True)
        return x, x

    def joined(output: Axes | int, like: jax.ShapeDtypeStruct, *parts: jax.Array) -> jax.Array:
        axes = kernel.axes(output)
        if (axis := _axis(parts[0], axes, "t", "i")) is not None:
            early, *late = (x.astype(like.dtype) for x in parts)
            return jnp.concatenate([early, *map(swapped, late)], axis)
        first, *rest = (x.astype(accumulator_dtype(x.dtype)) for x in parts)
        total = sum(rest, first)
        if gathers and (axis := _axis(total, axes, "s")) is not None:
            return lax.psum_scatter(total, mesh_axes, scatter_dimension=axis, tiled=True)
        return total

    runs = (
        QueryRun(device * count, kept, alignment),
        QueryRun((last - device) * count + kept, count - kept, alignment),
    )
    # XLA would merge both passes' gathers, and so keep all keys of every layer in between.
    arrays = lax.optimization_barrier(arrays)
    operands = zip(*map(halves, arrays, kernel.inputs), strict=True)
    found = [kernel.for_queries(run, *x) for run, x in zip(runs, operands, strict=True) if run.size]
    return list(map(joined, kernel.outputs, kernel.shapes, *found))


def _axis(x: jax.Array, axes: Axes, *names: str) -> int | None:
    return next((x.ndim - len(axes) + i for i, name in enumerate(axes) if name in names), None)
