"""A small kernel that joins the forward kernel's pieces by their lse, and finishes the results.

XLA would take three or four kernels for this, as long as the whole step on a short cache.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.base import result_shapes
from jflash._backends.hopper.softmax import Ending, shrinkage
from jflash._backends.mosaic import ptx, terms
from jflash._backends.mosaic.launch import launch_blocks
from jflash._backends.mosaic.pack_gqa import Packing
from jflash._backends.mosaic.stream_k import Pieces
from jflash._backends.mosaic.tile import (
    PER_ROW,
    Ref,
    along_rows,
    row_constant,
    row_numbers,
    share_of,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import Item, Tables, divide
from jflash._jax.numbers import Numeric, ceil_div
from jflash._problem.problem import Problem, Result

#: A block reads up to this many pieces at once, and this many of their columns in all.
_MOST_AT_ONCE, _MOST_COLUMNS = 9, 64


class Partial(NamedTuple):
    """A piece's results, or the arrays for all of them.

    Attributes:
      out: The sums of the weighted values. The array is [slots * a lane's heads * rows, Hv], with
        only as many rows as a tile can have queries.
      ending: Each array is [slots, a lane's heads, all rows of a tile].
    """

    out: Any
    ending: Ending


class Given(NamedTuple):
    """What both kernels need to finish a row. `sinks` is [B or 1, packs, rows], or None."""

    tables: Tables
    sinks: Ref | None
    plan: terms.Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Targets:
    """Where the forward kernel writes if it works in pieces.

    Attributes:
      result: For finished rows. Outputs are [B * T * N, Hv], and the rest [B, packs, rows].
      parts: For the pieces of rows that were cut.
    """

    result: Result
    parts: Partial
    packing: Packing = dataclasses.field(metadata={"static": True})

    @classmethod
    def shapes(cls, problem: Problem, queue: Pieces, packing: Packing, height: int) -> "Targets":
        (B, T, _, N, _, _, Hv), (_, heads, tiles) = problem.sizes, queue.shape
        floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
        result = result_shapes(problem).map_outputs(lambda x: x.update(shape=(B * T * N, Hv)))
        per_row = floats((2 * queue.lanes, queue.width, height))
        applied = per_row if problem.wants_out_correction else None
        parts = Partial(
            floats((2 * queue.lanes * queue.width * min(packing.rows, height), Hv)),
            Ending(per_row, per_row, applied if problem.terms.dropout else None, applied),
        )
        return cls(result.map_rows(lambda _: floats((B, heads, tiles * height))), parts, packing)

    @property
    def height(self) -> int:
        return self.parts.ending.total.shape[2]

    def write(self, queue: Pieces, given: Given, item: Item, row: Numeric, part: Partial) -> None:
        """Takes 64 rows of an item, from `row` on."""
        (lane, member), place = queue.own_lane(), (item.batch, item.head, item.tile, row)
        first, last = queue.lanes_of(given.tables, queue.row_of(item))
        part, slot = part._replace(out=part.out[:, : self.parts.out.shape[1]]), _slot(lane, first)

        def keep() -> None:
            for target, x in zip(self.parts.ending, part.ending, strict=True):
                if target is not None:
                    target[slot, member, pl.ds(row, 64)] = x
            ptx.store_rows(self.parts.out, self._rows_of_part(slot, member, row), 0, part.out)

        lax.cond(first == last, lambda: self.finish(given, place, np.int32(0), part), keep)

    def read_part(self, slot: Numeric, member: Numeric, row: Numeric, columns: Any) -> Partial:
        rows = self._rows_of_part(slot, member, row)
        ending = jax.tree.map(lambda x: _per_row(x.at[slot, member], row), self.parts.ending)
        return Partial(ptx.load_rows(self.parts.out, rows, columns.start, columns.size), ending)

    def _rows_of_part(self, slot: Numeric, member: Numeric, row: Numeric) -> jax.Array:
        width, own = self.parts.ending.total.shape[1], row_numbers(row)
        rows = min(self.packing.rows, self.height)
        return jnp.where(own < rows, (slot * width + member) * rows + own, -1)

    def finish(self, given: Given, place: Any, column: Numeric, whole: Partial) -> None:
        """Writes some columns of 64 rows. `place` is the batch row, pack, tile and first row."""
        (batch, head, tile, row), result, (members, T) = place, self.result, self.packing
        row += tile * self.height
        sink = jax.tree.map(lambda x: _per_row(share_of(x, batch, head), row), given.sinks)
        factors = whole.ending.factors(given.plan, given.tables.scale_of(batch), sink)
        pl.when(column == 0)(lambda: factors.store_per_row(result, batch, head, pl.ds(row, 64)))

        query, member = divide(row_numbers(row), members)
        rows = ((batch * T + query) * result.lse.shape[1] + head) * members + member
        rows, exact = jnp.where(query < T, rows, -1), whole.out * along_rows(factors.out, whole.out)
        rounded = exact.astype(result.out.dtype)
        ptx.store_rows(result.out, rows, column, rounded)
        if factors.out_correction is not None:
            out_correction = exact * along_rows(factors.out_correction, exact) - ptx.widened(
                rounded
            )
            ptx.store_rows(
                result.out_correction, rows, column, out_correction.astype(rounded.dtype)
            )


def join(written: Targets, queue: Pieces, given: Given) -> Result:
    """Finishes the rows that were cut."""
    packing, Hv, plan = written.packing, written.result.out.shape[1], given.plan
    at_once = max(min(ceil_div(queue.lanes, queue.rows), _MOST_AT_ONCE), 2)
    widest = max(_MOST_COLUMNS // at_once, 8)
    width = max(x for x in range(8, widest + 1, 8) if Hv % x == 0)

    def one_block(index: Any, inputs: Any, _: None, __: None, result: Result) -> None:
        (number, member, part, chunk), (parts, tables, sinks) = index, inputs
        targets, columns = Targets(result, parts, packing), pl.ds(chunk * width, width)
        # Where rows outnumber lanes, a block has the row that starts in a lane and runs past it.
        by_lane = queue.rows > queue.lanes
        row = queue.row_at(tables, (number + 1) * queue.stretch(tables)) if by_lane else number
        first, last = queue.lanes_of(tables, row)

        def piece(lane: jax.Array) -> Partial:
            slot = _slot(lax.min(lane, last), first)
            out, ending = targets.read_part(slot, member, 64 * part, columns)
            reference = ending.reference + jnp.where(lane <= last, 0.0, -math.inf)
            return Partial(out, ending._replace(reference=reference))

        def add_some(i: jax.Array, so_far: Partial) -> Partial:
            return _sum([so_far, *(piece(first + i * at_once + j) for j in range(at_once))], plan)

        @pl.when((first < last) & (first == number if by_lane else True))
        def join_row() -> None:
            sums = jax.tree.map(lambda _: row_constant(0), parts.ending[1:])
            nothing = Partial(zeros(width), Ending(row_constant(-math.inf), *sums))
            whole = lax.fori_loop(0, divide(last - first, at_once)[0] + 1, add_some, nothing)
            place = *queue.place(row, member), 64 * part
            targets.finish(Given(tables, sinks, plan), place, columns.start, whole)

    warpgroups = ceil_div(min(packing.rows, written.height), 64)
    grid = min(queue.rows, queue.lanes), queue.width, warpgroups, Hv // width
    inputs = written.parts, given.tables, given.sinks
    _, result = launch_blocks("jflash_join", one_block, grid, inputs, None, None, written.result)
    shape = queue.shape[0], packing.queries, -1, Hv
    return result.map_outputs(lambda x: x.reshape(shape)).map_rows(packing.by_head)


def _slot(lane: jax.Array, first: jax.Array) -> jax.Array:
    """A lane has two: for a row that runs into it, and for one that starts in it and runs on."""
    return 2 * lane + (lane == first).astype(jnp.int32)


def _sum(parts: list[Partial], plan: terms.Plan) -> Partial:
    reference = functools.reduce(lax.max, (x.ending.reference for x in parts))

    def shrunk(part: Partial) -> Any:
        factor = shrinkage(part.ending.reference, reference, plan)
        sums = jax.tree.map(lambda x: x * factor, part.ending[1:])
        return part.out * along_rows(factor, part.out), *sums

    out, *sums = jax.tree.map(lambda *x: functools.reduce(lax.add, x), *map(shrunk, parts))
    return Partial(out, Ending(reference, *sums))


def _per_row(ref: Ref, row: Numeric) -> jax.Array:
    return plgpu.load(ref.at[pl.ds(row, 64)], layout=PER_ROW, optimized=False)
