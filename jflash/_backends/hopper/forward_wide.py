"""The forward kernel's consumers for wide heads, whose output needs two warpgroups' registers.

A tile has 64 queries. The *leader* makes their scores and softmax, and the first columns of the
output. It sends the weights to the *follower*, which makes the other columns. The follower's turn
comes when the scores end, so that its product covers the softmax:

    tensor cores    left += P[n - 1] @ V    S[n] = Q @ K[n].T    right += P[n - 1] @ V
    leader          sends P[n - 1]                               P[n] = softmax(S[n])

A latent's slices are released by the warpgroup that takes them as values, or else after the scores.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jflash._backends.hopper import sliced_products, wgmma
from jflash._backends.hopper.forward_block import ForwardBlock
from jflash._backends.hopper.legs import Sums
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import Logits
from jflash._backends.mosaic.pipeline import Slice, open_all
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import columns_of
from jflash._backends.mosaic.softmax import OnlineSoftmax, RowStats
from jflash._backends.mosaic.tile import CHUNK, along_rows, row_constant, side_by_side, zeros
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric

#: Both warpgroups have the tile's first 64 rows.
_ROWS = 0
#: The follower gets all of `RowStats` but the largest weight, which only the leader stores.
RELAYED_STATS = 4


class _Task(NamedTuple):
    """The leader's work tile, with the n of its first step and `held_queries`."""

    number: jax.Array
    work: WorkTile
    first: Numeric
    held: list[jax.Array]


