"""The consumers' loop in the kernels for derivatives.

Their sums leave no registers for one step's products beside the next one's. So the two warpgroups
take turns instead: one has the tensor cores while the other's threads work. A turn is

    add step n - 1's operands to the sums  |  the scores of step n  |  its other products

The scores fit beside those operands, and keep the tensor cores busy until their registers are free
for the other products.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.hopper.derivative_tuning import DerivativeConfig
from jflash._backends.hopper.walking import WalkingBlock, WalkShared
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.masking import Seen, all_seen
from jflash._backends.mosaic.pipeline import Pipeline, landing_barrier, open_all
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import ScoreTile, TermOperands
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._jax.numbers import Numeric

#: The matrices that the tensor cores add to.
Sums: TypeAlias = tuple[jax.Array, ...]
#: The sums, and a kernel's own state, which holds the operands that are yet to be added.
Carry: TypeAlias = tuple[Sums, Any]


class BlockStep(NamedTuple):
    """Where a warpgroup is in its work."""

    warpgroup: jax.Array
    work_index: jax.Array
    n: Numeric


class Products(NamedTuple):
    """A step's scores, its mask, and a function that waits for its other products."""

    scores: jax.Array
    seen: Seen
    others: Callable[[], list[jax.Array | None]]


@dataclasses.dataclass(frozen=True)
class AlternatingBlock(WalkingBlock, abc.ABC):
    """Each side's tensors have names, and a tangent that is zeros is not among them."""

    config: DerivativeConfig
    row_names: tuple[str, ...]
    column_names: tuple[str, ...]
    staging: Ref | None

    @abc.abstractmethod
    def other_products(self) -> Sequence[Sequence[tuple[str, str]]]:
        """For each product after the scores, the rows and columns whose products it adds up."""

    @abc.abstractmethod
    def make_operands(self, step: BlockStep, products: Products, carry: Carry | None) -> Carry:
        """The threads' part of a step. The first of a work tile has no carry."""

    @abc.abstractmethod
    def start_sums(self, n: Numeric, carry: Carry) -> Sequence[wgmma.InFlight | jax.Array]:
        """Starts to add the operands of step n. A sum that gets nothing stays as it is."""

    @property
    @abc.abstractmethod
    def summed_columns(self) -> set[str]:
        """Those that `start_sums` reads."""

    @abc.abstractmethod
    def store(self, warpgroup: jax.Array, index: jax.Array, carry: Carry) -> None: ...

    def roles(self) -> list[Role]:
        return [Role(self.consume, 2, registers=240), Role.of_warps(24, (self.produce, 1))]

    def produce(self, warp: jax.Array) -> None:
        """All tensors of a side use the first one's record of idle tokens.

        The addresses of one record for each would spill.
        """

        def alike(tensors: tuple[GlobalTensor, ...]) -> tuple[GlobalTensor, ...]:
            return tuple(tensors[0]._replace(array=x.array) for x in tensors)

        inputs = self.inputs
        inputs = inputs._replace(rows=alike(inputs.rows), columns=alike(inputs.columns))
        WalkingBlock.produce(dataclasses.replace(self, inputs=inputs), warp)

    def load_step(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        """Hoisted out of the loop, what the loads of the rows need would spill."""
        zero = ptx.opaque_zero(n)
        super().load_step(index + zero, j, n, at._replace(batch=at.batch + zero, row=at.row + zero))

    def consume(self, warpgroup: jax.Array) -> None:
        shared = self.shared

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            work = tile_scheduler.read(shared.work_tiles, index)
            steps = self.steps(work)
            masked = work.walk.masked * self.members
            for pipeline in shared.rows:
                pipeline.wait(index)
            held = None
            if self.config.held_columns:
                rows = shared.rows[0][index].rows_of(warpgroup)
                held = ptx.load_matrix(rows.part(0, self.config.held_columns))
                ptx.fence()  # The threads' reads must end before TMA writes there again.
            step = functools.partial(self.step, warpgroup, index, held, first, masked, steps)
            carry = self.walk(steps, step, step(np.int32(0), None))
            self.await_turn(warpgroup)
            adding = self.start_sums(first + steps - 1, carry)
            self.pass_turn(warpgroup)
            self.store(warpgroup, index, (self.added(first + steps - 1, adding, 0), carry[1]))
            return first + steps

        open_all(*shared.rows, *shared.columns, *shared.terms)
        branches.when(warpgroup == 1, lambda: self.pass_turn(warpgroup))
        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def walk(self, steps: Numeric, step: Callable[..., Carry], carry: Carry) -> Carry:
        """All steps but the first."""
        return lax.fori_loop(1, steps, step, carry)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        held: jax.Array | None,
        first: Numeric,
        masked: Numeric,
        steps: Numeric,
        j: Numeric,
        carry: Carry | None,
    ) -> Carry:
        shared = self.shared
        n = first + j
        bits = None
        if self.inputs.tests.can_hide:
            bits = branches.cond(j < masked, lambda: self.seen(warpgroup, index, j), all_seen)
        self.await_turn(warpgroup)
        adding = None if carry is None else self.start_sums(n - 1, carry)
        if carry is not None and adding is not None and not self.config.overlaps:
            carry, adding = (self.added(n - 1, adding, pending=0), carry[1]), None
        shared.columns[0].wait(n)
        start = functools.partial(self.start_part, warpgroup, index, held, n)
        scores, pending = start(self.row_names[0], self.column_names[0], None)
        if carry is not None and adding is not None:
            carry = self.added(n - 1, adding, pending), carry[1]
        others, pending = self.start_others(start, n)
        self.pass_turn(warpgroup)
        is_last = j == steps - 1

        def wait_for_others() -> list[jax.Array | None]:
            found = [x and wgmma.wait(x) for x in others]
            for name in self.column_names:
                if name not in self.summed_columns:
                    self.columns(name).release(n)
            for pipeline in shared.rows:
                pipeline.release(index, when=is_last)
            return found

        products = Products(wgmma.wait(scores, pending), Seen(j < masked, bits), wait_for_others)
        return self.make_operands(BlockStep(warpgroup, index, n), products, carry)

    def start_part(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        held: jax.Array | None,
        n: Numeric,
        row: str,
        column: str,
        into: wgmma.InFlight | None,
    ) -> tuple[wgmma.InFlight, int]:
        """Starts into + rows @ columns.T, and tells how many products that takes."""
        rows, columns = self.shared.rows[self.row_names.index(row)], self.columns(column)
        if held is None or row != self.row_names[0]:
            return self.start_product(warpgroup, index, n, rows, columns, into), 1
        width = held.shape[1]
        into = wgmma.start(held, columns[n].part(0, width).T, into)
        rest = width // CHUNK, rows.columns - width
        own = rows[index].rows_of(warpgroup + ptx.opaque_zero(n))
        return wgmma.start(own.part(*rest), columns[n].part(*rest).T, into), 2

    def start_others(
        self, start: Callable[..., tuple[wgmma.InFlight, int]], n: Numeric
    ) -> tuple[list[wgmma.InFlight | None], int]:
        """`other_products`, with None for one of zeros, and how many products they take."""
        started: list[wgmma.InFlight | None] = []
        arrived = {self.column_names[0]}
        count = 0
        for parts in self.other_products():
            total = None
            for row, column in parts:
                if row in self.row_names and column in self.column_names:
                    if column not in arrived:  # A second wait would be one for the next entry.
                        self.columns(column).wait(n)
                        arrived.add(column)
                    total, products = start(row, column, total)
                    count += products
            started.append(total)
        return started, count

    def added(self, n: Numeric, adding: Iterable[wgmma.InFlight | jax.Array], pending: int) -> Sums:
        sums = tuple(x if isinstance(x, jax.Array) else wgmma.wait(x, pending) for x in adding)
        for name in self.column_names:
            if name in self.summed_columns:
                self.columns(name).release(n)
        return sums

    def await_turn(self, warpgroup: jax.Array) -> None:
        if self.config.overlaps:
            ptx.await_turn(warpgroup)

    def pass_turn(self, warpgroup: jax.Array) -> None:
        if self.config.overlaps:
            ptx.give_turn(1 - warpgroup)

    def columns(self, name: str) -> Pipeline:
        return self.shared.columns[self.column_names.index(name)]

    def staging_of(self, warpgroup: jax.Array) -> Tile | None:
        if self.staging is None:
            return None
        return Tile(self.staging.at[warpgroup], self.config.staging_columns)


def shared_memory(
    config: DerivativeConfig,
    rows: Iterable[GlobalTensor],
    columns: Iterable[GlobalTensor],
    terms: TermOperands,
) -> tuple[WalkShared, Ref | None]:
    """What `launch` is to allocate for these tensors, and the staging."""

    def pipelines(
        tensors: Iterable[GlobalTensor], stages: int, tokens: int
    ) -> tuple[Pipeline, ...]:
        arrays = (x.array for x in tensors)
        return tuple(
            Pipeline.of_loads(stages, tokens, x.shape[3], x.dtype, readers=2) for x in arrays
        )

    shared = WalkShared(
        rows=pipelines(rows, config.row_stages, config.rows),
        columns=pipelines(columns, config.stages, config.columns),
        ring=None,
        relay=None,
        terms=terms.pipelines(config.stages, config.bias_stages, readers=2, bias_readers=2),
        work_tiles=tile_scheduler.announcements(readers=2),
        landed=landing_barrier(),
    )
    dtype = shared.rows[0].data.dtype
    width = config.staging_columns
    return shared, Tile.buffer(2, 64, width, dtype) if width else None
