"""Which keys each query sees.

A mask is a rule about positions. It answers in both directions, because the forward pass walks
along a query's keys and the backward pass along a key's queries. `Visibility` adds what belongs
to one call: where its queries stand, and which of its tokens are padding.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jflash._static import INT32_MAX, Numeric, array_module, column, saturating_add


class Range(NamedTuple):
    """Row r sees the columns from `lo[..., r]` up to, but without, `hi[..., r]`."""

    lo: Numeric
    hi: Numeric

    def intersect(self, other: "Range") -> "Range":
        xp = array_module(self, other)
        return Range(xp.maximum(self.lo, other.lo), xp.minimum(self.hi, other.hi))


class Mask(Protocol):
    """A pytree whose arrays have one value per batch row. Positions are int32, [1 or B, rows]."""

    def keys_of(self, positions: Numeric) -> Range:
        """The keys that the queries at these positions see."""

    def queries_of(self, keys: Numeric) -> Range:
        """The positions of the queries that see these keys."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """Query i sees key j if i - left <= j <= i + right. None is unbounded: causal is (None, 0)."""

    left: Numeric | None
    right: Numeric | None

    def keys_of(self, positions: Numeric) -> Range:
        return _around(positions, before=self.left, after=self.right)

    def queries_of(self, keys: Numeric) -> Range:
        return _around(keys, before=self.right, after=self.left)


def _around(centres: Numeric, before: Numeric | None, after: Numeric | None) -> Range:
    lo, hi = column(-INT32_MAX), column(INT32_MAX)
    if before is not None:
        lo = saturating_add(centres, -column(before).clip(-INT32_MAX))
    if after is not None:
        hi = saturating_add(saturating_add(centres, column(after)), column(1))
    return Range(lo, hi)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Intersection:
    """A query sees a key if it does under every part. With no parts it sees them all."""

    parts: tuple[Mask, ...]

    def keys_of(self, positions: Numeric) -> Range:
        return _intersect([part.keys_of(positions) for part in self.parts])

    def queries_of(self, keys: Numeric) -> Range:
        return _intersect([part.queries_of(keys) for part in self.parts])


def _intersect(ranges: list[Range]) -> Range:
    common = Range(column(-INT32_MAX), column(INT32_MAX))
    for other in ranges:
        common = common.intersect(other)
    return common


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """A mask applied to one call. Each array has one value per batch row, or one for all rows.

    Attributes:
      mask: The rule. It sees query i at position i + query_offset.
      query_offset: The position of query 0 among the keys.
      query_lengths: Queries from here on are padding. None if there is none.
      key_lengths: Keys from here on are padding. None if there is none.
    """

    mask: Mask
    query_offset: Numeric
    query_lengths: Numeric | None
    key_lengths: Numeric | None

    def lengths(self, T: int, S: int) -> tuple[Numeric, Numeric]:
        """How many queries and how many keys are not padding, each [1 or B, 1]."""
        return _length(self.query_lengths, T), _length(self.key_lengths, S)

    def key_ranges(self, T: int, S: int) -> Range:
        """The keys of each query, as [1 or B, T]."""
        index = self._indices(T)
        queries, keys = self.lengths(T, S)
        seen = self.mask.keys_of(saturating_add(index, column(self.query_offset)))
        return _confine(seen, index < queries, keys)

    def query_ranges(self, T: int, S: int) -> Range:
        """The queries of each key, as [1 or B, S]."""
        index = self._indices(S)
        queries, keys = self.lengths(T, S)
        back = -column(self.query_offset).clip(-INT32_MAX)
        lo, hi = self.mask.queries_of(index)
        # An unbounded side stays unbounded wherever the queries stand.
        xp = array_module(self)
        lo = xp.where(lo <= -INT32_MAX, lo, saturating_add(lo, back))
        hi = xp.where(hi == INT32_MAX, hi, saturating_add(hi, back))
        return _confine(Range(lo, hi), index < keys, queries)

    def _indices(self, rows: int) -> Numeric:
        return array_module(self).arange(rows, dtype=np.int32)[None]


def _length(lengths: Numeric | None, size: int) -> Numeric:
    return column(size) if lengths is None else column(lengths).clip(0, size)


def _confine(seen: Range, is_token: Numeric, columns: Numeric) -> Range:
    """Cuts the ranges to [0, columns), and makes every empty one [0, 0)."""
    lo, hi = seen.intersect(Range(column(0), columns))
    sees_any = is_token & (lo < hi)
    xp = array_module(sees_any)
    return Range(xp.where(sees_any, lo, 0), xp.where(sees_any, hi, 0))