class WideForwardKernel(ForwardBlock):
    def consumers(self) -> list[Role]:
        config = self.config
        return [
            Role(self.lead, 1, config.registers[0]),
            Role(self.follow, 1, config.follower_registers),
        ]

    def lead(self, _: jax.Array) -> None:
        shared = self.shared
        own = [*shared.keys.slices(0)[self.kept :], *self.leading(0)]
        open_all(shared.queries, *shared.terms, *(part.pipeline for part in own))

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            work = tile_scheduler.read(shared.work_tiles, index)
            shared.queries.wait(index)
            task = _Task(index, work, first, self.held_queries(index))
            logits = self.logits(task, np.int32(0), lambda _: None)
            reader = self.reader(_ROWS, first)
            softmax = self.no_softmax().first(logits, reader).rounded_now(self.dtype)
            reader.release()
            out = zeros(columns_of(self.leading(0)) + 8 * self.config.has_gauge)
            step = functools.partial(self.leading_step, task)
            out, softmax = self.walk(work.walk.count, step, (out, softmax))
            if task.held:
                ptx.fence()  # The threads' reads must end before TMA writes there again.
            shared.queries.release(index)
            stop = first + work.walk.count
            wait = self.add_values(stop - 1, softmax, out)
            ptx.give_turn(_ROWS)
            stats = softmax.stats()
            out, stats = self.gauged(wait(0), stats)
            self.relay.send(None, jax.tree.leaves(stats[:RELAYED_STATS]))
            self.epilogue(_ROWS, index, out, stats)
            return stop

        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0), releases=False)

    def held_queries(self, index: jax.Array) -> list[jax.Array]:
        held = self.shared.keys.slices(0)[: self.config.held_slices]
        queries = self.shared.queries[index]
        return [ptx.load_matrix(queries.part(x.column // CHUNK, x.columns)) for x in held]

    def leading_step(self, task: _Task, j: jax.Array, sums: Sums) -> Sums:
        """Any but a work tile's first."""
        n = task.first + j
        out, softmax = sums
        wait = self.add_values(n - 1, softmax, out)

        def after_slice(i: int) -> None:
            nonlocal out
            if i == 0:
                out = wait(1)
            if i == len(self.shared.keys.parts) - 1:
                ptx.give_turn(_ROWS)

        logits = self.logits(task, j, after_slice)
        reader = self.reader(_ROWS, n)
        softmax, out = softmax.update(logits, reader, 0, lambda: out)
        reader.release()
        return out, softmax

    def add_values(
        self, n: Numeric, softmax: OnlineSoftmax, out: jax.Array
    ) -> Callable[[int], jax.Array]:
        """Starts the leader's products, and sends the weights. Returns their `wait(pending)`."""
        slices = self.leading(n)
        self.wait_for_values(slices)
        gauged = [self.add_gauge(softmax, out)] if self.config.has_gauge else []
        sums = sliced_products.Additions.start(softmax.weights, slices, out)
        self.relay.send(softmax.weights, [softmax.reference])
        return lambda pending: side_by_side(
            [sums.wait(pending), *(wgmma.wait(x, pending) for x in gauged)]
        )

    def logits(self, task: _Task, j: Numeric, after_slice: Callable[[int], None]) -> Logits:
        index, work, first, held = task
        n = first + j
        slices = self.shared.keys.slices(n)
        seen = self.run_tests(_ROWS, index, work, j)
        queries = self.shared.queries[index]
        product = sliced_products.start_scores(queries, slices, self.kept, after_slice, held)
        reader = self.reader(_ROWS, n)
        reader.wait()
        scores = wgmma.wait(product)
        if len(slices) > self.kept:
            slices[-1].release()
        return seen.hide(reader.logits(scores, work.scale))

    def follow(self, _: jax.Array) -> None:
        shared, relay = self.shared, self.relay
        own = self.following(0)
        open_all(relay.pipeline, *(part.pipeline for part in own))

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            steps = tile_scheduler.read(shared.work_tiles, index).walk.count
            out, _ = self.walk(
                steps + 1,
                lambda j, sums: self.following_step(first + j - 1, sums),
                (zeros(columns_of(own)), self.no_softmax()),
            )
            self.epilogue(_ROWS, index, out, self.receive_stats(), own[0].column)
            return first + steps

        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0), releases=False)

    def following_step(self, n: Numeric, sums: Sums) -> Sums:
        """Of the softmax, the follower keeps only the reference, which never falls."""
        before, softmax = sums
        relay = self.relay
        relay.wait()
        weights, reference = relay.matrix(), relay.row_values(0)
        out = branches.cond(
            ptx.any_in_warp(along_rows(reference - softmax.reference, zeros(8)) > 0),
            lambda: before * along_rows(self.plan.exp(softmax.reference - reference), before),
            lambda: before,
        )
        slices = self.following(n)
        self.wait_for_values(slices)
        ptx.await_turn(_ROWS)
        products = sliced_products.Additions.start(weights, slices, out)
        relay.release()  # Only now, or the leader could give a second turn before this was taken.
        return products.wait(), softmax._replace(reference=reference)

    def receive_stats(self) -> RowStats:
        self.relay.wait()
        numbers = itertools.count()
        like = (
            self.no_softmax()
            .stats()
            ._replace(applied=row_constant(0) if self.config.has_gauge else None)
        )
        sent = jax.tree.map(lambda _: self.relay.row_values(next(numbers)), like[:RELAYED_STATS])
        self.relay.release()
        return RowStats(*sent, *like[RELAYED_STATS:])

    def values(self, n: Numeric) -> list[Slice]:
        if self.shared.values.parts:
            return self.shared.values.slices(n)
        pairs = zip(self.shared.keys.slices(n), self.config.value_widths, strict=False)
        return [part._replace(columns=width) for part, width in pairs]

    def leading(self, n: Numeric) -> list[Slice]:
        return self.values(n)[: self.config.leading_slices]

    def following(self, n: Numeric) -> list[Slice]:
        return self.values(n)[self.config.leading_slices :]

    def wait_for_values(self, slices: list[Slice]) -> None:
        """A latent's came before its scores."""
        for part in slices if self.shared.values.parts else []:
            part.wait()

    @property
    def kept(self) -> int:
        """How many slices of the keys are values too."""
        return 0 if self.shared.values.parts else len(self.config.value_widths)

    @property
    def relay(self) -> Relay:
        assert self.shared.relay is not None
        return self.shared.relay
