"""The forward kernel for up to 16 rows of queries, as a decoding step has.

Such a step waits for memory, or on a short cache for latency. With 64 rows, the tensor cores and
the softmax would work mostly on empty ones, and draw the power that the memory's clock needs. So
here each warp takes 16 keys of a tile, with a softmax of its own, and the queries are the columns:

    S = K @ Q.T        P = exp(S - m)        sums += V.T @ P

The warps meet only at the end of a work tile, in `narrow_epilogue`. Logits are in natural units.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.hopper.narrow_epilogue import NarrowEpilogue
from jflash._backends.hopper.narrow_operands import NarrowInputs, NarrowShared
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.tensor import Tensor, TensorTile, scales_of_rows
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    MMA,
    PER_COLUMN,
    Ref,
    along_columns,
    along_rows,
    filled_like,
    row_numbers,
    share_of,
    side_by_side,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric

_LOWEST = np.finfo(np.float32).min
_KEYS, _VALUES = range(2)


class _Softmax(NamedTuple):
    """Each warp's own. `peak` and `totals` are shaped like the scores."""

    peak: jax.Array
    totals: jax.Array
    sums: jax.Array


class _Queries(NamedTuple):
    """A work tile's. All but `matrix` are shaped like the scores, and the last two are ALiBi's."""

    matrix: jax.Array
    factor: jax.Array
    lo: jax.Array | None
    hi: jax.Array
    slopes: jax.Array | None
    positions: jax.Array | None


