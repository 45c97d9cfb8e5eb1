"""Where a block-sparse kernel finds its data: batch rows, rows of the pattern, and tiles."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends.triton.tile import strided
from jflash._jax.numbers import Numeric, ceil_div
from jflash._sizes import Shaped
from jflash.sparse._problem import Pattern


class Digit(NamedTuple):
    """One axis of the batch: number b lies `b // unit % size * stride` elements into an array."""

    unit: int
    size: int
    stride: int


class Batch(NamedTuple):
    """Numbers the batch rows of a call.

    The axes that the result sums over come last, so the rows of one sum have neighbouring numbers.

    Attributes:
      shape: The call's batch shape.
      kept: The result's. It has size 1 along the axes that it sums over.
    """

    shape: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def members(self) -> int:
        """How many batch rows add to one of the result."""
        return math.prod(self.shape) // math.prod(self.kept)

    def digits(self, x: Shaped) -> tuple[Digit, ...]:
        """How to find a batch row in `x`. Broadcast axes have no digit, so they need no copy."""
        order = sorted(range(len(self.shape)), key=lambda i: self.kept[i] < self.shape[i])
        sizes = [self.shape[axis] for axis in order]
        return tuple(
            Digit(math.prod(sizes[i + 1 :]), sizes[i], math.prod(x.shape[axis + 1 :]))
            for i, axis in enumerate(order)
            if x.shape[axis] > 1
        )


class Axis(NamedTuple):
    """One side of a matrix, which takes `tiles` of the length `tile`."""

    size: int
    stride: int
    tile: int
    tiles: int

    @classmethod
    def of(cls, size: int, stride: int, tile: int) -> "Axis":
        return cls(size, stride, tile, ceil_div(size, tile))


class Stack(NamedTuple):
    """An operand as a stack of matrices: its blocks, or if it is dense its rows of blocks.

    Attributes:
      batch: Its batch axes.
      group_stride, stride: How far apart its groups lie, and the matrices within a group.
      rows, columns: The axes of each matrix.
    """

    batch: tuple[Digit, ...]
    group_stride: int
    stride: int
    rows: Axis
    columns: Axis

    def transposed(self) -> "Stack":
        return self._replace(rows=self.columns, columns=self.rows)


class Stored(NamedTuple):
    """A pattern: the batch axes of its arrays, and its sizes. `rows` counts those of all groups."""

    indptr: tuple[Digit, ...]
    indices: tuple[Digit, ...]
    entries: int
    rows: int
    group_rows: int
    columns: int

    @classmethod
    def of(cls, pattern: Pattern, batch: Batch) -> "Stored":
        groups, rows, columns, *_ = pattern.layout
        digits = batch.digits(pattern.indptr), batch.digits(pattern.indices)
        return cls(*digits, pattern.entries, groups * rows, rows, columns)


def factor(x: Numeric | None, batch: Batch) -> tuple[jax.Array | None, tuple[Digit, ...] | None]:
    """A factor as an array, and its batch axes. Both are None if there is none to apply."""
    if x is None or (isinstance(x, float) and x == 1):
        return None, None
    x = jnp.asarray(x, jnp.float32)
    return x, batch.digits(x) if x.ndim else ()


@triton.jit
def digit(number: tl.tensor, base: tl.constexpr) -> tl.tuple:
    """Splits off the last digit of a number in this base. Returns the rest first."""
    return number // base, number % base


@triton.jit
def batch_start(buffer: tl.tensor, digits: tl.constexpr, b: tl.tensor) -> tl.tensor:
    """The start of batch row b's part of an array."""
    for i in tl.static_range(len(digits)):
        buffer += (b // digits[i].unit % digits[i].size).to(tl.int64) * digits[i].stride
    return buffer


@triton.jit
def load_factor(buffer: tl.tensor, digits: tl.constexpr, b: tl.tensor) -> tl.tensor:
    return tl.full((), 1, tl.float32) if digits is None else tl.load(batch_start(buffer, digits, b))


@triton.jit
def clipped(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)


@triton.jit
def span(indptr: tl.tensor, stored: Stored, b: tl.tensor, row: tl.tensor) -> tl.tuple:
    """A row's first entry, and how many it has."""
    ends = batch_start(indptr, stored.indptr, b) + row
    first = clipped(tl.load(ends), stored.entries)
    stop = clipped(tl.load(ends + 1), stored.entries)
    return first, clipped(stop - first, stored.columns)


@triton.jit
def matrix(
    buffer: tl.tensor, stack: Stack, b: tl.tensor, group: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """The start of one of a stack's matrices."""
    within = tl.cast(group, tl.int64) * stack.group_stride + index.to(tl.int64) * stack.stride
    return batch_start(buffer, stack.batch, b) + within


@triton.jit
def tile(start: tl.tensor, stack: Stack, i: tl.tensor, j: tl.tensor) -> tl.tuple:
    """The addresses of a matrix's tile (i, j), and which of them exist."""
    rows: tl.constexpr = stack.rows
    columns: tl.constexpr = stack.columns
    start += i.to(tl.int64) * (rows.tile * rows.stride)
    start += j.to(tl.int64) * (columns.tile * columns.stride)
    exists = tl.full((rows.tile, columns.tile), True, tl.int1)
    if rows.size % rows.tile != 0:
        exists &= tl.arange(0, rows.tile)[:, None] < rows.size - i * rows.tile
    if columns.size % columns.tile != 0:
        exists &= tl.arange(0, columns.tile)[None, :] < columns.size - j * columns.tile
    down = strided(rows.tile, rows.stride)
    across = strided(columns.tile, columns.stride)
    return start + (down[:, None] + across[None, :]), exists
