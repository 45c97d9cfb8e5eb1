"""Where the forward pass gets its tiles: cut out of whole arrays, or gathered step by step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jflash._backends.xla.tiles import Tiled
from jflash._jax.numbers import Numeric, as_int32
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens
from jflash._schedule.conditions import Rows
from jflash._schedule.row_tiles import RowTiles, TileRows
from jflash._schedule.sequence_keys import SequenceKeys
from jflash._schedule.walks import TileShape, by_query, by_row_tiles
from jflash._sizes import Side


class KeyTile(NamedTuple):
    """One step's keys and values, and their places in the terms' tables."""

    rows: Rows
    key: jax.Array
    value: jax.Array


def must_gather(problem: Problem) -> bool:
    """A batch-invariant call does, so that it runs the same code with pages and without.

    So does a decoding step, which would otherwise spend its time on a copy of the cache, and a call
    with a latent or with 8 bits, which are there to save memory.
    """
    T, S = problem.sizes.lengths
    is_decoding = min(64, S // 8) >= T and not problem.wants_normaliser
    is_packed = problem.visibility.boundaries is not None
    return is_packed or is_decoding or _is_read_in_place(problem) or problem.batch_invariant


def _is_read_in_place(problem: Problem) -> bool:
    return problem.kv.is_paged or problem.kv.is_latent or problem.is_quantised


class Cut:
    """Tiles of arrays that are rearranged once, before the loops."""

    def __init__(self, problem: Problem, tile: TileShape, cleans_all: bool) -> None:
        self.queries, self.keys = Tiled.both(problem, tile)
        self.schedule = by_query(problem, tile)
        idle_keys = idle_tokens.find(problem, Side.KEY)
        idle_queries = idle_tokens.find(problem, Side.QUERY) if cleans_all else None
        cleans_keys = cleans_all or problem.terms.may_hide
        self.query = self.queries.split(problem.query, idle_queries)
        self.key = self.keys.split(problem.key, idle_keys if cleans_keys else None)
        self.value = self.keys.split(problem.value, idle_keys)

    def query_rows(self, group: jax.Array, row: jax.Array) -> Rows:
        return self.queries.rows(group, row)

    def key_tile(self, group: jax.Array, row: jax.Array, at: jax.Array) -> KeyTile:
        index = self.keys.key_group(group), at
        return KeyTile(self.keys.rows(group, at), self.key[index], self.value[index])

    def joined(self, x: jax.Array) -> jax.Array:
        B, T, *_ = self.queries.sizes
        return self.queries.join(x)[:B, :T]


class Gathered:
    """Tiles of one sequence each. A step gathers its keys, and converts them from 8 bits.

    With packed sequences, a tile has one batch row.
    """

    def __init__(self, problem: Problem, tile: TileShape, cleans_all: bool) -> None:
        self.problem = problem
        self.queries, self.keys = Tiled.both(problem, tile)
        self.row_tiles = RowTiles.of(problem, TileRows(1, tile.queries, tile.queries))
        self.schedule = by_row_tiles(problem, self.row_tiles, tile)
        T = problem.sizes.T
        self.tokens = self.row_tiles.spread(jnp.arange(T, dtype=jnp.int32)[None, None])[:, 0]
        query = problem.query
        idle_queries = idle_tokens.find(problem, Side.QUERY) if cleans_all else None
        if (is_idle := idle_tokens.flags(idle_queries, T)) is not None:
            query = jnp.where(is_idle[..., None, None], 0, query)
        self.query = self.queries.split(_tokens_of(query, self.tokens))
        self.sequences = None
        if self.row_tiles.sequence is None:
            self.idle = idle_tokens.find_flags(problem, Side.KEY)
        else:
            self.sequences = SequenceKeys.of(problem, self.row_tiles)
            self.idle = self.sequences.idle

    def query_rows(self, group: jax.Array, row: jax.Array) -> Rows:
        rows = self.queries.rows(group, row)
        return rows._replace(row=_pick(self.tokens, rows.batch[:1], rows.row))

    def key_tile(self, group: jax.Array, row: jax.Array, at: jax.Array) -> KeyTile:
        problem, kv = self.problem, self.problem.kv
        rows = self.keys.rows(group, at)
        batch, index = rows.batch[:, 0], rows.row[0]  # [batch rows, 1] and [1, keys]
        is_used = index < problem.sizes.S
        place: tuple[Numeric, ...] = batch, index
        if (sequences := self.sequences) is not None:
            is_used = (_pick(sequences.start, batch, row) <= index) & (
                index < _pick(sequences.stop, batch, row)
            )
            if kv.is_paged:
                sequence = _pick(self.row_tiles.sequence, batch, row)
                page = _pick(as_int32(kv.table[0]), sequence, index // kv.page_size)
                rows = rows._replace(batch=sequence[..., None])
                place = batch, page, index % kv.page_size
            else:
                rows = rows._replace(row=(index + _pick(sequences.first, batch, row))[None])
                place = batch, rows.row[0]
        if self.idle is not None:
            is_used &= ~_pick(self.idle, rows.batch[:, 0], rows.row[0])

        def read(x: jax.Array) -> jax.Array:
            """[batch rows, keys, heads, ...]. An idle token, which may hold NaN, becomes zeros."""
            tile = _pick(x, *place)
            if self.keys.heads_go_one_by_one and tile.shape[2] > 1:
                head = self.keys.key_group(group) % problem.sizes.K
                tile = jax.lax.dynamic_slice_in_dim(tile, head, 1, 2)
            return jnp.where(
                jnp.expand_dims(is_used, range(2, tile.ndim)), tile, jnp.zeros_like(tile)
            )

        arrays = dataclasses.replace(kv, table=None)
        if _is_read_in_place(problem):
            # XLA on a CPU widens narrow floats before it gathers them. Tied to the step, that stays
            # inside the gather. Otherwise it moves out of the loops, and copies the whole cache.
            arrays, place = jax.lax.optimization_barrier((arrays, place))
        tile = jax.tree.map(read, arrays).dequantised(problem.query.dtype)
        return KeyTile(rows, tile.key.swapaxes(1, 2), tile.value.swapaxes(1, 2))

    def joined(self, x: jax.Array) -> jax.Array:
        B, T, *_ = self.queries.sizes
        places = self.row_tiles.places(T, self.row_tiles.rows.height, 1)
        return _tokens_of(self.queries.join(x)[:B], places)


def _tokens_of(x: jax.Array, tokens: Numeric) -> jax.Array:
    """From [B, length, heads, size], these [B or 1, count]."""
    return _pick(x, jnp.arange(len(x), dtype=jnp.int32)[:, None], tokens)


def _pick(x: Numeric, *index: Numeric) -> jax.Array:
    """`x[index]`. Indices are clipped, so an axis of size 1 serves them all."""
    return jnp.asarray(x).at[index].get(mode="clip", wrap_negative_indices=False)
