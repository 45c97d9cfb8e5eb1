"""The order in which the Hopper kernels hand out their items, on a simulated GPU."""

import heapq
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jflash._schedule.walks import Walk
from jflash._sizes import Side

pytestmark = pytest.mark.needs("mosaic")

BLOCKS, HEADS = 132, 16
TILES = np.arange(128)
STEPS = {
    "causal": [TILES + 1],
    "a long document after short ones": [np.where(TILES < 80, 2, TILES - 79)],
    "a global row": [np.where(TILES == 77, 128, 10)],
    "a long row before a short one": [TILES + 1, TILES % 3 + 1],
    "a long row after short ones": [TILES % 3 + 1] * 3 + [TILES + 1],
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_all_blocks_end_together(name, traced):
    from jflash._backends.mosaic.tile_scheduler import TileScheduler

    counts = np.array(STEPS[name], np.int32)[:, None]
    counts = jnp.asarray(counts) if traced else counts
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), encoding=None)
    scheduler = TileScheduler.of(schedule, len(counts), HEADS, BLOCKS)
    numbers = jnp.arange(counts.size * HEADS)
    heads, ranks = map(np.asarray, scheduler.locate(scheduler.partition(counts), numbers))
    assert sorted(heads * len(TILES) + ranks) == list(range(len(numbers)))

    lengths = -np.sort(-np.asarray(counts[:, 0]))[heads // HEADS, ranks]
    ends = [0] * BLOCKS
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    assert max(ends) <= 1.05 * lengths.sum() / BLOCKS


@pytest.mark.parametrize("together", [1, 3, 7, 80])
@pytest.mark.parametrize("traced", [False, True])
def test_heads_that_go_together_keep_their_ranks_in_order(together, traced):
    """Work tiles that wait for their head's earlier ranks rely on that."""
    from jflash._backends.mosaic.tile_scheduler import TileScheduler

    counts = np.array(STEPS["a long row after short ones"], np.int32)[:, None]
    counts = jnp.asarray(counts) if traced else counts
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), encoding=None)
    scheduler = TileScheduler.of(schedule, len(counts), 20, BLOCKS, heads_together=together)
    numbers = jnp.arange(counts.size * 20)
    heads, ranks = map(np.asarray, scheduler.locate(scheduler.partition(counts), numbers))
    for head in range(80):
        assert list(ranks[heads == head]) == list(TILES)


@pytest.mark.parametrize("side", Side)
@pytest.mark.parametrize(("tiles", "heads"), [(66, 12), (64, 16), (33, 21), (300, 3), (5, 9)])
def test_folded_walks_take_each_step_once_and_share_their_columns(tiles, heads, side):
    from jflash._backends.mosaic.folded_walks import FoldedWalks
    from jflash._backends.mosaic.tile_scheduler import SchedulerTables

    counts = np.arange(tiles, 0, -1, dtype=np.int32)[None, None]
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), encoding=None, side=side)
    scheduler = FoldedWalks.in_two_rounds(schedule, 1, heads, BLOCKS)
    entries = jnp.stack([np.arange(tiles), *[counts[0, 0]] * 3], -1)
    tables = SchedulerTables(entries, jnp.ones((1, 1)), None)

    def walk(number):
        work = scheduler.look_up(tables, number)
        places = jax.vmap(lambda j: scheduler.place(work, j, 1))(jnp.arange(tiles))
        # Walks over keys share the first column, and so mirror those over queries.
        columns = work.tile + places if side is Side.KEY else tiles - 1 - places
        return work.head, work.tile, columns

    walks = map(np.asarray, jax.vmap(walk)(jnp.arange(tiles * heads)))
    free_at, work_tiles, loads = [0] * BLOCKS, set(), set()
    for head, tile, queries in zip(*walks, strict=True):
        queries = queries[: tiles - tile]
        assert sorted(queries) == list(range(tile, tiles))
        work_tiles.add((head, tile))
        start = heapq.heapreplace(free_at, free_at[0] + len(queries))
        loads |= {(head, query, start + j) for j, query in enumerate(queries)}
    assert len(work_tiles) == tiles * heads
    if tiles == 66:  # Four heads fill two rounds, and each round reads a tile once.
        assert len(loads) == heads * (66 + 33)
        assert max(free_at) == min(free_at)


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 1024), min_size=1, max_size=70),
    st.sampled_from([1, 2, 8, 12]),
    st.booleans(),
)
def test_stream_k_shares_out_each_step_once_and_evenly(steps, heads, traced):
    """So decoding takes the time of its lengths, however unequal they are."""
    from jflash._backends.mosaic.stream_k import StreamK
    from jflash._backends.mosaic.tile_scheduler import SchedulerTables

    counts = np.maximum(np.array(steps, np.int32), 1)[:, None, None]
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), encoding=None)
    scheduler = StreamK.of(schedule, len(steps), heads, BLOCKS)
    entries = jnp.stack([0 * counts, counts, counts // 2, counts // 3], -1).reshape(-1, 4)
    plan = jnp.asarray(scheduler.partition(jnp.asarray(counts) if traced else counts))
    tables = SchedulerTables(entries, jnp.ones((1, 1)), plan if len(steps) > 1 else None)

    def items_of_a_block():
        numbers = scheduler.first_number(tables, None) + jnp.arange(scheduler.rows + 1)
        items = jax.vmap(lambda number: scheduler.look_up(tables, number))(numbers)
        return items, jax.vmap(lambda x: scheduler.teams_of(tables, scheduler.row_of(x)))(items)

    every = jax.jit(jax.vmap(items_of_a_block, axis_size=BLOCKS, axis_name="block"))()
    items, (first, last) = jax.tree.map(np.asarray, every)
    runs = np.minimum.accumulate(items.walk.count > 0, axis=1)  # A block stops at its first zero.
    loads = (items.walk.count * runs).sum(1)
    assert loads.max() == -(-heads * counts.sum() // BLOCKS)

    visits = np.zeros((3, len(steps), heads, 1024), int)
    for at in zip(*np.nonzero(runs), strict=True):
        for kind, count in enumerate(items.walk):
            visits[kind, items.batch[at], items.head[at], items.start[at] :][: count[at]] += 1
    for visited, whole in zip(visits, (counts, counts // 2, counts // 3), strict=True):
        assert (visited == (np.arange(1024) < whole)).all()
    teams = np.nonzero(runs)[0] // scheduler.team_size
    assert ((first[runs] <= teams) & (teams <= last[runs])).all()
    assert round((1 / (last - first + 1)[runs]).sum()) == len(steps) * heads


@pytest.mark.parametrize(
    ("steps", "span"),
    [
        ([128] * 64, 128),
        ([64] * 128, 128),
        ([512] * 16, 128),
        ([128] * 50, 97),
        ([128] * 63 + [127], 125),
    ],
)
def test_stream_k_aligns_its_spans_with_equal_rows(steps, span):
    from jflash._backends.mosaic.stream_k import StreamK

    counts = np.int32(steps)[:, None, None]
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), encoding=None)
    scheduler = StreamK.of(schedule, len(steps), 2, BLOCKS, slack=9)
    assert scheduler.partition(counts)[-1] == scheduler.partition(jnp.asarray(counts))[-1] == span
