"""Inside a kernel: a block's work tile, the tiles that it visits, and their masks."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.tile import Buffers, TileIndex, along_columns, along_rows, table_start
from jflash._backends.triton.walk_plan import MaskTest
from jflash._schedule import walks

_HEADER = tl.constexpr(walks.HEADER)


class LoadedWalk(NamedTuple):
    """The tiles that a work tile visits.

    Attributes:
      count, masked, irregular: As in the schedule's `Walk`.
      words: A pointer to the words of its `TileEncoding`, or to its first step in a flat list.
      turn, before, after: Those words, if they describe two runs. Step s visits tile s + `before`
        while s < `turn`, and then s + `after`. An ordered walk visits s + `before` throughout, and
        its tiles are masked again from `turn` on.
    """

    count: tl.tensor
    masked: tl.tensor
    irregular: tl.tensor
    words: tl.tensor
    turn: tl.tensor
    before: tl.tensor
    after: tl.tensor


class RowBounds(NamedTuple):
    """Each row sees the columns in [lo, hi). Both are [rows, 1], and loaded outside the loop."""

    lo: tl.tensor
    hi: tl.tensor


@triton.jit
def take_work_tile(buffers: Buffers, plan: TritonPlan) -> tuple[TileIndex, LoadedWalk]:
    """This block's work tile, and its walk."""
    return numbered_work_tile(buffers, tl.program_id(0), plan)


