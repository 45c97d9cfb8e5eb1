"""How the forward kernel divides a call among its blocks, as far as shapes decide that."""

from typing import NamedTuple

from jflash._backends.base import Device
from jflash._backends.gpu.pack_gqa import PackGqa, tile_rows
from jflash._backends.triton import tuning
from jflash._backends.triton.tuning import StoredTuning, TritonConfig
from jflash._problem.problem import Problem
from jflash._schedule.row_tiles import TileRows

#: With this many keys for each query, a call's keys count as a cache.
_KEYS_A_QUERY = 8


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


def has_row_tiles(problem: Problem) -> bool:
    is_packed = problem.visibility.boundaries is not None
    is_stored = problem.is_quantised or problem.kv.is_latent
    return is_packed or is_stored or problem.batch_invariant or reads_a_cache(problem)


def reads_a_cache(problem: Problem) -> bool:
    """Whether few queries may have many keys. Those are worth splitting, and too many to copy."""
    T, S = problem.sizes.lengths
    return not problem.is_for_backward and (problem.kv.is_paged or T * _KEYS_A_QUERY <= S)
