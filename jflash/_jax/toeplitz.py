"""Matrices that are constant along their diagonals, and the sums along diagonals.

Element [r, c] of a matrix with R rows lies on diagonal c - r + R - 1. If the matrix is read again
with rows that are one element longer, each row moves left by one more, and diagonals become
columns. So padding and reshaping can do what would otherwise take an index for each element.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

_BAND = 8


def along_diagonals(values: jax.Array, rows: int) -> jax.Array:
    """From [..., rows + columns - 1] to [..., rows, columns]."""
    *batch, count = values.shape
    repeated = jnp.broadcast_to(_padded(values, 0, 1)[..., None, :], (*batch, rows, count + 1))
    flat = repeated.reshape(*batch, rows * (count + 1))[..., : rows * count]
    return flat.reshape(*batch, rows, count)[..., rows - 1 :]


def row_by_row(values: jax.Array, rows: int) -> jax.Array:
    """The same, with a slice for each row. A CPU sums its gradient five times as fast."""
    columns = values.shape[-1] - rows + 1

    def row(start: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(values, start, columns, -1)

    return jax.vmap(row, out_axes=-2)(jnp.arange(rows - 1, -1, -1, dtype=jnp.int32))


def diagonal_sums(matrix: jax.Array) -> jax.Array:
    """From [..., rows, columns] to [..., rows + columns - 1]. `rows` is a multiple of 8."""
    # A GPU adds up aligned slices faster than it reduces skewed rows, so those come first.
    bands = jnp.split(matrix, matrix.shape[-2] // _BAND, -2)
    matrix = lax.optimization_barrier(sum_of_bands(bands, _BAND))
    *batch, rows, columns = matrix.shape
    count = rows + columns - 1
    flat = _padded(matrix, rows - 1, 0).reshape(*batch, rows * count)
    return _padded(flat, 0, rows).reshape(*batch, rows, count + 1)[..., :count].sum(-2)


def sum_of_bands(bands: Sequence[jax.Array], rows: int) -> jax.Array:
    """Adds what stems from bands of so many rows each, where their diagonals meet."""
    moved = (_padded(x, rows * (len(bands) - 1 - i), rows * i) for i, x in enumerate(bands))
    return functools.reduce(jnp.add, moved)


def _padded(x: jax.Array, before: int, after: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])
