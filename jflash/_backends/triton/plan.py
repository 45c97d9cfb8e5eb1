"""What a kernel knows at compile time, and the tables that XLA packs for it.

A kernel has a fixed list of pointers, and a mask may have any number of parts. So tables of one
dtype lie end to end in one buffer, and the plan says where.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jflash._backends.base import Device
from jflash._backends.gpu import limits, tables
from jflash._backends.triton import tuning
from jflash._jax.numbers import Numeric, array_module, ceil_div, column, round_up
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens
from jflash._schedule.conditions import Bits, Condition, Range, SameId
from jflash._schedule.idle_tokens import Idle
from jflash._schedule.walks import Schedule

#: Unequal items go longest first, for so many heads at a time that each multiprocessor gets this
#: many items. All then end together, and the keys of those few heads stay in L2.
_ITEMS_TOGETHER = 4


class Table(NamedTuple):
    """Where a table starts in its buffer, and how far apart its batch rows and heads lie."""

    start: int
    batch: int
    head: int
    is_scalar: bool


class Tensor(NamedTuple):
    """[B, length, heads, size], in tiles of [rows, width].

    Attributes:
      group: How many query heads share one of its heads.
      is_real: A table that is 0 for idle tokens and past the end, if any can be idle.
    """

    length: int
    heads: int
    size: int
    rows: int
    width: int
    group: int
    is_real: Table | None = None


class Test(NamedTuple):
    """One of the conditions, as tables.

    Attributes:
      kind: "range", "ids", "bits", "and" or "or".
      first, second: `lo` and `hi`, the rows' and the columns' ids, or the classes and the words.
        A side of a range that hides nothing is None. "and" and "or" have neither.
      cell, words, tiles: For bits: the columns that share one, a tile's words, and a class's tiles.
    """

    kind: str
    first: Any = None
    second: Any = None
    cell: int = 1
    words: int = 1
    tiles: int = 1


class Items(NamedTuple):
    """One block serves one item.

    Attributes:
      entries: From `Schedule.longest_first`, each `length` words long.
      runs: The schedule's `Route`.
      batch, heads, tiles: How many there are of each.
      together: How many heads' items are ordered by length together.
    """

    entries: Table
    length: int
    runs: int | None
    batch: int
    heads: int
    tiles: int
    together: int


class Matrix(NamedTuple):
    """A bias [rows, heads, T, S]. `batch` is `Terms.bias_batch`."""

    batch: tuple[tuple[int, int], ...]
    heads: int
    T: int
    S: int


class Plan(NamedTuple):
    """For a kernel whose rows are queries (side 0) or keys (side 1). Absent parts are None."""

    side: int
    rows: int
    columns: int
    products: str
    items: Items
    queries: Tensor
    outs: Tensor
    keys: Tensor
    values: Tensor
    ranges: Test | None
    rest: tuple[Test, ...]

    scale: Table
    soft_cap: float | None
    has_rough_tanh: bool
    are_unbounded: bool
    has_bias: bool
    matrix: Matrix | None
    bias: Table | None
    bias_side: int
    slopes: Table | None
    positions: tuple[Table, ...]  # Of queries, and of keys.
    sinks: Table | None
    dropout: tuple[Table, ...]  # Two words for queries, and two for keys.
    threshold: int
    gain: float


class _Buffer:
    def __init__(self) -> None:
        self.parts: list[Numeric] = []

    def add(self, table: Numeric) -> Table:
        """From [B or 1, N or 1, ...]."""
        B, N = table.shape[:2]
        size = table.size // (B * N)
        start = sum(part.size for part in self.parts)
        if spare := -start % 16:  # Aligned tables load in vectors.
            self.parts.append(np.zeros(spare, table.dtype))
        self.parts.append(table.reshape(-1))
        return Table(start + spare, N * size * (B > 1), size * (N > 1), size == 1)

    def joined(self) -> Numeric | None:
        return array_module(self.parts).concatenate(self.parts) if self.parts else None


def make(
    problem: Problem,
    schedule: Schedule,
    side: int,
    items: tuple[int, int],
    device: Device,
    idle: tuple[Idle, Idle],
    by_tile: bool = False,
) -> tuple[Plan, list[Any]]:
    """The plan, and the operands that `tile.Tables` names. `items` are batch rows and heads."""
    (_, T, S, N, K, H, Hv), terms, tile = problem.sizes, problem.terms, schedule.tile
    lengths = round_up(T, tile.queries), round_up(S, tile.keys)
    walks, masks, bits, flags, words = buffers = [_Buffer() for _ in range(5)]
    key_width, value_width = tuning.chunks(problem) if by_tile else map(tuning.width, (H, Hv))

    def is_real(idle: Idle, count: int, length: int) -> Table | None:
        if (is_idle := idle_tokens.flags(idle, count)) is None:
            return None
        # As wide as the inputs. Triton orders a product's sum by the narrowest load behind its
        # operands, so with narrower flags a score's last bit would differ between the kernels.
        # Wider ones would take a stage of the pipeline from the tiles that they mask.
        dtype = np.int16 if problem.query.dtype.itemsize == 2 else np.int32
        return flags.add(jnp.pad(~is_idle, ((0, 0), (0, length - count)))[:, None].astype(dtype))

    def word_table(name: str, own_side: int = 0) -> Table | None:
        if (x := values.get(name)) is None:
            return None
        return words.add(tables.as_words(x, lengths[own_side] if x.shape[2] > 1 else 1))

    real = list(map(is_real, idle, (T, S), lengths))
    values = tables.values(problem, side, lengths)
    if terms.sinks is not None:
        values["sinks"] = terms.sinks[..., None].astype(np.float32) * limits.log_unit(terms)
    scale = column(problem.scale, np.float32)[..., None].view(np.int32)
    lo, hi = (
        masks.add(x) if is_tested else None
        for x, is_tested in zip(
            schedule.ranges, (schedule.tests_lo, schedule.tests_hi), strict=True
        )
    )
    bias = limits.loadable(terms.bias) if terms.has_matrix_bias else None
    bias_side = int(terms.bias is not None and terms.bias.shape[3] > 1)
    plan = Plan(
        side=side,
        rows=tile[side],
        columns=tile[1 - side],
        products=tuning.products(problem),
        items=_items(schedule, items, walks, device, problem.sizes.B * N * by_tile),
        queries=Tensor(T, N, H, tile.queries, key_width, 1, real[0]),
        outs=Tensor(T, N, Hv, tile.queries, value_width, 1, real[0]),
        keys=Tensor(S, K, H, tile.keys, key_width, N // K, real[1]),
        values=Tensor(S, K, Hv, tile.keys, value_width, N // K, real[1]),
        ranges=Test("range", lo, hi) if schedule.has_masked_tiles else None,
        rest=() if schedule.rest is None else tuple(_tests(schedule.rest, masks, bits)),
        scale=words.add(scale),
        soft_cap=terms.soft_cap and float(terms.soft_cap),
        has_rough_tanh=limits.has_rough_tanh(problem),
        are_unbounded=terms.are_unbounded,
        has_bias=terms.bias is not None,
        matrix=None if bias is None else Matrix(terms.bias_batch, *bias.shape[1:]),
        bias=word_table("bias", bias_side),
        bias_side=bias_side,
        slopes=word_table("slopes"),
        positions=tuple(filter(None, map(word_table, "ij", (0, 1)))),
        sinks=word_table("sinks"),
        dropout=tuple(filter(None, (word_table(x, i) for i in (0, 1) for x in tables.WORDS[i]))),
        threshold=terms.dropout.threshold if terms.dropout else 0,
        gain=terms.gain,
    )
    return plan, [*(each.joined() for each in buffers), bias]


def _items(
    schedule: Schedule, items: tuple[int, int], walks: _Buffer, device: Device, members: int
) -> Items:
    counts, entries, heads = schedule.walks.count, schedule.longest_first(), items[0] * items[1]
    tiles, together = counts.shape[2], 1
    # A list has a word for each tile, and these tiles are small. It lists tiles, or `members`.
    if schedule.encoding.runs is None and max(*entries.shape[2:], members) < 2**15:
        entries = entries.astype(np.int16)
    if not isinstance(counts, np.ndarray) or counts.min() < counts.max():
        wished = ceil_div(_ITEMS_TOGETHER * device.cores, tiles)
        together = ceil_div(heads, max(heads // wished, 1))
    return Items(
        walks.add(entries), entries.shape[3], schedule.encoding.runs, *items, tiles, together
    )


def _tests(condition: Condition, masks: _Buffer, bits: _Buffer) -> Iterator[Test]:
    """In postfix order. Triton's time to hash a nested constant doubles with each level."""
    match condition:
        case Range(lo, hi):
            yield Test("range", masks.add(lo), masks.add(hi))
        case SameId(rows, columns):
            yield Test("ids", masks.add(rows), masks.add(columns))
        case Bits(words, classes):
            *_, tiles, count = words.shape
            yield Test("bits", masks.add(classes), bits.add(words), condition.cell, count, tiles)
        case _:
            for index, part in enumerate(condition.parts):
                yield from _tests(part, masks, bits)
                if index:
                    yield Test("or" if condition.is_union else "and")
