"""The forward kernel: online softmax over a stream of key tiles.

The producer loads tiles with TMA. Each consumer owns 64 queries, and takes a tile's softmax
while the tensor cores add the previous tile's values to the output. So step n is

    tensor cores    S[n] = Q @ K[n].T    out += P[n - 1] @ V[n - 1]
    threads         mask tests           P[n] = softmax(S[n])          rescale out

and entry n of the values' pipeline belongs to the keys of entry n - 1.

Steps run on from one work tile into the next, whose first step finishes the one before. A block's
first values and its last keys only fill and drain that overlap.

Throughout, `index` counts a block's work tiles, n its steps, and j the steps of one work tile.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.hopper.forward_block import ForwardBlock
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import Logits
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.softmax import OnlineSoftmax, RowStats
from jflash._backends.mosaic.tile import (
    Tile,
    side_by_side,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric


class _ConsumerState(NamedTuple):
    """Between two work tiles. The index and n are the next one's, and the rest the last one's."""

    steps: Numeric
    work_index: Numeric
    n: Numeric
    out: jax.Array
    softmax: OnlineSoftmax


class ForwardKernel(ForwardBlock):
    def consumers(self) -> list[Role]:
        return [Role(self.consume, self.config.warpgroups, self.config.registers[0])]

    def consume(self, warpgroup: jax.Array) -> None:
        """Also runs the work tile that is not valid, whose first step finishes the last."""
        shared = self.shared
        open_all(shared.queries, self.keys, self.values, shared.work_tiles, *shared.terms)
        if self.config.ping_pong:  # The first turn is warpgroup 0's.
            branches.when(
                warpgroup == self.config.warpgroups - 1, lambda: self.pass_turn(warpgroup)
            )

        def one_work_tile(state: _ConsumerState) -> _ConsumerState:
            _, index, n, out, softmax = state
            shared.work_tiles.wait(index)
            work = tile_scheduler.read(shared.work_tiles, index)
            query, softmax = self.first_step(warpgroup, index, work, n, out, softmax)
            step = functools.partial(self.step, warpgroup, index, work, query, n)
            sums = self.no_output(), softmax
            steps = work.walk.count
            if shared.wants_work is not None and self.config.warpgroups > 1:
                steps = self.sit_out_if_idle(warpgroup, index, n, steps)
            out, softmax = self.walk(steps, step, sums)
            if not self.config.query_in_registers:
                shared.queries.release(index)
            return _ConsumerState(work.walk.count, index + 1, n + work.walk.count, out, softmax)

        zero = np.int32(0)
        start = _ConsumerState(np.int32(1), zero, zero, self.no_output(), self.no_softmax())
        self.keys.wait(0)  # From here on, each step waits for the next one's keys.
        lax.while_loop(lambda state: state.steps > 0, one_work_tile, start)
        plgpu.wait_smem_to_gmem(0)

    def first_step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        n: jax.Array,
        out: jax.Array,
        previous: OnlineSoftmax,
    ) -> tuple[Tile | jax.Array, OnlineSoftmax]:
        """Starts a work tile's softmax, and finishes the one before it. Returns the queries too."""
        overlaps = self.config.prefetches_queries

        def finish_previous(out: jax.Array, stats: RowStats) -> None:
            self.values.release(n)
            branches.when(
                index > 0, lambda: self.epilogue(warpgroup, index - 1, *self.gauged(out, stats))
            )

        if not overlaps:  # The queries are still on their way, which leaves time for this.
            finish_previous(_wait_for_all(self.add_values(n, previous, out)), previous.stats())
        query = self.receive_queries(warpgroup, index)
        self.await_turn(warpgroup)
        scores = wgmma.start(query, self.keys[n].T)
        products = self.add_values(n, previous, out) if overlaps else []
        self.pass_turn(warpgroup)
        if overlaps:
            stats = previous.stats()
        logits = self.receive_scores(warpgroup, index, work, np.int32(0), n, scores, len(products))
        reader = self.reader(warpgroup, n)
        softmax = self.no_softmax().first(logits, reader)
        reader.release()
        branches.when(work.is_valid, lambda: self.keys.wait(n + 1))
        if overlaps:
            out = _wait_for_all(products)
            # As float32, the weights would spill in the epilogue.
            if self.config.warpgroups == 3 or self.scheduler.leg_steps:
                softmax = softmax.rounded_now(self.dtype)
            finish_previous(out, stats)
        return query, softmax.rounded(self.dtype)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        query: Tile | jax.Array,
        first: jax.Array,
        j: jax.Array,
        state: tuple[jax.Array, OnlineSoftmax],
    ) -> tuple[jax.Array, OnlineSoftmax]:
        """Any later step. `first` is the n of the work tile's first."""
        n = first + j
        out, softmax = state
        self.await_turn(warpgroup)
        scores = wgmma.start(query, self.keys[n].T)
        products = self.add_values(n, softmax, out)
        self.pass_turn(warpgroup)
        logits = self.receive_scores(warpgroup, index, work, j, n, scores, len(products))

        def wait_for_output() -> jax.Array:
            # This wait's branch also keeps ptxas from moving the next wait above the softmax.
            self.keys.wait(n + 1)
            out = _wait_for_all(products)
            self.values.release(n)
            return out

        reader = self.reader(warpgroup, n)
        early = min(self.config.early_keys, self.config.keys)
        softmax, out = softmax.update(logits, reader, early, wait_for_output)
        reader.release()
        return out, softmax

    def sit_out_if_idle(
        self, warpgroup: jax.Array, index: jax.Array, first: jax.Array, steps: jax.Array
    ) -> jax.Array:
        """A warpgroup without queries lets all later steps pass. Returns how many are left to do.

        That halves the power that a decoding sequence draws among prompts.
        """
        shared = self.shared
        queries = tile_scheduler.read_note(shared.work_tiles, index, "queries")
        is_idle = queries * self.inputs.epilogue.rows.rows.heads <= 64 * warpgroup

        def let_pass(j: jax.Array, _: None) -> None:
            n = first + j
            self.await_turn(warpgroup)
            self.pass_turn(warpgroup)
            self.keys.release(n)
            self.values.wait(n)
            self.values.release(n)
            self.reader(warpgroup, n).wait()
            self.reader(warpgroup, n).release()
            self.keys.wait(n + 1)

        lax.fori_loop(1, lax.select(is_idle, steps, np.int32(1)), let_pass, None)
        return lax.select(is_idle, np.int32(1), steps)

    def no_output(self) -> jax.Array:
        """With a gauge, eight more columns hold the weights' sum."""
        return zeros(self.values.columns + 8 * self.config.has_gauge)

    def receive_queries(self, warpgroup: jax.Array, index: jax.Array) -> Tile | jax.Array:
        self.shared.queries.wait(index)
        tile = self.shared.queries[index].rows_of(warpgroup)
        if not self.config.query_in_registers:
            return tile
        query = ptx.load_matrix(tile)
        ptx.fence()  # The threads' reads must end before TMA writes there again.
        self.shared.queries.release(index)
        return query

    def receive_scores(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        j: Numeric,
        n: jax.Array,
        product: wgmma.InFlight,
        pending: int,
    ) -> Logits:
        """Waits for the scores, while `pending` later products run on, and makes their logits."""
        seen = self.run_tests(warpgroup, index, work, j)
        reader = self.reader(warpgroup, n)
        reader.wait()
        scores = wgmma.wait(product, pending)
        self.keys.release(n)
        return seen.hide(reader.logits(scores, work.scale))

    def add_values(
        self, n: jax.Array, softmax: OnlineSoftmax, out: jax.Array
    ) -> list[wgmma.InFlight]:
        """Starts out + P @ [V, gauge], as one product or as two that lie side by side."""
        values = self.values[n]
        self.values.wait(n)
        if not self.config.gauge_is_apart:
            # ptxas fits each instruction into the 128 registers that four warpgroups start with.
            widest = 128 if self.config.converters else 256
            return [
                wgmma.start(softmax.weights, values._replace(columns=out.shape[1]), out, widest)
            ]
        # Started after the values' product, this one would cost 1 to 2% more.
        gauged = self.add_gauge(softmax, out)
        return [wgmma.start(softmax.weights, values, into=out[:, :-8]), gauged]

    def await_turn(self, warpgroup: jax.Array) -> None:
        if self.config.ping_pong:
            ptx.await_turn(warpgroup)

    def pass_turn(self, warpgroup: jax.Array) -> None:
        if self.config.ping_pong:
            ptx.give_turn(lax.rem(warpgroup + 1, np.int32(self.config.warpgroups)))

    @property
    def keys(self) -> Pipeline:
        return self.shared.keys.whole

    @property
    def values(self) -> Pipeline:
        return self.shared.values.whole


def _wait_for_all(products: list[wgmma.InFlight]) -> jax.Array:
    return side_by_side([wgmma.wait(product) for product in products])
