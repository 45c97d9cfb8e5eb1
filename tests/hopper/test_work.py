"""The order in which the Hopper kernels hand out their items, on a simulated GPU."""

import heapq
import types

import jax.numpy as jnp
import numpy as np
import pytest

from jflash._schedule import Walk
from tests.gpu import needs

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
    needs((0, 11, 2), "absl")
    from jflash._backends.hopper.work import Queue

    counts = np.array(STEPS[name], np.int32)[:, None]
    counts = jnp.asarray(counts) if traced else counts
    schedule = types.SimpleNamespace(walks=Walk(counts, counts, counts), route=None)
    queue = Queue.of(schedule, len(counts), HEADS, BLOCKS)
    numbers = jnp.arange(counts.size * HEADS)
    heads, ranks = map(np.asarray, queue.locate(queue.plan(counts), numbers))
    assert sorted(heads * len(TILES) + ranks) == list(range(len(numbers)))

    lengths = -np.sort(-np.asarray(counts[:, 0]))[heads // HEADS, ranks]
    ends = [0] * BLOCKS
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    assert max(ends) <= 1.05 * lengths.sum() / BLOCKS
