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
from jflash._backends.hopper.dq_sum import DqArrays, DqSum, Turn
from jflash._backends.hopper.offsets import Offsets
from jflash._backends.mosaic import ptx, tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.logits import TermsReader
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import TermOperands, TermPipelines, TermsPlan
from jflash._backends.mosaic.tile import PER_COLUMN, Ref, Tile, along_columns, zeros
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile
from jflash._jax.numbers import Numeric


class BackwardInputs(NamedTuple):
    """What the kernel reads.

    Attributes:
      query: With dO beside it.
      offsets: As in `Prepared`. Their delta is divided by dropout's gain, which only the finished
        gradients get.
      visits: [B or 1, N or 1, tiles of queries]. `Turn.total`, if dQ's parts take turns.
      earlier_visits: [entries of `tables`, tiles of queries]. `Turn.earlier`, for `DqSum.IN_ORDER`.
    """

    query: GlobalTensor
    key: GlobalTensor
    value: GlobalTensor
    offsets: Ref
    tests: MaskTests
    terms: TermOperands
    tables: SchedulerTables
    visits: Ref
    earlier_visits: Ref


class BackwardOutputs(NamedTuple):
    d_query: DqArrays
    d_key: Ref
    d_value: Ref


class BackwardShared(NamedTuple):
    """A block's shared memory.

    Attributes:
      steps: Each step's queries, with dO beside them.
      offsets: [stages, words]. They arrive with `steps`.
      weights: From dV's warpgroup to dK's, where those differ.
      d_scores: To dQ's warpgroup, if there is one.
      turns: From the producer to that warpgroup, the clerks and the signer.
      d_query: The buffers between that warpgroup and the clerks. Without any, it adds dQ itself.
      sent: For each slot of `turns`, a barrier between the clerks and the signer.
      spare: For each of those buffers, what `ptx.take_back` needs.
      staging: For dK and dV. If it is None, they go through the slot of the values.
    """

    keys: Pipeline
    values: Pipeline
    steps: Pipeline
    offsets: Ref
    weights: Pipeline | None
    d_scores: Pipeline | None
    turns: Pipeline | None
    d_query: Pipeline | None
    sent: Ref
    spare: Ref
    terms: TermPipelines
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
    offsets: Offsets
    dq_sum: DqSum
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

    def place(self, work: WorkTile, j: Numeric) -> Numeric:
        """Where step j lies among those of the work tile's walk, of which the masked come first."""
        return self.scheduler.place(work, j, self.query_heads)

    def queries_at(
        self, work: WorkTile, place: Numeric, tile_at: Callable[[Numeric], Numeric] | None = None
    ) -> QueryTile:
        """Each tile of the walk takes one step for each query head."""
        step = lax.div(place, self.query_heads)
        member = lax.rem(place, self.query_heads)
        tile = (tile_at or self.scheduler.walker(self.inputs.tables, work))(step)
        return QueryTile(tile, work.head * self.query_heads + member)

    def queries(self, n: jax.Array) -> Tile:
        return self.inputs.query.parts(self.shared.steps[n])[0]

    def d_out(self, n: jax.Array) -> Tile:
        return self.inputs.query.parts(self.shared.steps[n])[1]

    def addends(self, place: int, n: jax.Array) -> Ref | None:
        """Step n's offsets in this place for `wgmma.start`, if they are folded."""
        return self.offsets_of(place, n) if self.offsets.is_folded(place) else None

    def per_query(self, place: int, n: jax.Array) -> jax.Array:
        """If they are not, their value at each score."""
        return along_columns(plgpu.load(self.offsets_of(place, n), layout=PER_COLUMN), zeros(64))

    def offsets_of(self, place: int, n: jax.Array) -> Ref:
        return self.offsets.part(self.shared.offsets.at[self.shared.steps.slot(n)], place)

    def turn(self, n: jax.Array) -> Turn:
        return Turn(*ptx.load_words(self.turns.data.at[self.turns.slot(n)], len(Turn._fields)))

    def reader(self, n: jax.Array, half: Numeric) -> TermsReader:
        return TermsReader(self.plan, self.shared.terms, n, n, half, self.inputs.terms.diagonals)

    @property
    def query_heads(self) -> np.int32:
        """How many a work tile serves."""
        return np.int32(self.inputs.query.array.shape[2] // self.scheduler.heads)

    @property
    def turns(self) -> Pipeline:
        assert self.shared.turns is not None
        return self.shared.turns

    @property
    def d_query(self) -> DqArrays:
        return self.outputs.d_query

    @property
    def dq_buffers(self) -> Pipeline:
        assert self.shared.d_query is not None
        return self.shared.d_query

    @property
    def dq_slices(self) -> int:
        return self.config.dq_slices(self.inputs.query.array.shape[3])

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.terms.plan

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.key.array.dtype
