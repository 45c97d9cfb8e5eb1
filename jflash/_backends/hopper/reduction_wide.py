"""The reduction kernel's consumers for wide heads, where it makes dQ, dK and dV, one at a launch.

A block's registers hold only one of those sums, for 64 rows. As in the forward pass, a leader makes
each step's matrix and the sum's first columns, and a follower makes the other columns.

    The sum is    Its rows hold    The columns' tiles pass in this order    The matrix is
    dQ            Q and dO         V for dP, then K for S and for dQ        dS
    dK            K and V          dO for dP, then Q for S and for dK       dS
    dV            K                Q for S, then dO for dV                  P

So the sum's product always takes a step's second tile. The leader waits for all slices.
"""

import jax
import numpy as np
from jax import lax

from jflash._backends.gpu.backward import SCORE, VALUE
from jflash._backends.hopper import sliced_products, tuning, wgmma
from jflash._backends.hopper.reduction_kernel import NamedSums, ReductionKernel
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.masking import all_seen
from jflash._backends.mosaic.pipeline import Slice, load_slices, open_all
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SliceRing, columns_of
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.terms import ScoreTile
from jflash._backends.mosaic.tile import zeros
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric

#: Both warpgroups have the tile's first 64 rows.
_ROWS = 0


def order_of_columns(makes_dv: bool) -> tuple[int, int]:
    """In which `WalkInputs.columns` pass through the ring."""
    return (0, 1) if makes_dv else (1, 0)


class WideReductionKernel(ReductionKernel):
    def roles(self) -> list[Role]:
        follower = Role(self.follow if self.product else lambda _: None, 1, 224)
        return [Role(self.consume, 1, 240), follower, Role.of_warps(40, (self.produce, 1))]

    def load_step(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        """The rows go first: without them, no slot of the ring would become free."""
        inputs, shared = self.inputs, self.shared

        def load_columns(place: int) -> None:
            tensor = inputs.columns[order_of_columns(self.product == VALUE)[place]]
            tile = self.tile_of(tensor, at, at.column)
            load_slices(self.ring.slices(n, place), tensor, tile, shared.landed)

        if self.config.by_tile:
            self.load_bias(index, j, n, at)
            self.load_rows(at, n)
        else:
            branches.when_in_a_warp(j == 0, lambda: self.load_rows(at, index))
        load_columns(0)
        inputs.terms.load_words(shared.terms, n, at)
        if not self.config.by_tile:
            self.load_bias(index, j, n, at)
        load_columns(1)

    def consume(self, _: jax.Array) -> None:
        """The leader."""
        shared = self.shared

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            work = tile_scheduler.read(shared.work_tiles, index)
            for pipeline in self.loaded_once:
                pipeline.wait(index)
            sums = lax.fori_loop(
                0,
                self.steps(work),
                lambda j, sums: self.leading_step(index, work, j, first + j, sums),
                {name: zeros(self.width(name)) for name in self.outputs},
            )
            for pipeline in self.loaded_once:
                pipeline.release(index)
            if self.product:
                self.store_product(index, sums.pop(self.product), 0)
            self.store(_ROWS, index, sums)
            return first + self.steps(work)

        open_all(*shared.rows, self.ring.pipeline, *shared.terms)
        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0))

    def leading_step(
        self, index: jax.Array, work: WorkTile, j: jax.Array, n: Numeric, sums: NamedSums
    ) -> NamedSums:
        by_tile = self.config.by_tile
        can_hide = self.inputs.tests.can_hide
        is_masked = self.visit(work, j)[0] < work.walk.masked
        if can_hide:
            seen = branches.cond(is_masked, lambda: self.seen(_ROWS, index, j), all_seen)

        def hide(x: jax.Array) -> jax.Array:
            return branches.cond(is_masked, lambda: ptx.hide(x, seen), lambda: x) if can_hide else x

        scores, d_weights = self.scores(n if by_tile else index, n)
        reader = self.reader(_ROWS, index, n)
        reader.wait(bias=not self.holds_bias)
        weights, derivatives = self.weights(reader, scores, sums, hide)
        matrix: jax.Array | None
        if d_weights is None:
            matrix = reader.dropped(weights, reader.kept_bits()).astype(self.dtype)
            for part in self.ring.slices(n, 1):
                part.wait()
        else:
            d_kept = reader.dropped(d_weights, reader.kept_bits())
            sums, matrix = self.summed(reader, sums, weights, derivatives, d_kept)
        if matrix is None or self.product is None:
            reader.release(bias=not self.holds_bias)
            return sums
        products = sliced_products.Additions.start(matrix, self.leading(n), sums[self.product])
        self.relay.send(matrix)
        reader.release()
        return sums | {self.product: products.wait()}

    def scores(self, entry: Numeric, n: Numeric) -> tuple[jax.Array, jax.Array | None]:
        """S, and dP unless the sum is dV. `entry` is that of the rows."""
        rows = self.shared.rows
        first, second = (self.ring.slices(n, place) for place in range(2))
        for pipeline in rows if self.config.by_tile else ():
            pipeline.wait(entry)
        product = sliced_products.start_scores(rows[-1][entry], first)
        if self.product == VALUE:
            scores = wgmma.wait(product)
            first[-1].release()
            return scores, None

        d_weights = None

        def after_slice(i: int) -> None:
            nonlocal d_weights
            if i == 0:
                d_weights = wgmma.wait(product, pending=1)
                first[-1].release()

        kept = len(second) if self.product else 0
        scores = wgmma.wait(sliced_products.start_scores(rows[0][entry], second, kept, after_slice))
        if not kept:
            second[-1].release()
        for pipeline in rows if self.config.by_tile else ():
            pipeline.release(entry)
        return scores, d_weights

    def follow(self, _: jax.Array) -> None:
        relay = self.relay
        own = self.following(0)

        def step(n: jax.Array, so_far: jax.Array) -> jax.Array:
            relay.wait()
            products = sliced_products.Additions.start(relay.matrix(), self.following(n), so_far)
            relay.release()
            return products.wait()

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            stop = first + self.steps(tile_scheduler.read(self.shared.work_tiles, index))
            total = lax.fori_loop(first, stop, step, zeros(columns_of(own)))
            self.store_product(index, total, own[0].column)
            return stop

        relay.open()
        tile_scheduler.consume(self.shared.work_tiles, one_work_tile, np.int32(0))

    def store_product(self, index: jax.Array, x: jax.Array, column: int) -> None:
        work = tile_scheduler.read(self.shared.work_tiles, index)
        gain = self.inputs.terms.plan.gain
        x *= gain if self.product == VALUE else work.scale * gain
        target = self.outputs[VALUE if self.product == VALUE else SCORE]
        write_out(x, None, target, work.batch, 64 * work.tile, work.head, column=column)

    def width(self, name: str) -> int:
        if name == self.product:
            return columns_of(self.leading(0))
        return super().width(name)

    def leading(self, n: Numeric) -> list[Slice]:
        return self.ring.slices(n, 1)[: self.leading_slices]

    def following(self, n: Numeric) -> list[Slice]:
        return self.ring.slices(n, 1)[self.leading_slices :]

    @property
    def leading_slices(self) -> int:
        return tuning.leading_slices(self.ring.widths[1])

    @property
    def product(self) -> str | None:
        """The name of the sum that the tensor cores make, if any."""
        return next((name for name in (SCORE, VALUE) if name in self.outputs), None)

    @property
    def ring(self) -> SliceRing:
        assert self.shared.ring is not None
        return self.shared.ring

    @property
    def relay(self) -> Relay:
        assert self.shared.relay is not None
        return self.shared.relay
