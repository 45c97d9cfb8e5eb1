"""Schedules against the dense mask, and `explain`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jflash
from jflash._masks import Intersection, Visibility, Window
from jflash._reference import visible
from jflash._schedule import TileShape, Walk, by_key, by_query
from tests.cases import INT32_MAX

SIZES = st.integers(1, 40)
REACH = st.none() | st.integers(0, 30) | st.integers(INT32_MAX - 50, INT32_MAX)
OFFSETS = st.integers(-40, 40) | st.sampled_from([-(2**30), 2**30])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(SIZES, SIZES, st.tuples(SIZES, SIZES), st.tuples(REACH, REACH), OFFSETS, SIZES, SIZES)
def test_walks_visit_exactly_the_visible_tiles(T, S, sides, window, offset, queries, keys):
    visibility = Visibility(Intersection((Window(*window),)), offset, queries, keys)
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    (seen,) = visible(1, T, S, local_window_size=window, query_offset=offset, **lengths)
    for build, dense, (height, width) in ((by_query, seen, sides), (by_key, seen.T, sides[::-1])):
        schedule = build(visibility, T, S, TileShape(*sides))
        lo, hi = (x[0, : len(dense), None] for x in schedule.ranges)
        column = np.arange(dense.shape[1])
        np.testing.assert_array_equal((lo <= column) & (column < hi), dense)

        dense = np.pad(dense, ((0, 0), (0, -dense.shape[1] % width)))
        if build is by_key:
            dense = np.pad(dense, ((0, -len(dense) % height), (0, 0)))
        for row, walk in enumerate(map(Walk, *(x[0] for x in schedule.walks))):
            tiles = dense[row * height : (row + 1) * height].reshape(
                -1, dense.shape[1] // width, width
            )
            order = [int(walk.tile(j)) for j in range(walk.count)]
            assert sorted(order) == list(np.flatnonzero(tiles.any((0, 2))))
            assert sorted(order[walk.masked :]) == list(np.flatnonzero(tiles.all((0, 2))))


def explain(implementation, B=2, **options):
    x = jax.ShapeDtypeStruct((B, 8192, 4, 128), jnp.bfloat16)
    return jflash.explain(x, x, x, implementation=implementation, **options)


def test_explain_counts_tiles(implementation):
    dense = explain(implementation)
    assert (dense.implementation, dense.rejected) == (implementation, {})
    assert dense.tiles_visited == dense.tiles_total
    side = int((dense.tiles_total / 8) ** 0.5)
    assert explain(implementation, is_causal=True).tiles_visited == 8 * side * (side + 1) // 2
    assert explain(implementation, local_window_size=0).tiles_visited == 8 * side
    half = explain(implementation, key_value_seq_lengths=jnp.array([4096, 4096]))
    assert 2 * half.tiles_visited == half.tiles_total
    assert f"tiles visited: {half.tiles_visited:,} of {half.tiles_total:,}" in str(half)
    assert explain(implementation, B=0).tiles_total == 0


def test_explain_under_jit(implementation):
    reports = []
    jax.jit(lambda n: reports.append(explain(implementation, query_seq_lengths=n)))(np.ones(2, int))
    assert reports[0].tiles_visited is None
    assert reports[0].tiles_total == explain(implementation).tiles_total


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
