"""Blocks of keys that are drawn at random, as a router or an indexer might select them."""

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True)
class Selection:
    """Each run of `height` queries sees `count` blocks of `width` keys, in each key head.

    One is the block that the run lies in, and the others lie before that.
    """

    count: int
    height: int
    width: int

    def __str__(self) -> str:
        blocks = "keys" if self.width == 1 else f"blocks of {self.width}"
        queries = "query" if self.height == 1 else f"{self.height} queries"
        return f"{self.count:,} {blocks} for each {queries}"

    def indices(self, B: int, K: int, T: int, S: int) -> np.ndarray:
        """[B, K, runs, count], in any order, with -1 for none. The queries are the last tokens."""
        return _indices(self, B, K, T, S)

    def scores(self, T: int, S: int) -> int:
        """How many one head has, without those in a query's future."""
        own, before = np.divmod(np.arange(S - T, S), self.width)
        return int((np.minimum(own, self.count - 1) * self.width + before + 1).sum())


@functools.cache
def _indices(selection: Selection, B: int, K: int, T: int, S: int) -> np.ndarray:
    generator = np.random.default_rng(0)
    starts = np.arange(S - T, S, selection.height, dtype=np.int32)
    own = np.tile(starts // selection.width, B * K)[:, None]
    blocks = np.hstack([own, _distinct_below(own, selection.count - 1, generator)])
    return generator.permuted(blocks, axis=1).reshape(B, K, len(starts), selection.count)


def _distinct_below(limits: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """`count` numbers below each of a column of limits. A lower limit gets all, and then -1."""
    first = np.arange(count, dtype=np.int32)
    drawn = np.where(first < limits, first, -1)
    rows = np.flatnonzero(limits > count)
    is_open = np.ones((len(rows), count), bool)
    while len(rows):
        fresh = generator.integers(limits[rows], size=is_open.shape, dtype=np.int32)
        drawn[rows] = np.sort(np.where(is_open, fresh, drawn[rows]))
        is_repeat = np.diff(drawn[rows], prepend=-1) == 0
        has_repeats = is_repeat.any(1)
        rows = rows[has_repeats]
        is_open = is_repeat[has_repeats]
    return drawn
