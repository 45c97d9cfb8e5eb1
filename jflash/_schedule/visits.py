"""Which rows of tiles visit each column, for a kernel whose rows add into one sum for each column.

The results have a number for each tile, so they are only for grids that are `Grid.is_short`. An
empty row counts as visiting column 0, as it does in a kernel.
"""

from typing import NamedTuple

import numpy as np

from jflash._jax.numbers import Numeric, array_module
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
    """[B, N, rows of tiles, columns], as int32."""
    is_first = np.arange(columns)[None, None, None] == 0
    is_empty = schedule.walks.count[..., None] == 0
    return ((schedule.kinds(columns) < SKIPPED) | (is_empty & is_first)).astype(np.int32)


def earlier_visits(visits: Numeric) -> Numeric:
    """For each tile of `visited`, how many earlier rows visit its column, going `longest_first`."""
    xp = array_module(visits)
    order = by_length(visits.sum(-1, dtype=np.int32))
    visits = xp.take_along_axis(visits, order[..., None], axis=2)
    return xp.cumsum(visits, axis=2, dtype=np.int32) - visits


def descending(schedule: Schedule, columns: int) -> Descending:
    """A walk becomes masked tiles, one run of full tiles, and then all the rest as masked tiles."""
    kinds = schedule.kinds(columns)[..., ::-1]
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
    listed = schedule._replace(
        walks=Walk(count, masked, masked * int(schedule.rest is not None)),
        words=xp.where(count[..., None] > 0, words, 0),
        encoding=TileEncoding(None),
    )
    return Descending(listed, shifts)
