"""The tests that a masked tile runs on its scores.

A thread holds the same places in each strip of 8 columns. So a test's answer is one strip of words,
whose bit s is for strip s, and joining tests or carrying them through a branch is nearly free.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import MMA, PER_COLUMN, PER_ROW, Ref, along_rows, share_of, strips
from jflash._jax.numbers import Numeric
from jflash._schedule.conditions import Bits, Condition, Range, SameId, tests
from jflash._schedule.walks import Schedule


class Tests(NamedTuple):
    """A schedule's conditions as operands. A side of `ranges` that hides nothing is None."""

    ranges: Range
    rest: Condition | None

    @classmethod
    def of(cls, schedule: Schedule) -> "Tests":
        def by_warpgroup(test: Any) -> Any:
            if not isinstance(test, SameId):
                return test
            scattered = test.scattered.reshape(*test.scattered.shape[:2], -1, 64).any(-1)
            return test._replace(scattered=scattered.astype(jnp.int32))

        lo, hi = schedule.ranges
        return cls(
            Range(lo if schedule.tests_lo else None, hi if schedule.tests_hi else None),
            jax.tree.map(by_warpgroup, schedule.rest, is_leaf=lambda x: isinstance(x, SameId)),
        )

    @property
    def can_hide(self) -> bool:
        return bool(jax.tree.leaves(self))

    def seen(self, place: "Place", width: int) -> jax.Array:
        """Which scores of a masked tile are visible, for `ptx.hide`.

        It waits for memory and needs no scores, so it belongs under their product.
        """
        if (rest := self.rest) is None:
            return _test(self.ranges, place, width)
        seen = lax.cond(place.is_irregular, lambda: _test(rest, place, width), everything)
        return seen & _test(self.ranges, place, width)


class Place(NamedTuple):
    """A warpgroup's 64 rows of one tile, and whether that needs more tests than the ranges."""

    batch: Numeric
    head: Numeric
    row: Numeric
    tile: Numeric
    is_irregular: Numeric

    def of(self, table: Ref) -> Ref:
        """This batch row's and head's share of a table."""
        return share_of(table, self.batch, self.head)

    def per_row(self, table: Ref) -> jax.Array:
        return plgpu.load(self.of(table).at[pl.ds(self.row, 64)], layout=PER_ROW, optimized=False)


def everything() -> jax.Array:
    return _strip_of(np.int32(-1))


def _test(condition: Condition, place: Place, width: int) -> jax.Array:
    match condition:
        case Range():
            return _in_range(jax.tree.map(place.per_row, condition), place, width)
        case SameId():
            return _same_id(condition, place, width)
        case Bits():
            return _look_up(condition, place)
    # Comparing ids takes the most registers, so it goes before other answers hold any.
    parts = sorted(condition.parts, key=lambda part: SameId not in map(type, tests(part)))
    return condition.join([_test(part, place, width) for part in parts])


def _in_range(ranges: Range, place: Place, width: int) -> jax.Array:
    column = _columns() + place.tile * width

    def from_column(start: jax.Array) -> jax.Array:
        return everything() << jnp.clip(
            (along_rows(start, column) - column + 7) >> 3, 0, width // 8
        )

    seen = everything() if ranges.lo is None else from_column(ranges.lo)
    return seen if ranges.hi is None else seen & ~from_column(ranges.hi)


def _same_id(ids: SameId, place: Place, width: int) -> jax.Array:
    nothing = _strip_of(np.int32(0))
    rows = along_rows(place.per_row(ids.rows), nothing)

    def compare(group: jax.Array, seen: jax.Array) -> jax.Array:
        ref = place.of(ids.columns).at[pl.ds(place.tile * width + 32 * group, 32)]
        columns = plgpu.load(ref, layout=PER_COLUMN, optimized=False)
        found = nothing
        for s, strip in enumerate(strips(lax.broadcast_in_dim(columns, (64, 32), [1]))):
            found = lax.select(rows == strip, found | (1 << s), found)
        return seen | (found << 4 * group)

    # The loop also keeps ptxas from loading all ids at once, which would spill.
    scattered = place.of(ids.scattered)[place.row >> 6]
    return lax.fori_loop(0, scattered * (width // 32), compare, nothing + (scattered - 1))


def _look_up(bits: Bits, place: Place) -> jax.Array:
    word = _columns() >> (bits.cell.bit_length() - 1)
    table = place.of(bits.words).at[:, place.tile]
    return ptx.gather(table, along_rows(place.per_row(bits.classes), word), word)


def _columns() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (64, 8), 1, layout=MMA)


def _strip_of(value: np.number) -> jax.Array:
    return plgpu.layout_cast(jnp.full((64, 8), value), MMA)