@dataclasses.dataclass(frozen=True)
class NarrowKernel:
    scheduler: StreamK
    inputs: NarrowInputs
    shared: NarrowShared
    epilogue: NarrowEpilogue
    loaders: int  # As in `NarrowConfig`.

    def roles(self) -> list[Role]:
        inputs, shared = self.inputs, self.shared
        keys, values = (shared.keys, inputs.key), (shared.values, inputs.value)
        start = np.int32(0)

        def announce(_: jax.Array) -> None:
            load = functools.partial(
                self.load_work, [keys, values] if self.loaders == 1 else [keys]
            )
            self.scheduler.produce(inputs.tables, None, shared.work_tiles, load, start)

        def load_values(_: jax.Array) -> None:
            load = functools.partial(self.load_work, [values])
            tile_scheduler.follow(shared.work_tiles, load, start)

        warps = [(announce, 1), (load_values, 1)][: self.loaders]
        return [Role(self.consume, self.width // 64, 208), Role.of_warps(72, *warps)]

    def load_work(
        self, loads: list[tuple[Pipeline, Tensor]], _: jax.Array, work: WorkTile, first: Numeric
    ) -> Numeric:
        tile_at = self.scheduler.walker(self.inputs.tables, work)

        def load_step(j: jax.Array, _: None) -> None:
            index = self.key_tile(work, tile_at(j))
            for pipeline, tensor in loads:
                pipeline.load(first + j, tensor, index, None)

        lax.fori_loop(0, work.walk.count, load_step, None)
        return first + work.walk.count

    def consume(self, warpgroup: jax.Array) -> None:
        shared = self.shared
        open_all(shared.keys, shared.values)
        branches.when(warpgroup == 0, shared.sums.open)

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            work = tile_scheduler.read(shared.work_tiles, index)
            queries = self.load_queries(work)
            branches.when(warpgroup == 0, lambda: self.epilogue.prepare(work))
            softmax = self.walk(warpgroup, work, queries, first)
            totals = ptx.over_keys("add", softmax.totals)
            self.epilogue.hand_over(warpgroup, index, softmax.peak, totals, softmax.sums)
            branches.when(warpgroup == 0, lambda: self.finish(index, work))
            return first + work.walk.count

        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0))

    def finish(self, index: jax.Array, work: WorkTile) -> None:
        self.epilogue.finish(index, work, self.scale_of_head(_VALUES, work))

    def walk(
        self, warpgroup: jax.Array, work: WorkTile, queries: _Queries, first: Numeric
    ) -> _Softmax:
        inputs, shared = self.inputs, self.shared
        tile_at = self.scheduler.walker(inputs.tables, work)
        start, stop = inputs.value.run(self.key_tile(work, np.int32(0)))
        own_rows = row_numbers(64 * warpgroup)

        def token_scales(j: Numeric) -> list[tuple[jax.Array, jax.Array] | None]:
            """They are asked for one step before they are needed, which hides their latency."""
            index = self.key_tile(work, tile_at(lax.min(j, work.walk.count - 1)))

            each = zip((inputs.key, inputs.value), inputs.scales, inputs.by_token, strict=True)
            return [
                scales_of_rows(tensor, scale, index, self.width, own_rows) if by_token else None
                for tensor, scale, by_token in each
            ]

        def step(j: jax.Array, state: tuple[_Softmax, list]) -> tuple[_Softmax, list]:
            (peak, totals, sums), (of_keys, of_values) = state
            later = token_scales(j + 1)
            n = first + j
            first_key = tile_at(j) * self.width + 64 * warpgroup
            shared.keys.wait(n)
            scores = ptx.narrow_scores(shared.keys[n].rows_of(warpgroup), queries.matrix, self.rows)
            ptx.fence()  # The threads' reads must end before TMA writes there again.
            shared.keys.release(n)
            logits = self.logits(_scaled(scores, of_keys), queries, first_key)
            raised = lax.max(peak, ptx.over_keys("max", logits))
            shrink, weights = (self.plan.exp(x - raised) for x in (peak, logits))
            sums *= side_by_side([shrink] * (sums.shape[1] // self.rows))
            rounded = _scaled(weights, of_values).astype(self.weights_dtype)
            shared.values.wait(n)
            tile = shared.values[n].rows_of(warpgroup)
            sums = ptx.narrow_sums(tile, rounded, sums, start - first_key, stop - first_key)
            ptx.fence()
            shared.values.release(n)
            return _Softmax(raised, totals * shrink + weights, sums), later

        nothing = zeros(self.rows)
        sums = zeros(shared.values.columns // 16 * self.rows)
        empty = _Softmax(filled_like(nothing, _LOWEST), nothing, sums)
        return lax.fori_loop(0, work.walk.count, step, (empty, token_scales(np.int32(0))))[0]

    def logits(self, scores: jax.Array, queries: _Queries, first_key: Numeric) -> jax.Array:
        """With -inf for the hidden ones."""
        plan = self.plan
        key = first_key + plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MMA)
        logits = scores * queries.factor
        if plan.soft_cap is not None:
            logits = ptx.function("tanh", logits * (1 / plan.soft_cap)) * plan.soft_cap
        if queries.slopes is not None:
            logits -= queries.slopes * jnp.abs(queries.positions - key.astype(jnp.float32))
        is_seen = (
            key < queries.hi if queries.lo is None else (queries.lo <= key) & (key < queries.hi)
        )
        return lax.select(is_seen, logits, filled_like(logits, -np.inf))

    def load_queries(self, work: WorkTile) -> _Queries:
        inputs = self.inputs
        like = zeros(self.rows)

        def by_column(table: Ref) -> jax.Array:
            own = share_of(table, work.batch, work.head).at[pl.ds(work.tile * self.rows, self.rows)]
            return along_columns(plgpu.load(own, layout=PER_COLUMN, optimized=False), like)

        rows = self.epilogue.places(work, row_numbers(0) & 15)
        matrix = ptx.load_queries(inputs.query, rows, self.has_8_bits)
        factor = filled_like(like, 0) + work.scale * self.scale_of_head(_KEYS, work)
        if self.has_8_bits and matrix.dtype != jnp.float16:
            matrix, unit = _as_float16(matrix)
            factor *= ptx.rows_as_columns(unit, self.rows)
        return _Queries(matrix, factor, *jax.tree.map(by_column, (*inputs.ranges, *inputs.alibi)))

    def scale_of_head(self, which: int, work: WorkTile) -> Numeric:
        """1 if each token has a scale of its own, or if there is none."""
        scale = self.inputs.scales[which]
        if scale is None or self.inputs.by_token[which]:
            return np.float32(1)
        at = work.batch, 0, self.key_tile(work, 0).head
        return scale[tuple(i if size > 1 else 0 for i, size in zip(at, scale.shape, strict=True))]

    def key_tile(self, work: WorkTile, tile: Numeric) -> TensorTile:
        group = np.int32(self.scheduler.heads // self.inputs.key.array.shape[2])
        return TensorTile(work.batch, tile, lax.div(work.head, group), work.tile)

    @property
    def weights_dtype(self) -> np.dtype:
        """8 bits widen fastest to float16. But that lacks the range for weights times scales."""
        is_free = self.has_8_bits and not self.inputs.by_token[_VALUES]
        return np.dtype(np.float16) if is_free else self.inputs.query.dtype

    @property
    def has_8_bits(self) -> bool:
        return self.inputs.key.array.dtype.itemsize == 1

    @property
    def rows(self) -> int:
        """Of queries in a tile, which are the columns of its scores."""
        return self.inputs.rows.rows.height

    @property
    def width(self) -> int:
        """The keys in a tile."""
        return self.shared.keys.data.shape[2]

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.plan


def _scaled(x: jax.Array, scales: tuple[jax.Array, jax.Array] | None) -> jax.Array:
    """Times each key's scale. That of an idle key may be NaN."""
    if scales is None:
        return x
    scale, is_used = scales
    return x * along_rows(jnp.where(is_used, scale, 0.0), x)


def _as_float16(queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row in units of a power of two, and those units.

    A row's largest number comes to lie near 2**14, so all down to 2**-31 of it stay exact.
    """
    wide = ptx.widened(queries)
    largest = lax.bitcast_convert_type(jnp.abs(wide).max(axis=1), jnp.int32)
    exponent = jnp.clip(largest >> 23, 64, 254) - 14
    unit, reciprocal = (
        lax.bitcast_convert_type(x << 23, jnp.float32) for x in (exponent, 254 - exponent)
    )
    return (wide * along_rows(reciprocal, wide)).astype(jnp.float16), unit
