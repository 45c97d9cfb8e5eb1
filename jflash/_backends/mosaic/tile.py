"""Matrices in shared memory and in a warpgroup's registers.

In registers, a matrix has 64 rows, in the layout of a tensor core's accumulator. Warp w holds rows
16w to 16w + 15. Of each strip of 8 columns, its thread t holds four elements:

    rows     16w + t // 4, and the row 8 below
    columns  2 * (t % 4), and the next
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.mosaic.internals import pl, plgpu
from jflash._jax.numbers import Numeric, ceil_div, round_up

#: A Pallas reference, for which JAX has no public type. `launch` keeps the structure of a kernel's
#: operands, so outside the kernel the same field holds an array, or describes what to allocate.
Ref: TypeAlias = Any

#: The columns of 16-bit numbers that fill one 128-byte line of shared memory.
CHUNK = 64
SWIZZLED = (plgpu.SwizzleTransform(128),)

#: The layout in registers of a matrix with 64 rows.
MMA = plgpu.Layout.WGMMA
#: That of a value for each of its rows.
PER_ROW = MMA.reduce(1)
#: That of a value for each of its columns.
PER_COLUMN = MMA.reduce(0)


def chunk_columns(dtype: DTypeLike) -> int:
    return 2 * CHUNK // jnp.dtype(dtype).itemsize


class Tile(NamedTuple):
    """A matrix in shared memory, stored as chunks of 64 columns: `ref` is [chunks, rows, 64].

    A chunk is one plain TMA box, and has 128 columns if they are of 8 bits. TMA fills with zeros
    what lies outside the array, and drops it when storing, so no length or head size needs a
    padded copy.
    """

    ref: Ref
    columns: int
    transposed: bool = False

    @staticmethod
    def buffer(count: int, rows: int, columns: int, dtype: DTypeLike) -> Ref:
        """The shared memory for `count` tiles."""
        width = chunk_columns(dtype)
        shape = (count, ceil_div(columns, width), rows, width)
        return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=SWIZZLED)

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.ref.shape[1]
        return (self.columns, rows) if self.transposed else (rows, self.columns)

    @property
    def chunks(self) -> int:
        return ceil_div(self.columns, self.ref.shape[2])

    @property
    def T(self) -> "Tile":
        return self._replace(transposed=not self.transposed)

    def part(self, chunk: Numeric, columns: int) -> "Tile":
        """This many columns, from a chunk on. They are filled up to the depth of an instruction."""
        return Tile(self.ref.at[pl.ds(chunk, ceil_div(columns, CHUNK))], round_up(columns, 16))

    def rows_of(self, warpgroup: Numeric) -> "Tile":
        """The 64 rows that belong to a warpgroup."""
        return self._replace(ref=self.ref.at[:, pl.ds(warpgroup * 64, 64)])


def start_read(
    tile: Tile,
    array: Ref,
    batch: Numeric,
    row: Numeric,
    head: Numeric,
    barrier: Ref,
    column: int = 0,
) -> None:
    """Starts to copy one head's tokens, from `row` on. Each chunk arrives once on `barrier`."""
    for c in range(tile.chunks):
        box = box_of(array, batch, pl.ds(row, tile.shape[0]), head, column + c * tile.ref.shape[2])
        plgpu.copy_gmem_to_smem(box, tile.ref.at[c], barrier)


def start_read_of_heads(
    tile: Tile, array: Ref, batch: Numeric, tokens: pl.Slice, heads: pl.Slice, barrier: Ref
) -> None:
    """The same for some tokens of several heads, in the order of `RowTiles`.

    The tile's later rows keep what they held.
    """
    for c in range(tile.chunks):
        rows = tile.ref.at[c, : tokens.size * heads.size].reshape((tokens.size, heads.size, CHUNK))
        plgpu.copy_gmem_to_smem(box_of(array, batch, tokens, heads, c * CHUNK), rows, barrier)


def box_of(array: Ref, batch: Numeric, rows: pl.Slice, head: Numeric, column: Numeric) -> Ref:
    """One chunk of [B, tokens, heads, size], for TMA to copy."""
    # Pallas refuses a static slice that overhangs the array, though TMA takes it. Adding 0 * batch
    # makes the start traced.
    return array.at[batch, rows, head, pl.ds(0 * batch + column, chunk_columns(array.dtype))]


def share_of(table: Ref, batch: Numeric, head: Numeric) -> Ref:
    """`table[batch, head]`, where an axis of size 1 serves every index."""
    B, N, *_ = table.shape
    return table.at[batch if B > 1 else 0, head if N > 1 else 0]


def load_per_row(values: Ref, first: Numeric) -> jax.Array:
    """64 values in global memory, from `first` on, as one for each row."""
    return plgpu.load(values.at[pl.ds(first, 64)], layout=PER_ROW, optimized=False)


def zeros(columns: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((64, columns), dtype), MMA)


def filled_like(matrix: jax.Array, value: Numeric) -> jax.Array:
    return plgpu.layout_cast(jnp.full(matrix.shape, value, matrix.dtype), MMA)


def row_constant(value: Numeric) -> jax.Array:
    return plgpu.layout_cast(jnp.full((64,), value, jnp.float32), PER_ROW)


def row_numbers(first: Numeric) -> jax.Array:
    return first + plgpu.broadcasted_iota(jnp.int32, (64,), 0, layout=PER_ROW)


def along_rows(per_row: jax.Array, like: jax.Array) -> jax.Array:
    """A matrix of `like`'s shape, whose element [r, c] is `per_row[r]`."""
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def along_columns(per_column: jax.Array, like: jax.Array) -> jax.Array:
    """A matrix of `like`'s shape, whose element [r, c] is `per_column[c]`."""
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def side_by_side(parts: list[jax.Array]) -> jax.Array:
    return lax.concatenate(parts, 1)


def runs_of(x: jax.Array, columns: int) -> list[tuple[int, jax.Array]]:
    """Up to so many of its columns, in parts that have room for a copy, each with its start."""
    stop = min(columns, x.shape[1])
    return [(c, x[:, c : min(c + 2 * CHUNK, stop)]) for c in range(0, stop, 2 * CHUNK)]


def strips(x: jax.Array) -> list[jax.Array]:
    """`x` cut into strips of 8 columns.

    A thread holds the same places in each, so it adds or compares strips without any shuffle.
    """
    return [lax.slice(x, (0, c), (64, c + 8)) for c in range(0, x.shape[1], 8)]


def summed(x: jax.Array, start: jax.Array | None = None) -> jax.Array:
    """Each thread's own sums of its rows, [64, 8], which go on from `start`."""
    return functools.reduce(lax.add, strips(x) if start is None else [start, *strips(x)])
