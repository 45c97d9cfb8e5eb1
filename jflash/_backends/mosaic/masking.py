"""The tests that a masked tile runs on its scores.

A test's answer has one bit a score, in a [64, 8] matrix of words:

    score [r, 8 * s + c] is visible  <=>  seen[r, c] has bit s

The thread that holds a score also holds its word, and has four words in all. So "and" and "or" of
answers, or carrying one through a branch, is nearly free. `ptx.hide` applies it to the scores.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import as_constant
from jflash._backends.mosaic.logits import Logits
from jflash._backends.mosaic.tile import (
    MMA,
    PER_COLUMN,
    Ref,
    along_rows,
    load_per_row,
    share_of,
    strips,
)
from jflash._jax.numbers import Numeric
from jflash._schedule.conditions import Bits, Condition, Negation, Range, SameId, map_tests, tests
from jflash._schedule.walks import Schedule


class Seen(NamedTuple):
    """A step's answer from `MaskTests.seen`, or None if they hide nothing."""

    is_masked: jax.Array
    bits: jax.Array | None

    def hide(self, logits: Logits) -> Logits:
        if (bits := self.bits) is None:
            return logits
        values = branches.cond(
            self.is_masked, lambda: ptx.hide(logits.values, bits), lambda: logits.values
        )
        return logits._replace(values=values)


class MaskedRows(NamedTuple):
    """A warpgroup's 64 rows of one masked tile.

    Attributes:
      row: The first of them, in tokens.
      tile: The tile's column, in tiles.
      is_irregular: Whether the tile needs more tests than the ranges.
      pattern: From `TileScheduler.pattern_at`.
    """

    batch: Numeric
    head: Numeric
    row: Numeric
    tile: Numeric
    is_irregular: Numeric
    pattern: Numeric = None

    def share(self, table: Ref) -> Ref:
        """This batch row's and head's share of a table."""
        return share_of(table, self.batch, self.head)

    def per_row(self, table: Ref) -> jax.Array:
        return load_per_row(self.share(table), self.row)


class MaskTests(NamedTuple):
    """A schedule's conditions as operands. A bound of `ranges` that hides nothing is None."""

    ranges: Range
    rest: Condition | None

    @classmethod
    def of(cls, schedule: Schedule) -> "MaskTests":
        def as_operand(test: Range | SameId | Bits) -> Range | SameId | Bits:
            if isinstance(test, Bits):
                return dataclasses.replace(test, known=None)
            if isinstance(test, Range):
                return test
            # A warpgroup compares ids in all of its rows or in none.
            scattered = test.scattered.reshape(*test.scattered.shape[:2], -1, 64).any(-1)
            return test._replace(scattered=scattered.astype(jnp.int32))

        lo, hi = map(as_constant, schedule.ranges)
        return cls(
            Range(lo if schedule.tests_lo else None, hi if schedule.tests_hi else None),
            map_tests(as_operand, schedule.rest),
        )

    @property
    def can_hide(self) -> bool:
        return bool(jax.tree.leaves(self))

    def seen(self, rows: MaskedRows, width: int) -> jax.Array:
        """Which scores of a masked tile are visible.

        It waits for global memory and needs no scores, so call it while their product runs.
        """
        if (rest := self.rest) is None:
            return _test(self.ranges, rows, width)
        seen = branches.cond(rows.is_irregular, lambda: _test(rest, rows, width), all_seen)
        return seen & _test(self.ranges, rows, width)


def all_seen() -> jax.Array:
    """The answer that hides nothing."""
    return _strip_of(np.int32(-1))


def _test(condition: Condition, rows: MaskedRows, width: int) -> jax.Array:
    match condition:
        case Range():
            return _in_range(jax.tree.map(rows.per_row, condition), rows, width)
        case SameId():
            return _same_id(condition, rows, width)
        case Bits():
            return _look_up(condition, rows)
        case Negation():
            return ~_test(condition.part, rows, width)
    # Comparing ids takes the most registers, so it goes before other answers hold any.
    parts = sorted(condition.parts, key=lambda part: SameId not in map(type, tests(part)))
    return condition.join([_test(part, rows, width) for part in parts])


def _in_range(ranges: Range, rows: MaskedRows, width: int) -> jax.Array:
    column = _columns() + rows.tile * width

    def from_column(start: jax.Array) -> jax.Array:
        """column + 8 * s >= start holds for the bits s from ceil((start - column) / 8) on."""
        return all_seen() << jnp.clip((along_rows(start, column) - column + 7) >> 3, 0, width // 8)

    seen = all_seen() if ranges.lo is None else from_column(ranges.lo)
    return seen if ranges.hi is None else seen & ~from_column(ranges.hi)


def _same_id(ids: SameId, rows: MaskedRows, width: int) -> jax.Array:
    nothing = _strip_of(np.int32(0))
    row_ids = along_rows(rows.per_row(ids.rows), nothing)

    def compare_32_columns(group: jax.Array, seen: jax.Array) -> jax.Array:
        ref = rows.share(ids.columns).at[pl.ds(rows.tile * width + 32 * group, 32)]
        column_ids = plgpu.load(ref, layout=PER_COLUMN, optimized=False)
        found = nothing
        for s, strip in enumerate(strips(lax.broadcast_in_dim(column_ids, (64, 32), [1]))):
            found = lax.select(row_ids == strip, found | (1 << s), found)
        return seen | (found << 4 * group)

    # Where `scattered` is 0 the range alone decides: the loop takes no step, and starts from all
    # bits set. A loop also keeps ptxas from loading all ids at once, which would spill.
    scattered = rows.share(ids.scattered)[rows.row >> 6]
    steps = scattered * (width // 32)
    return lax.fori_loop(0, steps, compare_32_columns, nothing + (scattered - 1))


def _look_up(bits: Bits, rows: MaskedRows) -> jax.Array:
    """The table's words are already in the form of an answer. `cell` columns share one."""
    word = _columns() >> (bits.cell.bit_length() - 1)
    words = rows.share(bits.words)
    table = words.at[rows.pattern] if bits.is_listed else words.at[:, rows.tile]
    return ptx.gather(table, along_rows(rows.per_row(bits.classes), word), word)


def _columns() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (64, 8), 1, layout=MMA)


def _strip_of(value: np.number) -> jax.Array:
    return plgpu.layout_cast(jnp.full((64, 8), value), MMA)
