"""The forward kernel's producer, which announces work tiles and loads their operands."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.hopper import tuning
from jflash._backends.hopper.forward_operands import ForwardInputs, ForwardShared
from jflash._backends.mosaic import branches, tile_scheduler
from jflash._backends.mosaic.converter import Conversion, Converter
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.pipeline import load_slices
from jflash._backends.mosaic.sequence_tensor import SequenceTensor
from jflash._backends.mosaic.tensor import GlobalTensor, TensorTile
from jflash._backends.mosaic.terms import ScoreTile
from jflash._backends.mosaic.tile import Ref, start_read_of_heads
from jflash._backends.mosaic.tile_scheduler import (
    Notes,
    SplitScheduler,
    State,
    TileScheduler,
    WorkTile,
)
from jflash._jax.numbers import Numeric

#: How many steps before a work tile's last loads the next one is asked for.
_STEPS_AHEAD = 3


class _State(NamedTuple):
    """The next step, and the tile of keys whose values it loads."""

    n: Numeric
    previous: TensorTile


@dataclasses.dataclass(frozen=True)
class ForwardProducer:
    """As a rule it is one warp.

    But to find a work tile in a list of splits takes a chain of loads that is longer than a step.
    So there a second warp does that, and starts just early enough not to spoil the blocks' balance.
    A third then loads the values, as pages take many copies. Wide heads have that warp even
    without a list, as slices do not become free in the order of their columns.
    """

    config: tuning.ForwardConfig
    scheduler: TileScheduler
    counter: Ref | None
    inputs: ForwardInputs
    shared: ForwardShared

    @property
    def values_lag(self) -> bool:
        """Whether entry n of the values belongs to the keys of entry n - 1.

        The work tile that is not valid then takes one step, for the last values.
        """
        return not self.config.is_wide

    @property
    def has_values_warp(self) -> bool:
        return len(self.shared.landed) > 1

    def shares(self) -> Sequence[Sequence[int]]:
        """For each further warp that loads, its slices of a latent, or none if it loads values.

        The follower's free last, and need a warp that waits for no others. Gathering takes so long
        that each has its own, and the leader's have a third.
        """
        config = self.config
        count = len(self.shared.landed) - 1
        if not config.shares_slices:
            return [()] * count
        following = range(config.leading_slices, len(config.value_widths))
        if count < 2:
            return [following] * count
        return [following[:1], following[1:], range(config.leading_slices)][:count]

    def helpers(self) -> list[Callable[[jax.Array], None]]:
        """The warps after the first."""
        finders: list[Callable[[jax.Array], None]] = [self.find_work] * (
            self.shared.wants_work is not None
        )
        return finders + [functools.partial(self.follow_with_values, x) for x in self.shares()]

    def run(self) -> None:
        """The first warp."""
        if self.shared.wants_work is None:
            self.announce(self.load_work, self.first_state())
        else:
            tile_scheduler.follow(self.shared.work_tiles, self.load_work, self.first_state())

    def find_work(self, _: jax.Array) -> None:
        self.announce(lambda *_: plgpu.barrier_wait(self.shared.wants_work), None)

    def follow_with_values(self, share: Sequence[int], _: jax.Array) -> None:
        load = functools.partial(self.load_all_values, share)
        tile_scheduler.follow(self.shared.work_tiles, load, self.first_state())

    def first_state(self) -> _State:
        zero = np.int32(0)
        first = TensorTile(zero, zero, zero)
        if isinstance(self.inputs.key, SequenceTensor):
            first = first._replace(tile=np.int32(-1), row=zero)
        return _State(zero, first)

    def announce(self, then: Callable[[jax.Array, WorkTile, State], State], state: State) -> None:
        tables, work_tiles = self.inputs.tables, self.shared.work_tiles
        self.scheduler.produce(tables, self.counter, work_tiles, then, state, self.notes)

    def converters(self) -> list[Converter]:
        """The warpgroups that take its 8-bit tiles on to the consumers."""
        inputs, shared = self.inputs, self.shared
        if shared.stored is None:
            return []
        tensors, pipelines = (inputs.key, inputs.value), (shared.keys, shared.values)
        keys, values = map(Conversion, tensors, inputs.scales, shared.stored, pipelines)
        shares: list[tuple[Conversion | None, Conversion | None]] = [(keys, None), (None, values)]
        if self.config.converters == 1:
            shares = [(keys, values if shared.values.parts else None)]
        return [Converter(*x, shared.work_tiles, self.key_tile, self.values_lag) for x in shares]

    def notes(self, work: WorkTile) -> Notes:
        if not isinstance(self.scheduler, SplitScheduler):
            return Notes()
        first, number = self.inputs.epilogue.rows.queries_of(work.batch, work.tile)
        slot = self.scheduler.slot_of(self.inputs.tables, work)
        return Notes(slot=slot, first_query=first, queries=number)

    def key_tile(self, work: WorkTile, j: Numeric) -> TensorTile:
        group = np.int32(self.scheduler.heads // self.inputs.key.array.shape[2])
        tile = self.scheduler.tile_at(self.inputs.tables, work, self.scheduler.place(work, j, 1))
        keys = TensorTile(work.batch, tile, lax.div(work.head, group))
        if not isinstance(self.inputs.key, SequenceTensor):
            return keys
        return keys._replace(tile=jnp.where(work.is_valid, tile, -1), row=work.tile)

    def load_work(self, index: jax.Array, work: WorkTile, state: _State) -> _State:
        def load_step(j: Numeric, state: _State) -> _State:
            if (wants_work := self.shared.wants_work) is not None:
                is_time = j == lax.max(work.walk.count - _STEPS_AHEAD, np.int32(0))
                branches.when_in_a_warp(is_time, lambda: plgpu.barrier_arrive(wants_work))
            keys = self.key_tile(work, j)
            self.load_keys(state.n, keys)
            if self.values_lag and not self.has_values_warp:
                self.load_values(state.n, state.previous)
            self.load_terms(state.n, work, keys)
            return _State(state.n + 1, keys)

        def first_step(_: Numeric, state: _State) -> _State:
            if self.config.prefetches_queries:
                self.load_queries(index, work)
            state = load_step(np.int32(0), state)
            if not self.config.prefetches_queries:  # Their slot is free only later.
                self.load_queries(index, work)
            return state

        if self.values_lag:
            state = first_step(0, state)
        else:
            state = lax.fori_loop(0, branches.as_integer(work.is_valid), first_step, state)
            if (wants_work := self.shared.wants_work) is not None:
                branches.when_in_a_warp(
                    work.walk.count == 0, lambda: plgpu.barrier_arrive(wants_work)
                )
        return lax.fori_loop(1, work.walk.count, load_step, state)

    def load_all_values(
        self, share: Sequence[int], _: jax.Array, work: WorkTile, state: _State
    ) -> _State:
        def load_step(j: Numeric, state: _State) -> _State:
            self.load_values(
                state.n, state.previous if self.values_lag else self.key_tile(work, j), share
            )
            return _State(state.n + 1, self.key_tile(work, j))

        steps = lax.max(work.walk.count, np.int32(self.values_lag))
        return lax.fori_loop(0, steps, load_step, state)

    def load_keys(self, n: Numeric, index: TensorTile) -> None:
        """A mask replaces the scores of idle keys, so as a rule they need no zeroing.

        That does not hold for keys that a term hides, as -inf + NaN is NaN, or that are values too.
        """
        inputs, shared = self.inputs, self.shared
        pipeline = shared.keys
        landed = shared.landed[0] if inputs.terms.plan.may_hide or not shared.values.parts else None
        if shared.stored is not None:  # The converter zeroes them.
            pipeline, landed = shared.stored[0], None
        others = {i for share in self.shares() for i in share}
        if slices := [x for i, x in enumerate(pipeline.slices(n)) if i not in others]:
            load_slices(slices, inputs.key, index, landed)

    def load_values(self, n: Numeric, index: TensorTile, share: Sequence[int] = ()) -> None:
        shared = self.shared
        pipeline, landed = shared.values, shared.landed[-1]
        if shared.stored is not None:
            pipeline, landed = shared.stored[1], None
        slices = [shared.keys.slices(n)[i] for i in share] or pipeline.slices(n)
        load_slices(slices, self.inputs.value, index, landed)

    def load_terms(self, n: Numeric, work: WorkTile, keys: TensorTile) -> None:
        inputs = self.inputs
        scores = ScoreTile(work.batch, work.head, work.tile, keys.tile)
        if isinstance(inputs.key, SequenceTensor) and inputs.terms.column_words is not None:
            owner, column = inputs.key.in_tables(keys)
            scores = scores._replace(column=column, column_batch=owner)
        inputs.terms.load_words(self.shared.terms, n, scores)
        inputs.terms.load_bias(self.shared.terms, n, scores)

    def load_queries(self, index: jax.Array, work: WorkTile) -> None:
        pipeline = self.shared.queries
        query, rows = self.inputs.query, self.inputs.epilogue.rows
        if rows.words is None and rows.rows.queries == rows.rows.height:
            tile = TensorTile(work.batch, work.tile, work.head)
            pipeline.load(index, GlobalTensor(query), tile, None)
            return
        pack_heads, queries, _ = rows.rows
        tokens = pl.ds(rows.queries_of(work.batch, work.tile).first, queries)
        heads = pl.ds(work.head * pack_heads, pack_heads)
        full = pipeline.full.at[pipeline.slot(index)]
        pipeline.acquire(index)
        start_read_of_heads(pipeline[index], query, work.batch, tokens, heads, full)
