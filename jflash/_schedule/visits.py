"""Which rows of tiles visit each column, for a kernel whose rows add into one sum for each column.

The results have a number for each tile, so they are only for grids that are `Grid.is_short`. An
empty row counts as visiting column 0, as it does in a kernel.
"""

from typing import NamedTuple

import numpy as np

from jflash._jax.numbers import Numeric, array_module
from jflash._schedule.conditions import take
from jflash._schedule.walks import FULL, SKIPPED, Schedule, TileEncoding, Walk, by_length


class Descending(NamedTuple):
    """Walks that all go from their last column to their first.

    Attributes:
      schedule: It lists masked tiles first, as ever.
      shifts: The step of each listed walk to begin at. From its end it wraps around.
    """

    schedule: Schedule
    shifts: Numeric


def visited(schedule: Schedule, columns: int) -> Numeric:
    """[B, N, rows of tiles, columns], as int32. It has the heads of the schedule's tests."""
    is_first = np.arange(columns)[None, None, None] == 0
    is_visited = schedule.kinds(columns) < SKIPPED
    return (is_visited | (~is_visited.any(-1, keepdims=True) & is_first)).astype(np.int32)


def earlier_visits(schedule: Schedule, visits: Numeric) -> Numeric:
    """For each tile of `visited`, how many earlier rows visit its column, going `longest_first`."""
    xp = array_module(visits)
    visits = _of_walks(schedule, visits)
    order = by_length(visits.sum(-1, dtype=np.int32))
    visits = xp.take_along_axis(visits, order[..., None], axis=2)
    return xp.cumsum(visits, axis=2, dtype=np.int32) - visits


def descending(schedule: Schedule, columns: int) -> Descending:
    """A walk becomes masked tiles, one run of full tiles, and then all the rest as masked tiles."""
    kinds = _of_walks(schedule, schedule.kinds(columns))[..., ::-1]
    xp = array_module(kinds)

    def from_first(x: Numeric) -> Numeric:
        return xp.cumsum(x, axis=-1, dtype=np.int32) > 0

    has_begun = from_first(kinds == FULL)
    has_ended = from_first(has_begun & (kinds < FULL))
    after, before, within, skipped = map(np.int32, range(4))
    parts = xp.where(has_ended, after, xp.where(has_begun, within, before))
    parts = xp.where(kinds == SKIPPED, skipped, parts)
    shifts, masked, count = ((parts <= x).sum(-1, dtype=np.int32) for x in (after, before, within))
    keys = parts * columns + np.arange(columns, dtype=np.int32)[None, None, None]
    words = columns - 1 - xp.sort(keys, axis=-1, stable=False) % columns
    words = xp.where(count[..., None] > 0, words, 0)
    walks = Walk(count, masked, masked * int(schedule.rest is not None))
    if schedule.listed is None:
        return Descending(
            schedule._replace(walks=walks, words=words, encoding=TileEncoding(None)), shifts
        )

    patterns = _of_walks(schedule, schedule.on_grid(schedule.listed[0].pattern, 0, columns))
    B, N, rows = count.shape
    listing = xp.stack([words, take(patterns, words)], -1).reshape(B, N, -1, 2)
    starts = xp.broadcast_to(np.arange(rows, dtype=np.int32) * columns, count.shape)
    return Descending(
        schedule._replace(walks=walks, words=starts[..., None], listing=listing), shifts
    )


def _of_walks(schedule: Schedule, x: Numeric) -> Numeric:
    """From [B, N, ...], one head for each group that shares a walk."""
    return x[:, :: max(x.shape[1] // schedule.walks.count.shape[1], 1)]