@triton.jit
def numbered_work_tile(
    buffers: Buffers, number: tl.tensor, plan: TritonPlan
) -> tuple[TileIndex, LoadedWalk]:
    """The work tile that has this number, and its walk.

    The heads of all batch rows go in sets of `together`. Within a set, the blocks take the longest
    work tile of each head, then the second longest of each, and so on.
    """
    grid: tl.constexpr = plan.work
    first = number // (grid.together * grid.tiles) * grid.together
    heads = tl.minimum(grid.batch * grid.heads - first, grid.together)
    number -= first * grid.tiles
    rank = number // heads
    index = first + number % heads
    batch = (index // grid.heads).to(tl.int64)
    head = (index % grid.heads).to(tl.int64)
    return work_tile_at(buffers, batch, head, rank, plan)


@triton.jit
def work_tile_at(
    buffers: Buffers, batch: tl.tensor, head: tl.tensor, rank: tl.tensor, plan: TritonPlan
) -> tuple[TileIndex, LoadedWalk]:
    """The work tile in this place among a head's entries, and its walk."""
    grid: tl.constexpr = plan.work
    entry = table_start(buffers.walks, grid.entries, batch, head) + rank.to(tl.int64) * grid.length
    row = _word(entry)
    words = entry + _HEADER
    turn, before, after = row, row, row  # Any values will do where they are not read.
    if grid.runs == 2:
        turn, before, after = tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    elif grid.runs == 1:
        turn, before = tl.load(words), tl.load(words + 1)
    elif grid.runs == 0:
        words = table_start(buffers.walks, grid.listing, batch, head) + 2 * tl.load(words)
    count, masked, irregular = _word(entry + 1), _word(entry + 2), _word(entry + 3)
    walk = LoadedWalk(count, masked, irregular, words, turn, before, after)
    return TileIndex(batch, head, row, row), walk


@triton.jit
def _word(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def tile_at(walk: LoadedWalk, step: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """The tile that a walk visits at this step, as in `TileEncoding.tile`."""
    runs: tl.constexpr = plan.work.runs
    if runs is None:
        word = _word(walk.words + step)
    elif runs == 0:
        word = tl.load(walk.words + 2 * step)
    elif runs == 1:
        word = step + walk.before
    elif runs == 2:
        word = step + tl.where(step >= walk.turn, walk.after, walk.before)
    else:
        run = 0
        for later in tl.static_range(1, runs):
            run += (step >= tl.load(walk.words + later)).to(tl.int32)
        word = step + tl.load(walk.words + runs + run)
    return word


@triton.jit
def bounds_of(buffers: Buffers, at: TileIndex, plan: TritonPlan) -> RowBounds:
    lo, hi = 0, 0
    if plan.ranges is not None:
        if plan.ranges.first is not None:
            lo = along_rows(
                table_start(buffers.masks, plan.ranges.first, at.batch, at.head), at, plan
            )
        if plan.ranges.second is not None:
            hi = along_rows(
                table_start(buffers.masks, plan.ranges.second, at.batch, at.head), at, plan
            )
    return RowBounds(lo, hi)


@triton.jit
def may_be_idle(walk: LoadedWalk, step: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """Whether a step's tile can hold idle tokens. The schedule knows nothing of a bias of -inf."""
    return True if plan.may_hide else _is_among(walk.masked, walk, step, plan)


@triton.jit
def _is_among(first: tl.tensor, walk: LoadedWalk, step: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """Whether a step is one of the `first` of its walk, or at the masked end of an ordered one."""
    is_among = step < first
    if plan.work.runs == 1:
        is_among |= step >= walk.turn
    return is_among


@triton.jit
def hide(
    x: tl.tensor,
    bounds: RowBounds,
    buffers: Buffers,
    at: TileIndex,
    walk: LoadedWalk,
    step: tl.tensor,
    plan: TritonPlan,
) -> tl.tensor:
    """Puts -inf in the hidden places of a tile.

    Full tiles branch around the tests. With a loop of their own, a walk would fill its pipeline
    twice.
    """
    if plan.ranges is not None:
        if _is_among(walk.masked, walk, step, plan):
            column = tl.arange(0, plan.columns)[None, :]
            first = at.column * plan.columns
            if plan.ranges.first is not None:
                x = tl.where(column >= bounds.lo - first, x, -float("inf"))
            if plan.ranges.second is not None:
                x = tl.where(column < bounds.hi - first, x, -float("inf"))
        if len(plan.rest) > 0 and _is_among(walk.irregular, walk, step, plan):
            pattern = tl.load(walk.words + 2 * step + 1) if plan.work.runs == 0 else at.column
            x = tl.where(_sees(buffers, at, pattern, plan), x, -float("inf"))
    return x


@triton.jit
def _sees(buffers: Buffers, at: TileIndex, pattern: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """Evaluates `plan.rest` on a stack that exists only at compile time."""
    stack = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(plan.rest)):
        if plan.rest[i].kind == "and":
            stack = (stack[1] & stack[0],) + stack[2:]  # noqa: RUF005
        elif plan.rest[i].kind == "or":
            stack = (stack[1] | stack[0],) + stack[2:]  # noqa: RUF005
        elif plan.rest[i].kind == "not":
            stack = (~stack[0],) + stack[1:]  # noqa: RUF005
        else:
            stack = (_passes(plan.rest[i], buffers, at, pattern, plan),) + stack  # noqa: RUF005
    return stack[0]


@triton.jit
def _passes(
    test: MaskTest, buffers: Buffers, at: TileIndex, pattern: tl.tensor, plan: TritonPlan
) -> tl.tensor:
    if test.kind == "bits":
        seen = _look_up(test, buffers, at, pattern, plan)
    else:
        first = along_rows(table_start(buffers.masks, test.first, at.batch, at.head), at, plan)
        second = table_start(buffers.masks, test.second, at.batch, at.head)
        if test.kind == "ids":
            seen = first == along_columns(second, at, plan)
        else:
            column = at.column * plan.columns + tl.arange(0, plan.columns)[None, :]
            seen = (first <= column) & (column < along_rows(second, at, plan))
    return seen


@triton.jit
def _look_up(
    test: MaskTest, buffers: Buffers, at: TileIndex, pattern: tl.tensor, plan: TritonPlan
) -> tl.tensor:
    """Column c of a tile is bit c // strip of its row's word c % strip // cell."""
    strip: tl.constexpr = test.words * test.cell
    classes = table_start(buffers.masks, test.first, at.batch, at.head) + at.row * plan.rows
    classes = tl.load(classes + tl.arange(0, plan.rows)).to(tl.int64)
    first = table_start(buffers.bits, test.second, at.batch, at.head)
    if test.is_listed:
        first += (pattern.to(tl.int64) * test.tiles + classes) * test.words
    else:
        first += (classes * test.tiles + at.column) * test.words
    column = tl.arange(0, plan.columns)[None, :]
    # Loads along the rows alone need no change of layout, which would serialise the products.
    words = tl.load(first).to(tl.int32)[:, None]
    for i in tl.static_range(1, test.words):
        words = tl.where(
            column % strip // test.cell == i, tl.load(first + i).to(tl.int32)[:, None], words
        )
    return words & (1 << column // strip) != 0
