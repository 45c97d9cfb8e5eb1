"""How the forward pass divides a call among its blocks. It loads no Pallas, for `explain`."""

from typing import NamedTuple

from jflash._backends.base import ForwardLaunch, Splitting
from jflash._backends.gpu import pack_gqa
from jflash._backends.hopper import costs, tuning
from jflash._backends.hopper.tuning import ForwardConfig, NarrowConfig
from jflash._jax.numbers import ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.splits import SplitLimits
from jflash._schedule.walks import Schedule, by_query, by_row_tiles
from jflash._sizes import Side


class Division(NamedTuple):
    """The kernel, its tiles, and how the blocks share them.

    Attributes:
      config: Its type tells the kernel.
      row_tiles: The tiles of queries.
      is_plain: Whether each of those holds the next queries of one head.
      schedule: Their walks.
      is_stream_k: Whether the blocks take equal spans of all steps.
      limits: Not None if they take their work from a list, which may split the long rows.
    """

    config: ForwardConfig | NarrowConfig
    row_tiles: RowTiles
    is_plain: bool
    schedule: Schedule
    is_stream_k: bool = False
    limits: SplitLimits | None = None

    @classmethod
    def of(cls, problem: Problem, cores: int) -> "Division":
        B, _, S, N, *_ = problem.sizes
        config = tuning.narrow(problem) or tuning.forward(problem, cores)
        tile = config.tile
        pack = tuning.pack(problem)
        row_tiles = RowTiles.of(problem, pack_gqa.tile_rows(problem, pack, tile.queries))
        is_packed = row_tiles.sequence is not None
        is_plain = not (pack or problem.batch_invariant or is_packed)
        schedule = by_query(problem, tile) if is_plain else by_row_tiles(problem, row_tiles, tile)
        whole_rows = cls(config, row_tiles, is_plain, schedule)

        packs = N // row_tiles.rows.heads
        columns = ceil_div(S, tile.keys)
        slowdown = costs.stream_k_slowdown(problem, tile, Side.QUERY)
        wants_splits = pack or costs.stream_k_pays(schedule, B, packs, cores, columns, slowdown)
        if not (wants_splits or is_packed):
            return whole_rows
        may_mix = is_packed and not problem.visibility.has_single_queries
        if not (may_mix or problem.batch_invariant):
            return whole_rows._replace(is_stream_k=True)
        bound = None if problem.kv.is_paged else columns
        is_wide = tuning.is_wide(problem.sizes)
        limits = SplitLimits.of(schedule, row_tiles, (B, packs), cores, bound, fills_waves=is_wide)
        if problem.is_for_backward and not wants_splits:  # No sequence is decoding.
            limits = limits.without_splits()
        return whole_rows._replace(limits=limits)

    @property
    def launch(self) -> ForwardLaunch:
        splitting: Splitting | None = "stream-K" if self.is_stream_k else None
        if self.limits is not None and self.limits.extra:
            splitting = "long rows"
        return ForwardLaunch(self.config.tile[:2], self.row_tiles.rows.heads, splitting)
