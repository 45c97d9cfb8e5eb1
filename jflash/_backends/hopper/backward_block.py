"""What the backward kernel's warpgroups share: their operands, and the order of their steps.

A work tile is a tile of keys, for a few query heads of one group. Each step takes a tile of 64
queries of one of those heads.

Throughout, `index` counts a block's work tiles, n its steps, and j the steps of one work tile.
`half` says which 64 of a tile's keys are a warpgroup's.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jflash._backends.hopper import tuning
from jflash._backends.mosaic import tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.logits import TermsReader
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import GlobalTensor, Pipeline, open_all
from jflash._backends.mosaic.terms import TermOperands, TermPipelines, TermsPlan
from jflash._backends.mosaic.tile import PER_COLUMN, Ref, along_columns, zeros
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile
from jflash._jax.numbers import Numeric

#: The places in `BackwardShared.per_query`.
LOG_SUM, MINUS_DELTA = range(2)


class BackwardInputs(NamedTuple):
    """What the kernel reads. A weight is exp((value - peak) * factor - log_sum): see `Normaliser`.

    Attributes:
      log_sum: In `TermsPlan.log_unit`, and lowered to give `BackwardConfig.weight_factor`.
      peak: 0 for most queries, or None if for all.
      minus_delta: Divided by dropout's gain, which only the finished gradients get.
      tables: A head word is 0 if all peaks of the work tile's query heads are.
    """

    query: GlobalTensor
    key: GlobalTensor
    value: GlobalTensor
    d_out: GlobalTensor
    log_sum: Ref
    peak: Ref | None
    minus_delta: Ref
    tests: MaskTests
    terms: TermOperands
    tables: SchedulerTables


class BackwardOutputs(NamedTuple):
    d_query: Ref  # dQ or its accumulator. None if the kernel makes no dQ.
    d_key: Ref
    d_value: Ref


class BackwardShared(NamedTuple):
    """A block's shared memory.

    Attributes:
      per_query: [2, stages, 64]. `LOG_SUM` arrives with the queries, and `MINUS_DELTA` with dO.
      weights: From dV's warpgroup to dK's, where those differ.
      d_scores: To dQ's warpgroup, if there is one.
      d_query: Where slices of dQ wait for TMA to add or store them, if it does.
      staging: For dK and dV.
    """

    keys: Pipeline
    values: Pipeline
    queries: Pipeline
    d_outs: Pipeline
    per_query: Ref
    weights: Pipeline | None
    d_scores: Pipeline | None
    terms: TermPipelines
    d_query: Ref
    staging: Ref
    work_tiles: Pipeline
    landed: Ref


class QueryTile(NamedTuple):
    """The queries of a step."""

    tile: Numeric
    head: Numeric


@dataclasses.dataclass(frozen=True)
class BackwardBlock:
    """All that one block of the kernel works with."""

    config: tuning.BackwardConfig
    scheduler: TileScheduler
    counter: Ref | None
    inputs: BackwardInputs
    outputs: BackwardOutputs
    shared: BackwardShared

    def consume(
        self, run: Callable[[jax.Array, WorkTile, jax.Array], None], *pipelines: Pipeline | None
    ) -> None:
        """Calls `run(index, work, its first n)` on each work tile, as a reader of `pipelines`."""

        def counting_steps(index: jax.Array, n: Numeric) -> Numeric:
            run(index, self.work(index), n)
            return n + self.steps(self.work(index))

        open_all(*pipelines)
        tile_scheduler.consume(self.shared.work_tiles, counting_steps, np.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def work(self, index: jax.Array) -> WorkTile:
        """Reads it from shared memory anew, so that no register holds it in between."""
        return tile_scheduler.read(self.shared.work_tiles, index)

    def steps(self, work: WorkTile) -> Numeric:
        return work.walk.count * self.query_heads

    def queries_at(self, work: WorkTile, j: Numeric) -> QueryTile:
        """Each tile of the walk takes one step for each query head."""
        step = lax.div(j, self.query_heads)
        member = lax.rem(j, self.query_heads)
        tile = self.scheduler.tile_at(self.inputs.tables, work, step)
        return QueryTile(tile, work.head * self.query_heads + member)

    def per_query(self, which: int, n: jax.Array) -> jax.Array:
        """`LOG_SUM` or `MINUS_DELTA` at each of step n's scores."""
        values = self.shared.per_query.at[which, self.shared.queries.slot(n)]
        return along_columns(plgpu.load(values, layout=PER_COLUMN), zeros(64))

    def reader(self, n: jax.Array, half: Numeric) -> TermsReader:
        return TermsReader(self.plan, self.shared.terms, n, n, half)

    @property
    def query_heads(self) -> np.int32:
        """How many a work tile serves."""
        return np.int32(self.inputs.query.array.shape[2] // self.scheduler.heads)

    @property
    def gain(self) -> float:
        """The factor that the weights lack, and the finished gradients get."""
        return self.plan.gain / self.config.weight_factor

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.terms.plan

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.key.array.dtype
