"""Ends a work tile of the narrow kernel: merges its warps' results, and then a row's splits.

The last block to end its split merges them all, so a decoding step is a single launch.

A partial result in memory is a *record* for each query: its reference and its total, eight times
each in turn, and then its sums. The first warpgroup merges records. It cuts their sums into runs,
and takes each run as one of its 64 rows, so that all threads have work however few the queries are.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.hopper.narrow_operands import NarrowInputs, NarrowOutputs
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.partial_result import PartialResult
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.tile import (
    MMA,
    Ref,
    along_rows,
    row_numbers,
    side_by_side,
    strips,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import WorkTile, divide
from jflash._jax.numbers import Numeric, round_up

_STATS = 16
#: The splits that are read at once take up to this many registers.
_REGISTERS = 144


def record_size(Hv: int) -> int:
    """Four spare floats put the records of neighbouring queries into different banks."""
    return _STATS + round_up(Hv, 16) + 4


@dataclasses.dataclass(frozen=True)
class NarrowEpilogue:
    """`sums` is as in `NarrowShared`."""

    scheduler: StreamK
    inputs: NarrowInputs
    outputs: NarrowOutputs
    sums: Pipeline

    def prepare(self, work: WorkTile) -> None:
        """The first warpgroup calls this at a work tile's start."""
        first, last = self.teams(work)
        branches.when(first < last, lambda: ptx.expect_arrival(self.counter(first)))

    def hand_over(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        peak: jax.Array,
        totals: jax.Array,
        sums: jax.Array,
    ) -> None:
        """Each warpgroup writes its warps' records."""
        rows = peak.shape[1]
        row = plgpu.broadcasted_iota(jnp.int32, peak.shape, 0, layout=MMA)
        stats = lax.select(row & 1 == 0, peak, totals)
        first = 4 * rows * self.record * warpgroup
        has_8_bits = self.inputs.value.array.dtype.itemsize == 1
        self.sums.acquire(index)
        ptx.store_transposed(self.sums.data, first, self.record, stats, rows, False)
        ptx.store_transposed(self.sums.data, first + _STATS, self.record, sums, rows, has_8_bits)
        self.sums.publish(index)

    def finish(self, index: jax.Array, work: WorkTile, value_scale: Numeric) -> None:
        """For the first warpgroup."""
        scheduler = self.scheduler
        height = self.inputs.rows.rows.height
        warps = self.sums.data.shape[0] // (height * self.record)
        query, run = divide(row_numbers(0), self.runs)
        places = self.places(work, query)

        def read(records: Ref, first: Numeric, is_past: Numeric = 0) -> PartialResult:
            """`is_past` has all bits set to read nothing."""
            at = (first + query) * self.record | places >> 31 | is_past
            stats = side_by_side(ptx.even_and_odd(ptx.load_runs(records, at, 0, 8)))
            return PartialResult(
                stats, ptx.load_runs(records, at, _STATS + run * self.width, self.width)
            )

        self.sums.wait(index)
        own = self.merged([read(self.sums.data, warp * height) for warp in range(warps)])
        self.sums.release(index)

        team, member = scheduler.own_team()
        first, last = self.teams(work)

        def merge_splits() -> PartialResult:
            return self.all_splits(
                first,
                last,
                lambda i, is_past: read(
                    self.outputs.splits, scheduler.slot(i, first, member), is_past
                ),
            )

        def store_split() -> jax.Array:
            at = (scheduler.slot(team, first, member) + query) * self.record | places >> 31
            stats = _in_turn(*strips(own.stats))
            ptx.store_runs(self.outputs.splits, jnp.where(run == 0, at, -1), 0, stats)
            ptx.store_runs(self.outputs.splits, at, _STATS + run * self.width, own.out)
            return branches.as_integer(ptx.is_last_to_arrive(self.counter(first), last - first + 1))

        def store_whole() -> None:
            whole = branches.cond(first < last, merge_splits, lambda: own)
            self.store(work, whole, places, run, value_scale)

        ends_row = branches.cond(first < last, store_split, lambda: jnp.int32(1))
        branches.when(ends_row > 0, store_whole)

    def all_splits(
        self, first: jax.Array, last: jax.Array, read: Callable[[Numeric, Numeric], PartialResult]
    ) -> PartialResult:
        """Those of these teams, in an order that does not depend on who came last."""
        at_once = max(min(self.scheduler.usual_splits + 1, 2 * _REGISTERS // (8 + self.width)), 2)

        def split(team: jax.Array) -> PartialResult:
            stats, out = read(team, (last - team) >> 31)
            reference = stats[:, :8] + jnp.where(team <= last, 0.0, -jnp.inf)
            return PartialResult(side_by_side([reference, stats[:, 8:]]), out)

        def add_some(i: jax.Array, so_far: PartialResult) -> PartialResult:
            return self.merged([so_far, *(split(first + i * at_once + j) for j in range(at_once))])

        rounds = divide(last - first, at_once)[0] + 1
        return lax.fori_loop(0, rounds, add_some, PartialResult.empty(_STATS, self.width))

    def merged(self, parts: list[PartialResult]) -> PartialResult:
        return PartialResult.of_all(parts, self.inputs.plan)

    def store(
        self,
        work: WorkTile,
        whole: PartialResult,
        places: jax.Array,
        run: jax.Array,
        value_scale: Numeric,
    ) -> None:
        inputs, outputs = self.inputs, self.outputs
        sink = None
        if inputs.sinks is not None:
            B, N = inputs.sinks.shape
            head = lax.rem(lax.max(places, 0), N)
            sink = ptx.take(inputs.sinks.at[work.batch if B > 1 else 0], head)
        stats = whole.row_stats(inputs.plan)
        stats = stats._replace(reference=jnp.where(stats.total == 0, -jnp.inf, stats.reference))
        per_row = stats.finalise(inputs.plan, work.scale, sink)
        # A NaN scale must give NaN, even without any key.
        factor = jnp.where(per_row.out_factor == 0, 0.0, per_row.out_factor * value_scale)
        out = whole.out * along_rows(factor + 0 * work.scale, whole.out)
        rows = places * self.runs + run | places >> 31
        ptx.store_rows(outputs.out, rows, 0, out.astype(outputs.out.dtype))
        of_query = _in_turn(*(along_rows(x, zeros(8)) for x in (per_row.lse, stats.reference)))
        ptx.store_rows(outputs.lse, jnp.where(run == 0, places, -1), 0, of_query)

    def places(self, work: WorkTile, rows: jax.Array) -> jax.Array:
        """Where these rows of a tile stand among all B * T * N, or -1 if they hold no query."""
        return self.inputs.rows.places(
            work.batch,
            work.head,
            self.inputs.rows.queries_of(work.batch, work.tile),
            rows,
            self.scheduler.heads,
        )

    def teams(self, work: WorkTile) -> tuple[jax.Array, jax.Array]:
        return self.scheduler.teams_of(self.inputs.tables, self.scheduler.row_of(work))

    def counter(self, first_team: jax.Array) -> Ref:
        _, member = self.scheduler.own_team()
        return self.outputs.arrivals.at[first_team * self.scheduler.team_size + member]

    @property
    def width(self) -> int:
        """Of a run."""
        return self.outputs.out.shape[1]

    @property
    def runs(self) -> int:
        """In one query's sums."""
        return self.outputs.out.shape[0] // self.outputs.lse.shape[0]

    @property
    def record(self) -> int:
        return record_size(self.runs * self.width)


def _in_turn(first: jax.Array, second: jax.Array) -> jax.Array:
    """The even columns of one strip, and the odd ones of another."""
    column = plgpu.broadcasted_iota(jnp.int32, (64, 8), 1, layout=MMA)
    return lax.select(column & 1 == 0, first, second)
