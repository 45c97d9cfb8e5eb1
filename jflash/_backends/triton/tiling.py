"""How the forward kernel divides a call among its blocks, as far as shapes decide that."""

from typing import NamedTuple

from jflash._backends.base import Device, ForwardLaunch
from jflash._backends.gpu.pack_gqa import PackGqa, tile_rows
from jflash._backends.triton import tuning
from jflash._backends.triton.tuning import StoredTuning, TritonConfig
from jflash._jax.numbers import ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.row_tiles import RowTiles, TileRows
from jflash._schedule.splits import SplitLimits
from jflash._schedule.walks import Schedule, by_row_tiles
from jflash._sizes import Side

#: With this many keys for each query, a call's keys count as a cache.
_KEYS_A_QUERY = 8
#: Equal walks need no splits if there are this many for each block that can run.
_ENOUGH_WAVES = 4


class Tiling(NamedTuple):
    """The forward kernel's tiles.

    Attributes:
      config: Their size, and how the kernel is compiled.
      pack: The heads and queries that fill one, if the queries are known to be few.
      rows: What a row tile holds. None for a plain call, whose tiles hold a head's next queries.
      stored: Not None if the weights go through global memory.
    """

    config: TritonConfig
    pack: PackGqa | None = None
    rows: TileRows | None = None
    stored: StoredTuning | None = None

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "Tiling":
        config = tuning.of(problem, device).forward
        if not has_row_tiles(problem):
            stored = tuning.for_stored_weights(problem, device)
            return cls(config if stored is None else stored.scores, stored=stored)
        pack = PackGqa.of(problem, config.rows)
        if pack is not None:
            config = tuning.for_few_queries(problem, device, pack.rows)
        return cls(config, pack, tile_rows(problem, pack, config.rows))

    def in_row_tiles(
        self, problem: Problem, device: Device
    ) -> tuple[RowTiles, Schedule, SplitLimits | None]:
        """The row tiles, their walks, and the limits of split-KV if it can be worthwhile."""
        assert self.rows is not None
        row_tiles = RowTiles.of(problem, self.rows)
        schedule = by_row_tiles(problem, row_tiles, self.config.tile(Side.QUERY))
        workers = tuning.workers(problem, device, self.config)
        return row_tiles, schedule, _split_limits(problem, schedule, row_tiles, workers)

    def launch(self, problem: Problem, device: Device) -> ForwardLaunch:
        shape = self.config.rows, self.config.columns
        if self.rows is None:
            return ForwardLaunch(shape)
        *_, limits = self.in_row_tiles(problem, device)
        return ForwardLaunch(shape, self.rows.heads, None if limits is None else "long rows")


def _split_limits(
    problem: Problem, schedule: Schedule, row_tiles: RowTiles, workers: int
) -> SplitLimits | None:
    if not reads_a_cache(problem):
        return None
    B, _, S, N, *_ = problem.sizes
    batch_and_packs = B, N // row_tiles.rows.heads
    columns = ceil_div(S, schedule.tile.keys)
    is_wide = tuning.is_wide(problem)
    limits = SplitLimits.of(schedule, row_tiles, batch_and_packs, workers, columns, is_wide)
    is_balanced = (
        schedule.walks.are_equal and limits.rows * limits.copies >= _ENOUGH_WAVES * workers
    )
    if is_balanced or not limits.extra:
        return None
    if problem.kv.is_paged:  # A cache's capacity must not decide the temporary memory.
        return SplitLimits.of(schedule, row_tiles, batch_and_packs, workers, None, is_wide)
    return limits


def has_row_tiles(problem: Problem) -> bool:
    is_packed = problem.visibility.boundaries is not None
    is_stored = problem.is_quantised or problem.kv.is_latent
    return is_packed or is_stored or problem.batch_invariant or reads_a_cache(problem)


def reads_a_cache(problem: Problem) -> bool:
    """Whether few queries may have many keys. Those are worth splitting, and too many to copy."""
    T, S = problem.sizes.lengths
    return not problem.is_for_backward and (problem.kv.is_paged or T * _KEYS_A_QUERY <= S)
