"""The keys of each packed or paged sequence, for a kernel whose tiles are `RowTiles`.

Such a kernel counts keys from its sequence's first. It reads zeros in place of the keys that no
query of that sequence sees, and looks up no page for them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._jax.numbers import Numeric, as_int32, ceil_div, count_at_most, is_symbolic
from jflash._jax.opaque import opaque
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens
from jflash._schedule.gather import Selection
from jflash._schedule.row_tiles import RowTiles
from jflash._sizes import Side


class SequenceKeys(NamedTuple):
    """For each tile of queries, [B or 1, tiles].

    Attributes:
      start, stop: The sequence's keys outside this run are idle.
      first: Where its keys begin among the packed ones. None if they are in pages.
      idle: Booleans for all idle keys, or None if none lies within the run. They are [B or 1, S]
        for packed keys, and [sequences, S] for pages.
    """

    start: Numeric
    stop: Numeric
    first: Numeric | None
    idle: jax.Array | None

    @classmethod
    def of(cls, problem: Problem, row_tiles: RowTiles) -> "SequenceKeys":
        run, idle = idle_tokens.in_sequences(problem)
        first = None
        if not problem.kv.is_paged:
            boundaries = problem.visibility.sorted_boundaries(Side.KEY, problem.sizes.S)
            first = row_tiles.of_sequence(boundaries[:, :-1])
        start, stop = map(row_tiles.of_sequence, run)
        return cls(start, stop, first, idle)


class KeyTiles(NamedTuple):
    """Lays a value for each packed key out so that each sequence starts a tile.

    Attributes:
      keys: [B or 1, tiles * width]. The packed key in each place, or S where there is none.
      first_tile: [B or 1, sequences].
    """

    keys: jax.Array
    first_tile: jax.Array

    @classmethod
    def of(cls, problem: Problem, width: int) -> "KeyTiles":
        S = problem.sizes.S
        boundaries = problem.visibility.sorted_boundaries(Side.KEY, S)
        count = boundaries.shape[1]
        # One more tile than the sequences can fill is there for a walk that sees nothing.
        most = 1 + (S if is_symbolic(count) else min(S, (S + count * (width - 1)) // width))
        counts = jnp.pad(ceil_div(jnp.diff(boundaries, axis=1), width), ((0, 0), (1, 0)))
        first_tile = jnp.cumsum(counts, axis=1, dtype=jnp.int32)
        tile = np.arange(most, dtype=np.int32)
        sequence = count_at_most(first_tile, tile) - 1
        shift = jnp.take_along_axis(boundaries - first_tile * width, sequence, 1, mode="clip")
        keys = jnp.repeat(shift, width, axis=1) + jnp.arange(most * width, dtype=jnp.int32)[None]
        ends = jnp.take_along_axis(boundaries, sequence + 1, 1, mode="clip")
        return cls(jnp.where(keys < jnp.repeat(ends, width, axis=1), keys, S), first_tile[:, :-1])

    def spread(self, x: Numeric) -> jax.Array:
        """From [B or 1, N or 1, S or 1]."""
        return jnp.take_along_axis(x, self.keys[:, None], 2, mode="clip")

    def spread_idle(self, idle: jax.Array) -> jax.Array:
        """From booleans [B or 1, S]. A place without a key is idle."""
        return jnp.take_along_axis(idle, self.keys, 1, mode="fill", fill_value=True)


def with_missing_pages(problem: Problem) -> jax.Array:
    """Which sequences need a page that is not in the pool, [1, sequences]."""
    # The lists know nothing of the keys that a `score_mod` hides.
    if problem.terms.score_mod is None and (selection := Selection.of(problem)) is not None:
        return selection.with_missing_pages()
    kv = problem.kv
    (start, stop), idle = idle_tokens.in_sequences(problem)
    table = opaque(as_int32(kv.table[0]))
    first_key = jnp.arange(table.shape[1], dtype=jnp.int32)[None] * kv.page_size
    is_visited = (first_key + kv.page_size > start.T) & (first_key < stop.T)
    if idle is not None:
        is_visited &= ~idle.reshape(*table.shape, kv.page_size).all(2)
    return (is_visited & ((table < 0) | (table >= kv.pages))).any(1)[None]
