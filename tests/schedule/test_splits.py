"""The list of splits against the walks that it cuts."""

from unittest import mock

import jax
import numpy as np
import pytest

from jflash._schedule import splits
from jflash._schedule.row_tiles import RowTiles, TileRows
from jflash._schedule.splits import SplitLimits, split
from jflash._schedule.walks import Schedule, TileEncoding, TileShape, Walk

ROWS = TileRows(heads=4, queries=16, height=64)
LEG = 8
PACKS = 4


def schedule_of(steps, skipped, is_ordered):
    tile = TileShape(ROWS.height, splits.LEG_KEYS // LEG)
    words = jax.numpy.stack([steps, skipped], -1)
    encoding = TileEncoding(1 if is_ordered else 2)
    return Schedule(tile, None, None, None, Walk(steps, 0, 0), words, encoding, True, True)


def draw(random, shape, most):
    """Walks that are equal, or of any length, or short but for a few."""
    steps = random.integers(0, most + 1, shape)
    kind = random.integers(3)
    if kind == 0:
        steps[...] = steps.flat[0]
    elif kind == 1:
        steps = np.where(random.random(shape) < 0.1, steps, steps % 4)
    queries = random.choice([0, 1, 1, 1, 3, ROWS.queries], (shape[0], shape[2]))
    skipped = random.integers(0, most - steps + 1)
    return (x.astype(np.int32) for x in (steps, skipped, queries))


@pytest.mark.parametrize(
    ("is_ordered", "fills_waves"), [(False, False), (False, True), (True, False)]
)
@pytest.mark.parametrize(
    ("shape", "workers", "most", "is_bounded"),
    [
        ((1, 1, 1), 264, 3000, False),
        ((1, 1, 40), 132, 500, False),
        ((3, PACKS, 5), 50, 60, True),
        ((2, 1, 30), 3, 9000, True),
    ],
)
def test_splits_cover_the_walks(shape, workers, most, is_bounded, is_ordered, fills_waves):
    zeros = np.zeros(shape, np.int32)
    with mock.patch.object(splits, "_ROWS_OF_LEGS", 2**12):
        limits = SplitLimits.of(
            schedule_of(zeros, zeros, is_ordered),
            RowTiles(ROWS, None, None),
            (shape[0], PACKS),
            workers,
            most if is_bounded else None,
            fills_waves,
        )

    @jax.jit
    def listed(steps, skipped, queries):
        schedule = schedule_of(steps, skipped, is_ordered)
        return split(schedule, RowTiles(ROWS, None, queries), limits)

    random = np.random.default_rng(0)
    split_walks = 0
    for _ in range(60):
        steps, skipped, queries = draw(random, shape, most)
        parts, (total,), (closing,), split_rows = map(np.asarray, listed(steps, skipped, queries))
        assert 1 <= closing <= limits.copies
        assert (len(parts), len(split_rows)) == (limits.parts, limits.split_rows)
        assert (parts[:total, 2] > 0).all()
        assert not parts[total:, 2].any()
        parts = parts[:total]
        used = np.broadcast_to(queries[:, None] * ROWS.heads, shape).ravel()
        taken, want_split = [], []
        for row, (count, before) in enumerate(zip(steps.flat, skipped.flat, strict=True)):
            own = parts[parts[:, 0] == row]
            _, starts, counts, slots = own[np.argsort(own[:, 1])].T
            assert counts.sum() == (max(count, 1) if used[row] else 0)
            np.testing.assert_array_equal(starts, np.cumsum(counts) - counts)
            if len(own) < 2:
                assert (slots == -1).all()
                continue
            np.testing.assert_array_equal(np.diff(slots), used[row])
            taken += range(slots[0], slots[-1] + used[row])
            want_split.append([row, slots[0], len(own)])
            if is_ordered:
                assert not ((before + starts[1:]) % LEG).any()
                assert (counts[1:] <= LEG).all()
        assert len(set(taken)) == len(taken)
        assert set(taken) <= set(range(limits.partial_rows))
        assert split_rows[split_rows[:, 2] > 0].tolist() == want_split
        split_walks += len(want_split)
    assert split_walks


@pytest.mark.parametrize(("rows", "steps", "parts"), [(64, 128, 64), (16, 512, 32), (40, 512, 80)])
def test_equal_walks_fill_whole_waves_if_they_can(rows, steps, parts):
    counts = np.full((1, 1, rows), steps, np.int32)
    schedule = schedule_of(counts, 0 * counts, is_ordered=False)
    row_tiles = RowTiles(ROWS, None, np.full((1, rows), ROWS.queries, np.int32))
    limits = SplitLimits.of(schedule, row_tiles, (1, PACKS), 132, None, fills_waves=True)
    assert split(schedule, row_tiles, limits).total[0] == parts
