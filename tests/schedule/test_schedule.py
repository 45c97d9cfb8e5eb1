"""Schedules against the dense mask."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflash
from jflash import masks
from jflash._jax.sharding import with_batch_axes
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem
from jflash._problem.visibility import Visibility
from jflash._schedule import conditions, visits, walks
from jflash._schedule.conditions import Rows
from jflash._schedule.walks import TileShape, by_key, by_query
from jflash._selfcheck.reference import visible
from jflash._static import StaticInt
from tests.support import with_reference
from tests.support.cases import INT32_MAX
from tests.support.with_reference import blocks, causal, chance, prefix, runs, segments, window

SIZES = st.integers(1, 40)
REACH = st.none() | st.integers(0, 30) | st.integers(INT32_MAX - 50, INT32_MAX)
OFFSETS = st.integers(-40, 40) | st.sampled_from([-(2**30), 2**30])


def build(by, visibility, T, S, tile):
    query, key = (np.zeros((1, length, 1, 1)) for length in (T, S))
    ids = np.zeros(1, np.int32), np.zeros((1, 1), np.int32)
    return by(
        Problem(query, KeyValues(key, key), 1.0, with_batch_axes(visibility, 1), *ids),
        TileShape(*tile),
    )


def by_tile(seen, by, tile):
    """The dense mask as [rows of tiles, rows, columns of tiles, columns]."""
    dense, (height, width) = (seen, tile) if by is by_query else (seen.T, tile[::-1])
    dense = np.pad(dense, ((0, 0), (0, -dense.shape[1] % width)))
    dense = np.pad(
        dense, ((0, -len(dense) % height), (0, 0)), "edge" if by is by_query else "constant"
    )
    return dense.reshape(-1, height, dense.shape[1] // width, width)


def routes(schedule):
    """For each row of tiles: those it visits, the full ones, and those that its ranges decide."""
    for *walk, words in zip(
        *(np.asarray(x)[0, 0] for x in (*schedule.walks, schedule.words)), strict=True
    ):
        count, masked, irregular = walk
        with mock.patch.object(walks, "jnp", np):
            order = [int(schedule.encoding.tile(words.__getitem__, j)) for j in range(count)]
        yield sorted(order), sorted(order[masked:]), order[irregular:masked]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(SIZES, SIZES, st.tuples(SIZES, SIZES), st.tuples(REACH, REACH), OFFSETS, SIZES, SIZES)
def test_walks_visit_exactly_the_visible_tiles(T, S, tile, reach, offset, queries, keys):
    visibility = Visibility(
        masks.Window(*reach), StaticInt(offset), (StaticInt(queries), StaticInt(keys))
    )
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    seen = visible(1, T, S, local_window_size=reach, query_offset=offset, **lengths)[0, 0]
    for by in (by_query, by_key):
        schedule, dense = build(by, visibility, T, S, tile), by_tile(seen, by, tile)
        lo, hi = (x[0, 0, :, None] for x in schedule.ranges)
        column = np.arange(dense[0, 0].size)
        np.testing.assert_array_equal((lo <= column) & (column < hi), dense.reshape(len(lo), -1))
        for tiles, (visited, full, _) in zip(dense, routes(schedule), strict=True):
            assert visited == list(np.flatnonzero(tiles.any((0, 2))))
            assert full == list(np.flatnonzero(tiles.all((0, 2))))


def checked_routes(paired, T, S, tile, by, most_listed):
    """Checks that the schedule is right. Returns how many tiles it visits, and how many it must."""

    @jax.jit
    def made(mask):
        schedule = build(by, Visibility(mask, StaticInt(0)), T, S, tile)
        static.append(schedule.encoding)
        rows = Rows(*np.ix_([0], [0], range(len(dense) * dense.shape[1])))
        tiles, width = dense.shape[2:]
        seen = jax.vmap(lambda tile: schedule.sees(rows, tile, width)[0, 0], out_axes=1)(
            np.arange(tiles)
        )
        return schedule._replace(encoding=None, rest=None), seen

    static, dense = [], by_tile(visible(1, T, S, mask=paired)[0, 0], by, tile)
    with mock.patch.object(conditions, "MOST_LISTED", most_listed):
        schedule, seen = jax.device_get(made(paired.mask))
    np.testing.assert_array_equal(seen.reshape(dense.shape), dense)
    lo, hi = (x[0, 0, :, None] for x in schedule.ranges)
    in_range = ((lo <= np.arange(seen[0].size)) & (np.arange(seen[0].size) < hi)).reshape(
        dense.shape
    )
    for row, (visited, full, regular) in enumerate(routes(schedule._replace(encoding=static[0]))):
        assert set(np.flatnonzero(dense[row].any((0, 2)))) <= set(visited)
        assert len(set(visited)) == len(visited)
        assert dense[row][:, full].all()
        assert (dense[row] == in_range[row])[:, regular].all()
    return schedule.walks.count.sum(), dense.any((1, 3)).sum()


def mask_and_sizes(random, tile_sides, linear):
    T, S, *tile = map(int, (*random.integers(1, 90, 2), *random.integers(*tile_sides, 2)))
    return with_reference.random_mask(random, 1, 1, T, S, linear=linear), T, S, tile


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_schedules_of_random_masks(seed):
    random = np.random.default_rng(seed)
    paired, T, S, tile = mask_and_sizes(random, (1, 40), linear=seed % 2)
    checked_routes(
        paired, T, S, tile, random.choice([by_query, by_key]), most_listed=random.choice([0, 99])
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_visits_and_descending_walks(seed):
    """A wrong count would make the Hopper backward kernel drop a part of dQ, or wait for ever."""
    paired, T, S, tile = mask_and_sizes(np.random.default_rng(seed), (4, 30), linear=seed % 2)
    dense = by_tile(visible(1, T, S, mask=paired)[0, 0], by_key, tile)
    columns = dense.shape[2]

    @jax.jit
    def made(mask):
        usual = build(by_key, Visibility(mask, StaticInt(0)), T, S, tile)
        static.append(usual.encoding)
        schedule, shifts = visits.descending(usual, columns)
        never_empty = schedule.walks._replace(count=jnp.maximum(schedule.walks.count, 1))
        entries = schedule._replace(walks=never_empty).longest_first()
        visited = visits.visited(usual, columns)
        counted = visited, visits.earlier_visits(usual, visited)
        return usual._replace(encoding=None, rest=None), entries, shifts, *counted

    static = []
    usual, *arrays = jax.device_get(made(paired.mask))
    entries, shifts, visited, earlier = (x[0, 0] for x in arrays)
    wanted = [tiles or [0] for tiles, _, _ in routes(usual._replace(encoding=static[0]))]
    so_far = np.zeros(columns, int)
    for (row, count, masked, _, *words), before in zip(entries, earlier, strict=True):
        assert list(np.roll(words[:count], -shifts[row])) == wanted[row][::-1]
        assert list(np.flatnonzero(visited[row])) == wanted[row]
        assert not usual.walks.count[0, 0, row] or dense[row][:, words[masked:count]].all()
        np.testing.assert_array_equal(before, so_far)
        so_far[wanted[row]] += 1


SHUFFLED = runs((70, 21, 3, 40, 99, 9, 0, 33, 41, 25))


@pytest.mark.parametrize("by", [by_query, by_key])
@pytest.mark.parametrize(
    ("paired", "most_listed"),
    [
        (causal() & segments(SHUFFLED), 0),
        (causal() & segments(SHUFFLED), 99),
        (segments(SHUFFLED * 257), 0),  # They would all share a bucket.
        (blocks(chance(0.3, 7, 8), (19, 17)), 0),
        (segments(runs((0, 32, 1, 32, 0, 16, 2, 16, 1, 32))), 99),
        (segments(np.arange(128) // 25 % 3), 99),
        (causal() & (window(10, None) | prefix(3)), 0),
        (
            window(4, 4)
            | with_reference.array(np.arange(128) < 2)
            | with_reference.array(np.arange(128)[:, None] > 99),
            0,
        ),
        (blocks(chance(0.2, 11, 26), (12, 5)), 0),
        (with_reference.array(chance(0.01, 128, 128)), 0),
        (with_reference.function(lambda b, n, i, j: (i + j) % 50 == 0), 0),
    ],
    ids=str,
)
def test_no_empty_tile_is_visited(paired, most_listed, by):
    visited, needed = checked_routes(paired, 128, 128, (8, 16), by, most_listed)
    assert visited == needed < 128


@pytest.mark.parametrize(
    "mask",
    [
        masks.Segments(runs((1, 1024, 2, 1024, 0, 1024, 1, 1024))),
        masks.Blocks(np.arange(4) != np.full((2, 4, 1), 2), 1024),
        masks.FromFunction(lambda b, n, i, j: j // 1024 != 2),
        np.arange(4096) // 1024 != 2,
        np.tile(np.arange(4096) // 1024 != 2, (4096, 1)),
    ],
    ids=["segments", "blocks", "function", "keys", "booleans"],
)
def test_tiles_between_visible_ones_are_not_read(mask, implementation):
    x = np.ones((1, 4096, 2, 72), jnp.bfloat16)
    poisoned = np.where(np.arange(4096)[:, None, None] // 1024 == 2, x * np.nan, x).astype(x.dtype)

    @jax.jit
    def attend(query, value, mask):
        attend = functools.partial(jflash.attention, mask=mask, implementation=implementation)
        out, pull_back = jax.vjp(lambda q: attend(q, query, value), query)
        return out, *pull_back(query)

    for result in attend(x, poisoned, mask):
        assert np.isfinite(result[:, 3072:]).all()


@pytest.mark.parametrize("traced", [False, True])
def test_hidden_tiles_are_not_read(traced, implementation, dtype):
    """NaN in a tile that is visited would spread, even where it is masked."""
    x = np.ones((1, 4096, 1, 16), dtype)
    poisoned = x.copy()
    poisoned[:, 2048:] = np.nan

    def attend(offset):
        options = {"is_causal": True, "query_offset": offset, "implementation": implementation}
        out, pull_back = jax.vjp(lambda q: jflash.attention(q, x, poisoned, **options), x)
        return out, *pull_back(x)

    for result in (jax.jit(attend) if traced else attend)(0):
        assert np.isfinite(result[:, :1024]).all()
