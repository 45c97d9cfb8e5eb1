"""Inside the forward kernels: which queries stand in a row tile, and their loads and stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.forward_plan import ForwardPlan
from jflash._backends.triton.plan import TiledTensor, TritonPlan
from jflash._backends.triton.tile import Buffers, TileIndex, table_start


class RowTile(NamedTuple):
    """One of the schedule's `RowTiles`, with its `SequenceKeys`.

    Attributes:
      first, count: Its queries.
      sequence, origin: As in `TileIndex`.
      start, stop: The keys outside this run are idle.
    """

    first: tl.tensor
    count: tl.tensor
    sequence: tl.tensor
    origin: tl.tensor
    start: tl.tensor
    stop: tl.tensor


_FIELDS = tl.constexpr(len(RowTile._fields))


class RowShare(NamedTuple):
    """Some of a row tile's rows.

    Attributes:
      index: Each one's place in the tile, [rows].
      first: The tile's first query.
      used: How many of the tile's rows hold a query.
    """

    index: tl.tensor
    first: tl.tensor
    used: tl.tensor


@triton.jit
def row_tile(buffers: Buffers, batch: tl.tensor, row: tl.tensor, forward: ForwardPlan) -> RowTile:
    at = table_start(buffers.masks, forward.rows.tiles, batch, 0) + row * _FIELDS
    first, count, sequence = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    return RowTile(first, count, sequence, tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def place_of(
    row: tl.tensor, copy: tl.tensor, plan: TritonPlan, forward: ForwardPlan
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch row, head and tile of a row of `Splits`, for one of the heads that walk alike."""
    distinct: tl.constexpr = plan.work.heads // forward.splits.limits.copies
    walker = row // plan.work.tiles
    head = walker % distinct + copy
    return (walker // distinct).to(tl.int64), head.to(tl.int64), row % plan.work.tiles


@triton.jit
def load_rows(
    start: tl.tensor,
    tensor: TiledTensor,
    work: TileIndex,
    rows: RowShare,
    first: tl.tensor,
    width: tl.constexpr,
    forward: ForwardPlan,
) -> tl.tensor:
    """Rows without a query are zeros."""
    where, exists = _elements(start, tensor, work, rows, first, width, forward)
    return tl.load(where, exists, 0.0)


@triton.jit
def store_rows(
    start: tl.tensor,
    tensor: TiledTensor,
    work: TileIndex,
    rows: RowShare,
    x: tl.tensor,
    first: tl.tensor,
    forward: ForwardPlan,
) -> None:
    where, exists = _elements(start, tensor, work, rows, first, x.shape[1], forward)
    tl.store(where, x.to(start.dtype.element_ty), exists)


@triton.jit
def store_by_query(
    start: tl.tensor,
    work: TileIndex,
    rows: RowShare,
    x: tl.tensor,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> None:
    """Stores a number for each row in an array [B, N, T]."""
    heads: tl.constexpr = forward.rows.heads
    head = work.batch * plan.queries.heads + work.head * heads + rows.index % heads
    where = start + head * plan.queries.length + (rows.first + rows.index // heads)
    tl.store(where, x, rows.index < rows.used)


@triton.jit
def is_spoiled(
    buffers: Buffers, work: TileIndex, rows: RowShare, forward: ForwardPlan
) -> tl.tensor:
    flags = table_start(buffers.masks, forward.rows.spoiled, work.batch, 0) + rows.first
    return tl.load(flags + rows.index // forward.rows.heads, rows.index < rows.used, 0) != 0


@triton.jit
def _elements(
    start: tl.tensor,
    tensor: TiledTensor,
    work: TileIndex,
    rows: RowShare,
    first: tl.tensor,
    width: tl.constexpr,
    forward: ForwardPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of the rows in Q or O, and which of them exist. Both are [rows, width]."""
    heads: tl.constexpr = forward.rows.heads
    token = work.batch * tensor.length + rows.first
    start += (token * tensor.heads + work.head * heads) * tensor.size
    query = rows.index // heads
    if tensor.rows * tensor.heads * tensor.size >= 2**30:
        query = query.to(tl.int64)
    offsets = (query * tensor.heads + rows.index % heads) * tensor.size
    column = first + tl.arange(0, width)[None, :]
    exists = (rows.index < rows.used)[:, None] & (column < tensor.size)
    return start + (offsets[:, None] + column), exists
