"""The result of a softmax over some of a row's keys, and how two of them merge.

    m = max(m1, m2)      out = out1 * exp(m1 - m) + out2 * exp(m2 - m)      and likewise the sums

Batch invariance rests on this having the same bits in every kernel. So it fuses its own
multiplications, and merging with a result of no keys changes nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.softmax import RowStats, rescale_factor
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import along_rows, filled_like, side_by_side, strips, zeros
from jflash._problem.problem import Problem


def stats_columns(problem: Problem) -> int:
    """The width of `PartialResult.stats`."""
    more = problem.wants_out_correction * (1 + (problem.terms.dropout is not None))
    return 8 * (2 + more + problem.wants_max_logits)


class PartialResult(NamedTuple):
    """That of 64 rows. In memory, the two matrices lie side by side.

    Attributes:
      stats: A strip of 8 equal columns for each array of `RowStats`, so each thread has them all.
      out: P @ V, or some of its columns.
    """

    stats: jax.Array
    out: jax.Array

    @classmethod
    def of(cls, stats: RowStats, out: jax.Array) -> "PartialResult":
        return cls(side_by_side([along_rows(x, zeros(8)) for x in jax.tree.leaves(stats)]), out)

    @classmethod
    def empty(cls, stats_columns: int, columns: int) -> "PartialResult":
        reference = filled_like(zeros(8), -math.inf)
        return cls(side_by_side([reference, zeros(stats_columns - 8)]), zeros(columns))

    @classmethod
    def of_all(cls, parts: list["PartialResult"], plan: TermsPlan) -> "PartialResult":
        """Merges several at once. That has less latency than `then`, and other bits."""
        assert not plan.finds_max
        reference = functools.reduce(lax.max, (part.stats[:, :8] for part in parts))

        def rescaled(part: PartialResult) -> jax.Array:
            sums = side_by_side([part.stats[:, 8:], part.out])
            factor = rescale_factor(part.stats[:, :8], reference, plan)
            return sums * side_by_side([factor] * (sums.shape[1] // 8))

        sums = functools.reduce(lax.add, map(rescaled, parts))
        of_stats = parts[0].stats.shape[1] - 8
        return cls(side_by_side([reference, sums[:, :of_stats]]), sums[:, of_stats:])

    def row_stats(self, plan: TermsPlan) -> RowStats:
        reference, total, *more = (x.max(axis=1) for x in strips(self.stats))
        heaviest = more.pop() if plan.finds_max else None
        applied = more.pop() if more else None
        return RowStats(reference, total, more[0] if more else None, applied, heaviest)

    def then(self, later: "PartialResult", plan: TermsPlan) -> "PartialResult":
        stats, add = merged_stats(self.stats, later.stats, plan)
        return PartialResult(stats, add(self.out, later.out))


def merged_stats(
    earlier: jax.Array, later: jax.Array, plan: TermsPlan
) -> tuple[jax.Array, Callable[[jax.Array, jax.Array], jax.Array]]:
    """Of two `PartialResult.stats`. The function merges any columns of their outputs."""
    references = earlier[:, :8], later[:, :8]
    reference = lax.max(*references)
    factors = [rescale_factor(x, reference, plan) for x in references]

    def add(first: jax.Array, second: jax.Array) -> jax.Array:
        of_first, of_second = (side_by_side([x] * (first.shape[1] // 8)) for x in factors)
        return ptx.fma(second, of_second, first * of_first)

    stop = earlier.shape[1] - 8 * plan.finds_max
    stats = [reference, add(earlier[:, 8:stop], later[:, 8:stop])]
    if plan.finds_max:
        stats.append(lax.max(earlier[:, stop:] * factors[0], later[:, stop:] * factors[1]))
    return side_by_side(stats), add
