"""The tables along diagonals, which have an entry for each i - j, as the kernels read them.

In a plain tile, rows and columns are neighbouring tokens of one sequence, and a score's entry
follows from its place. Those tiles take `in_order`. All others take `by_places`: each query and
each key then has a word, and the sum of the two is their score's entry.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.gpu import tables
from jflash._backends.gpu.score_mod import KEY, MOST_TABLES, QUERY, Table, split
from jflash._jax.numbers import INT32_MAX, Numeric, count_at_most, is_symbolic
from jflash._jax.opaque import opaque
from jflash._problem.problem import Problem
from jflash._problem.visibility import per_row
from jflash._sizes import Side

#: For each `Side`, the table with its share of the scores' entries.
PLACES = tuple(Table(f"place of a {kind}", kind, np.dtype(np.int32)) for kind in (QUERY, KEY))
#: A tile's entries, each with its neighbour, take as much room as this many tables of tokens.
WINDOW_TABLES = 4


class ByPlaces(NamedTuple):
    """Tables for any tile.

    Attributes:
      words: int32 [tables, entries], in the order of `tables.of_diagonals`.
      places: The values of `PLACES` by their names, in the form of `tables.values`.
    """

    words: jax.Array
    places: dict[str, jax.Array]


def have_windows(problem: Problem) -> bool:
    """Whether a plain tile's entries can come through shared memory, and there are any."""
    count = len(tables.of_diagonals(problem.terms))
    if not count or problem.visibility.boundaries is not None:
        return False
    assert problem.terms.score_mod is not None
    others = len(split(problem.terms.score_mod.program).tables) - count
    return others + count * WINDOW_TABLES <= MOST_TABLES


def room(problem: Problem) -> int:
    """How many tables of tokens take as much shared memory as those along diagonals may."""
    count = len(tables.of_diagonals(problem.terms))
    return count * WINDOW_TABLES if have_windows(problem) else len(PLACES) * (count > 0)


def in_order(problem: Problem, side: Side, lengths: tuple[int, int]) -> jax.Array:
    """int32 [tables, B or 1, N or 1, rows + columns + 1], for a call without packed sequences.

    `side` is that of the kernel's rows, and `lengths` are how many queries and keys it loads. The
    entry of a row and a column is column - row + (the number of rows).
    """
    ahead = jnp.arange(sum(lengths) + 1, dtype=jnp.int32)[None, None] - lengths[side]
    offset = per_row(problem.visibility.query_offset)
    distance = offset + ahead if side is Side.KEY else offset - ahead
    return _words(problem, per_row(problem.batch_ids), distance)


def by_places(problem: Problem, lengths: tuple[int, int]) -> ByPlaces:
    """`lengths` are how many queries and keys the kernel loads."""
    visibility = problem.visibility
    T, S = counts = problem.sizes.lengths
    queries, keys = (visibility.tokens(each, counts, lengths[each]) for each in Side)
    # A score's entry is zero + its i - j, less `query_offset`.
    entries = jnp.arange(T + S, dtype=jnp.int32)[None, None]
    b = per_row(problem.batch_ids)
    zero: Numeric
    if queries.sequence is None:
        zero, among_keys = S, queries.index + S
    elif not tables.diagonals_read_b(problem.terms):
        zero, among_keys = T, queries.index + queries.surplus + T
    else:
        entries, b, zeros = _end_to_end(problem)
        zero, own = (jnp.take_along_axis(zeros, x, 2, mode="clip") for x in (b, queries.sequence))
        among_keys = queries.index + queries.surplus + own
    words = _words(problem, b, entries - zero + per_row(visibility.query_offset))

    # A query and a key of different sequences may have an entry up to S before the first.
    count, B, N, length = words.shape
    if not is_symbolic(length) and B * N * length + S > INT32_MAX:
        raise ValueError(f"score_mod's table by i - j has {B * N * length} entries: split the call")
    starts = S + length * jnp.arange(B * N, dtype=jnp.int32).reshape(B, N, 1)
    places = starts + jnp.clip(opaque(among_keys), 0, length - 1), opaque(-jnp.asarray(keys.index))
    return ByPlaces(
        jnp.pad(words.reshape(count, -1), ((0, 0), (S, 0))),
        {table.name: x for table, x in zip(PLACES, places, strict=True)},
    )


def _end_to_end(problem: Problem) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives each packed sequence entries of its own, as many as it has queries and keys.

    Returns:
      All entries' numbers, their sequences, and for each sequence the entry of `query_offset`.
    """
    visibility = problem.visibility
    T, S = counts = problem.sizes.lengths
    queries, keys = (visibility.first_tokens(each, counts) for each in Side)
    assert queries.sequence is not None
    starts = keys.origin + (queries.sequence * S if problem.kv.is_paged else queries.origin)
    length = T + S * (queries.count if problem.kv.is_paged else 1)
    entries = jnp.arange(length, dtype=jnp.int32)
    sequence = opaque(count_at_most(starts[:, 0], entries)[:, None] - 1).clip(0)
    zeros = jnp.pad(starts + keys.extent - 1, ((0, 0), (0, 0), (0, 1)))  # There may be none.
    return entries[None, None], sequence, zeros


def _words(problem: Problem, b: Numeric, distance: Numeric) -> jax.Array:
    values = tables.at_distances(problem, b, distance).values()
    return jnp.stack(jnp.broadcast_arrays(*(tables.as_words(x, x.shape[2]) for x in values)))
