"""Decides how the backward kernel shares its work among the blocks, and how they sum dQ."""

import dataclasses
import functools

import numpy as np

from jflash._backends.gpu import tables
from jflash._backends.hopper import costs, tuning
from jflash._backends.hopper.backward_choices import Choices
from jflash._backends.hopper.dq_sum import DqArrays, DqSum
from jflash._backends.mosaic.chained_walks import ChainedWalks
from jflash._backends.mosaic.folded_walks import FoldedWalks
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import Numeric, ceil_div
from jflash._problem.problem import Problem
from jflash._schedule import visits
from jflash._schedule.conditions import MOST_LISTED
from jflash._schedule.walks import Schedule
from jflash._sizes import Side

#: The most tiles of a head for `DqSum.IN_ORDER`, which has two words for each.
_MOST_IN_ORDER = 2**19


@dataclasses.dataclass(frozen=True)
class BackwardPlan:
    """For a kernel that makes `heads` heads of dK and dV on this many multiprocessors."""

    problem: Problem
    schedule: Schedule
    heads: int
    cores: int

    @functools.cached_property
    def split(self) -> StreamK | None:
        """If Stream-K pays."""
        slowdown = costs.stream_k_slowdown(self.problem, self.schedule.tile, Side.KEY)
        if not costs.stream_k_pays(self.schedule, *self._sharing, self._columns, slowdown):
            return None
        return StreamK.of(self.schedule, *self._sharing).for_adding_up(self.schedule)

    @functools.cached_property
    def dq_sum(self) -> DqSum:
        problem = self.problem
        config = tuning.backward(problem, makes_dq=True)
        can_finish = config.dq_stages > 0 and problem.has_all_keys and not problem.is_unrounded
        can_take_turns = can_finish and self._columns <= MOST_LISTED
        if tables.need_row_sums(problem):  # The reduction kernel visits the queries anyway.
            return DqSum.ELSEWHERE
        if can_finish and config.keys >= problem.sizes.S:
            return DqSum.NEEDLESS
        is_small = self.schedule.walks.count.shape[2] * self._columns <= _MOST_IN_ORDER
        can_keep_order = can_take_turns and is_small and not self.split
        if problem.reproducible:
            return DqSum.IN_ORDER if can_keep_order else DqSum.ELSEWHERE
        if can_keep_order and self._choices.gains_by_order:
            return DqSum.IN_ORDER
        if can_take_turns and self._choices.gains_by_turns:
            return DqSum.ON_ARRIVAL
        return DqSum.ELSEWHERE if self._choices.gains_by_reduction else DqSum.ZEROED

    @property
    def config(self) -> tuning.BackwardConfig:
        return tuning.backward(self.problem, makes_dq=self.dq_sum is not DqSum.ELSEWHERE)

    @property
    def dq_shapes(self) -> DqArrays:
        return DqArrays.shapes(self.problem, self.dq_sum)

    @property
    def zeroed(self) -> DqArrays:
        """Those of `dq_shapes` that need zeros. dQ needs them where no work tile visits it."""
        finished, accumulator, counters = self.dq_shapes
        if isinstance(self.visits, np.ndarray) and self.visits.all():
            finished = None
        return DqArrays(finished, accumulator if self.dq_sum is DqSum.ZEROED else None, counters)

    @functools.cached_property
    def visits(self) -> Numeric | None:
        """How many work tiles visit each tile of queries, if the kernel finishes dQ."""
        if self.dq_shapes.finished is None:
            return None
        return self._visited.sum(2, dtype=np.int32)

    @property
    def earlier_visits(self) -> Numeric | None:
        """As in `BackwardInputs`."""
        if self.dq_sum is not DqSum.IN_ORDER:
            return None
        return visits.earlier_visits(self.schedule, self._visited).reshape(-1, self._columns)

    def scheduler(self) -> tuple[TileScheduler, Schedule]:
        """With the schedule that it follows."""
        schedule = self.schedule
        if self.split:
            return self.split, schedule
        if self.dq_sum is DqSum.IN_ORDER:
            schedule, shifts = visits.descending(schedule, self._columns)
            counts = schedule.walks.count
            tiles = counts.mean() if isinstance(counts, np.ndarray) else self._columns / 2
            steps = max(tiles, 1) * self.problem.sizes.N / self.heads
            time = steps * costs.backward_step(self.problem, schedule.tile)
            return ChainedWalks.shifted(schedule, shifts, *self._sharing, time), schedule
        if self._choices.gains_by_folding and not self.dq_sum.takes_turns:
            return FoldedWalks.in_two_rounds(schedule, *self._sharing), schedule
        return TileScheduler.of(schedule, *self._sharing), schedule

    @property
    def _choices(self) -> Choices:
        return Choices(self.problem, self.schedule, self.heads, self.cores)

    @functools.cached_property
    def _visited(self) -> Numeric:
        return visits.visited(self.schedule, self._columns)

    @property
    def _sharing(self) -> tuple[int, int, int]:
        return self.problem.sizes.B, self.heads, self.cores

    @property
    def _columns(self) -> int:
        return ceil_div(self.problem.sizes.T, self.schedule.tile.queries)
