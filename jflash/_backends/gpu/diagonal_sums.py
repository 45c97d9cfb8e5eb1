"""The gradients of the tables along diagonals.

The reduction kernel adds up whole tiles of dS along each diagonal of tiles. Those few tiles are
summed along their own diagonals, and XLA pulls the sums back to what the `score_mod` captures.
Every sum but the last has a fixed order.

That gives a sum for each difference t - s of a query's row and a key's, where the table goes by

    i - j = t - s + shift.

The shift is `query_offset`, but in packed sequences it may differ between them, and so may b. Each
*round* then takes the queries that are alike in both. Self-attention has one shift, and so one
round unless the table reads b.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu import tables
from jflash._backends.gpu.score_mod import DIAGONAL
from jflash._jax.numbers import Numeric, ceil_div, round_up
from jflash._problem.problem import Gradients, Problem
from jflash._problem.visibility import per_row
from jflash._schedule.diagonals import Bands
from jflash._schedule.walks import Schedule, TileShape, by_query_on_grid
from jflash._sizes import Side

#: `BackwardPass.along_diagonals`, with its delta.
Reduce = Callable[[Schedule, tuple[int, int], str], jax.Array]

#: A diagonal's tiles are split into parts until each multiprocessor has this many work tiles,
_ENOUGH_WORK_TILES = 8
#: but into parts of no fewer tiles than this, as each part's sum takes memory.
_FEWEST_STEPS = 16
#: The distances are pulled back in up to this many shares, whose copies have so many numbers.
_MOST_SHARES = 128
_COPIED = 2**18


class _AlikeQueries(NamedTuple):
    """Which queries it takes, [B or 1, 1, queries in whole tiles], and their b and their shift."""

    counted: Numeric
    b: Numeric
    shift: Numeric


def gradients(problem: Problem, tile: TileShape, cores: int, reduce: Reduce) -> Gradients:
    """What the tables along diagonals add to the gradients, in the form of `tables.pulled_back`."""
    bands = Bands.of(by_query_on_grid(problem, tile), problem.sizes.S)
    of_band = functools.partial(_of_band, problem, bands, cores, reduce)

    def add_round(own: _AlikeQueries, total: Gradients) -> Gradients:
        def add_band(band: Numeric, total: Gradients) -> Gradients:
            return jax.tree.map(jnp.add, total, of_band(own, band))

        if bands.how_many == 1:
            return add_band(np.int32(0), total)
        return lax.fori_loop(np.int32(0), np.int32(bands.how_many), add_band, total)

    total = jax.tree.map(jnp.zeros_like, tables.learned_captures(problem))
    T = problem.sizes.T
    token = np.arange(round_up(T, tile.queries), dtype=np.int32)[None, None]
    visibility = problem.visibility
    if visibility.boundaries is None:
        whole = _AlikeQueries(
            token < T, per_row(problem.batch_ids), per_row(visibility.query_offset)
        )
        return add_round(whole, total)

    queries = visibility.tokens(Side.QUERY, problem.sizes.lengths, token.size)
    assert queries.sequence is not None
    shifts = queries.positions(Side.QUERY) + queries.origin - token
    sequences = queries.sequence * int(tables.diagonals_read_b(problem.terms))
    left, sequences, shifts = jnp.broadcast_arrays(
        (token < T) & (queries.extent > 0), sequences, shifts
    )

    def next_round(state: tuple[jax.Array, Gradients]) -> tuple[jax.Array, Gradients]:
        left, total = state
        first = jnp.argmax(left, 2, keepdims=True)
        b, shift = (jnp.take_along_axis(x, first, 2) for x in (sequences, shifts))
        counted = left & (sequences == b) & (shifts == shift)
        return left & ~counted, add_round(_AlikeQueries(counted, b, shift), total)

    return lax.while_loop(lambda state: state[0].any(), next_round, (left, total))[1]


def _of_band(
    problem: Problem, bands: Bands, cores: int, reduce: Reduce, own: _AlikeQueries, band: Numeric
) -> Gradients:
    """One launch for each table. The kernel has registers for only one sum of whole tiles."""
    B, _, _, N, *_ = problem.sizes
    made = jax.eval_shape(tables.at_distances, problem, own.b, own.shift)
    parts = None
    if all(len(x) == 1 for x in made.values()):  # All batch rows share the tables.
        wished = ceil_div(_ENOUGH_WORK_TILES * cores, N * bands.diagonals)
        parts = max(min(wished, B * bands.rows // _FEWEST_STEPS), 1)
    schedule = bands.walks(band, own.counted, B, parts)

    sums = {}
    for name in (x.name for x in tables.wanted(problem) if x.kind == DIAGONAL):
        of_tiles = reduce(schedule, (parts or B, N), name)
        of_tiles = jnp.where(schedule.walks.count[..., None] > 0, of_tiles, 0)
        least, found = bands.by_distance(band, of_tiles)
        sums[name] = found if parts is None else found.sum(0, keepdims=True)
    distance = own.shift + least + jnp.arange(found.shape[2], dtype=jnp.int32)[None, None]
    return _pulled_back(problem, sums, own.b, distance)


def _pulled_back(problem: Problem, sums: Gradients, b: Numeric, distance: jax.Array) -> Gradients:
    """`tables.pulled_back`, in shares that each have a copy of the captured arrays' gradients.

    Thousands of distances may read one entry, as in T5. Their atomic additions would all queue.
    """
    captured = sum(x.size for x in tables.learned_captures(problem).values())
    shares = min(max(_COPIED // captured, 1), _MOST_SHARES)

    def in_shares(x: jax.Array, mode: str) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % shares)), mode)
        return x.reshape(*x.shape[:2], -1, shares)

    def of_share(sums: Gradients, distance: jax.Array) -> Gradients:
        at = b, problem.head_ids[..., None], distance
        return tables.pulled_back(problem, sums, {DIAGONAL: at})

    sums = {name: in_shares(x, "constant") for name, x in sums.items()}
    found = jax.vmap(of_share, 3)(sums, in_shares(distance, "edge"))
    return {name: x.sum(0) for name, x in found.items()}
