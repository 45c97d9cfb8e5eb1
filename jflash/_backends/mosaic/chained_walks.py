"""A tile scheduler for work tiles that may wait for any with a lower number."""

import dataclasses
import math

import jax
from jax import lax

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile
from jflash._jax.numbers import Numeric, array_module
from jflash._schedule.walks import Schedule

#: About how many microseconds a turn takes to pass from one block to the next.
_HANDOVER = 3.0


@dataclasses.dataclass(frozen=True)
class ChainedWalks(TileScheduler):
    """All numbers come from the counter, so a block that the GPU has not yet started holds none.

    Attributes:
      shifts: [B or 1, N or 1, rows of tiles]. A walk begins at this step, and wraps around from
        its end. The shift is the last word of a work tile's entry, and its `WorkTile.start`.
    """

    shifts: Numeric = 0

    @classmethod
    def shifted(
        cls, schedule: Schedule, shifts: Numeric, batch: int, heads: int, cores: int, time: float
    ) -> "ChainedWalks":
        """For work tiles of about this many microseconds, each of which follows the one before it.

        Heads go together, so that a head's next work tile begins a handover after its last. Any
        later, the L2 cache may have lost its queries. So the closing heads are few too.
        """
        together = min(math.ceil(_HANDOVER * cores / time), batch * heads)
        closing = 1 if schedule.walks.are_equal else 1.5
        options = {"shifts": shifts, "heads_together": together, "closing": closing}
        return cls.of(schedule, batch, heads, cores, is_dynamic=True, **options)

    def entries(self, schedule: Schedule) -> Numeric:
        xp = array_module(schedule.words, self.shifts)
        shifts = xp.broadcast_to(self.shifts, schedule.walks.count.shape)[..., None]
        words = xp.concatenate([schedule.words, shifts], -1)
        return super().entries(schedule._replace(words=words))

    def first_number(self, tables: SchedulerTables, counter: Ref | None) -> jax.Array:
        return ptx.take_ticket(counter)

    @property
    def stride(self) -> int:
        return 0

    def look_up(self, tables: SchedulerTables, number: jax.Array) -> WorkTile:
        work = super().look_up(tables, number)
        return work._replace(start=tables.entries[work.entry, tables.entries.shape[1] - 1])

    def place(self, work: WorkTile, j: Numeric, repeats: Numeric) -> Numeric:
        place = j + work.start * repeats
        steps = work.walk.count * repeats
        return lax.select(place < steps, place, place - steps)
