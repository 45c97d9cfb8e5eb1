"""Inside a kernel: a block's item, the tiles that it visits, and their masks."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.plan import Plan, Test
from jflash._backends.triton.tile import Place, Tables, along, share
from jflash._schedule import walks

_HEADER = tl.constexpr(walks.HEADER)


class Walk(NamedTuple):
    """The schedule's `Walk`, a pointer to its route's words, and those of a route of two runs."""

    count: tl.tensor
    masked: tl.tensor
    irregular: tl.tensor
    words: tl.tensor
    turn: tl.tensor
    before: tl.tensor
    after: tl.tensor


class Bounds(NamedTuple):
    """The columns that each row sees, [rows, 1]. A block loads them before it needs them."""

    lo: tl.tensor
    hi: tl.tensor


@triton.jit
def take_item(tables: Tables, plan: Plan) -> tuple[Place, Walk]:
    items: tl.constexpr = plan.items
    number = tl.program_id(0)
    first = number // (items.together * items.tiles) * items.together
    heads = tl.minimum(items.batch * items.heads - first, items.together)
    number -= first * items.tiles
    rank, index = number // heads, first + number % heads
    batch, head = (index // items.heads).to(tl.int64), (index % items.heads).to(tl.int64)

    entry = share(tables.walks, items.entries, batch, head) + rank.to(tl.int64) * items.length
    row, words = _word(entry), entry + _HEADER
    turn, before, after = row, row, row
    if items.runs == 2:
        turn, before, after = tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    count, masked, irregular = _word(entry + 1), _word(entry + 2), _word(entry + 3)
    return Place(batch, head, row, row), Walk(count, masked, irregular, words, turn, before, after)


@triton.jit
def _word(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.int32)


@triton.jit
def word_at(walk: Walk, step: tl.tensor, plan: Plan) -> tl.tensor:
    """`Route.tile`."""
    runs: tl.constexpr = plan.items.runs
    if runs is None:
        word = _word(walk.words + step)
    elif runs == 2:
        word = step + tl.where(step >= walk.turn, walk.after, walk.before)
    else:
        run = 0
        for later in tl.static_range(1, runs):
            run += (step >= tl.load(walk.words + later)).to(tl.int32)
        word = step + tl.load(walk.words + runs + run)
    return word


@triton.jit
def bounds_of(tables: Tables, at: Place, plan: Plan) -> Bounds:
    lo, hi = 0, 0
    if plan.ranges is not None:
        if plan.ranges.first is not None:
            lo = along(share(tables.masks, plan.ranges.first, at.batch, at.head), at, 0, plan)
        if plan.ranges.second is not None:
            hi = along(share(tables.masks, plan.ranges.second, at.batch, at.head), at, 0, plan)
    return Bounds(lo, hi)


@triton.jit
def may_be_idle(walk: Walk, step: tl.tensor, plan: Plan) -> tl.tensor:
    """Whether a step's tile can hold idle tokens. The schedule knows nothing of a bias of -inf."""
    return True if plan.has_bias else step < walk.masked


@triton.jit
def hide(
    x: tl.tensor,
    bounds: Bounds,
    tables: Tables,
    at: Place,
    walk: Walk,
    step: tl.tensor,
    plan: Plan,
) -> tl.tensor:
    """Puts -inf in the hidden places of a tile. A full tile only passes a branch."""
    if plan.ranges is not None:
        if step < walk.masked:
            column, first = tl.arange(0, plan.columns)[None, :], at.column * plan.columns
            if plan.ranges.first is not None:
                x = tl.where(column >= bounds.lo - first, x, -float("inf"))
            if plan.ranges.second is not None:
                x = tl.where(column < bounds.hi - first, x, -float("inf"))
        if len(plan.rest) > 0 and step < walk.irregular:
            x = tl.where(_sees(tables, at, plan), x, -float("inf"))
    return x


@triton.jit
def _sees(tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    stack = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(plan.rest)):
        if plan.rest[i].kind == "and":
            stack = (stack[1] & stack[0],) + stack[2:]  # noqa: RUF005
        elif plan.rest[i].kind == "or":
            stack = (stack[1] | stack[0],) + stack[2:]  # noqa: RUF005
        else:
            stack = (_passes(plan.rest[i], tables, at, plan),) + stack  # noqa: RUF005
    return stack[0]


@triton.jit
def _passes(test: Test, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    if test.kind == "bits":
        seen = _look_up(test, tables, at, plan)
    else:
        first = along(share(tables.masks, test.first, at.batch, at.head), at, 0, plan)
        second = share(tables.masks, test.second, at.batch, at.head)
        if test.kind == "ids":
            seen = first == along(second, at, 1, plan)
        else:
            column = at.column * plan.columns + tl.arange(0, plan.columns)[None, :]
            seen = (first <= column) & (column < along(second, at, 0, plan))
    return seen


@triton.jit
def _look_up(test: Test, tables: Tables, at: Place, plan: Plan) -> tl.tensor:
    """A strip of columns goes through its row's words once, and each strip reads the next bit."""
    strip: tl.constexpr = test.words * test.cell
    classes = share(tables.masks, test.first, at.batch, at.head) + at.row * plan.rows
    classes = tl.load(classes + tl.arange(0, plan.rows)).to(tl.int64)
    first = share(tables.bits, test.second, at.batch, at.head)
    first += (classes * test.tiles + at.column) * test.words
    column = tl.arange(0, plan.columns)[None, :]
    # Loads along the rows alone need no change of layout, which would serialise the products.
    words = tl.load(first).to(tl.int32)[:, None]
    for i in tl.static_range(1, test.words):
        words = tl.where(
            column % strip // test.cell == i, tl.load(first + i).to(tl.int32)[:, None], words
        )
    return words & (1 << column // strip) != 0
