"""The backward kernel's loop over a work tile's steps, which recomputes the weights P."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
from jax import lax

from jflash._backends.gpu.backward import SCORE
from jflash._backends.hopper import wgmma
from jflash._backends.hopper.backward_block import LOG_SUM, BackwardBlock
from jflash._backends.mosaic import ptx, tile_scheduler
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.masking import MaskedRows
from jflash._backends.mosaic.tile import PER_COLUMN, along_columns
from jflash._backends.mosaic.tile_scheduler import State
from jflash._jax.numbers import Numeric


class TileWeights(NamedTuple):
    """One step's weights, in float32.

    dS is made from them before they are rounded. Each rounding on its way makes a query's dS miss
    its sum, and dQ gets that error times whatever the keys have in common.

    Attributes:
      applied: P after dropout, for dV.
      chained: P times the logits' derivative by the scores, for dS. None if that is `applied`.
      kept_bits: From `TermsReader.kept_bits`.
    """

    applied: jax.Array
    chained: jax.Array | None
    kept_bits: jax.Array | None

    @property
    def for_d_scores(self) -> jax.Array:
        return self.applied if self.chained is None else self.chained


#: `weights_of(scores, pending)` waits for a step's scores, while `pending` later products run on.
WeightsOf: TypeAlias = Callable[[wgmma.InFlight, int], TileWeights]


def for_each_tile(
    block: BackwardBlock,
    index: jax.Array,
    half: Numeric,
    first: jax.Array,
    step: Callable[[jax.Array, WeightsOf, State], State],
    state: State,
) -> State:
    """Calls `step(n, weights_of, state)` for each of a work tile's steps, from n = `first` on.

    One loop takes the masked tiles, and a second the full ones. Only the first subtracts peaks, so
    a work tile that has any takes it for all its tiles.
    """
    work = block.work(index)
    tests = block.inputs.tests
    may_have_peaks = block.inputs.peak is not None

    def has_peaks() -> jax.Array:
        return tile_scheduler.read_head_word(block.shared.work_tiles, index) != 0

    def one_step(is_masked: bool, n: jax.Array, state: State) -> State:
        def weights_of(product: wgmma.InFlight, pending: int) -> TileWeights:
            seen = _seen(block, index, half, n - first) if is_masked and tests.can_hide else None
            subtracts = has_peaks() if is_masked and may_have_peaks else None
            reader = block.reader(n, half)
            reader.wait()
            kept_bits = reader.kept_bits()
            scores = wgmma.wait(product, pending)
            values, factor, derivatives = reader.logits(scores, work.scale, [SCORE])
            if subtracts is not None:  # Without a branch, ptxas would load them early and spill.
                minus_peaks = functools.partial(_minus_peaks, block, index, n - first)
                values = lax.cond(subtracts, minus_peaks, lambda x: x, values)
            if seen is not None:
                values = ptx.hide(values, seen)
            weights = block.plan.exp(values * factor - block.per_query(LOG_SUM, n))
            reader.release()
            if kept_bits is None and derivatives[SCORE] is None:
                return TileWeights(weights, None, None)
            chained = reader.chained(weights, derivatives[SCORE])
            return TileWeights(reader.dropped(weights, kept_bits), chained, kept_bits)

        return step(n, weights_of, state)

    masked_tiles = work.walk.masked * int(tests.can_hide)
    if may_have_peaks:
        masked_tiles = lax.select(has_peaks(), work.walk.count, masked_tiles)
    first_full = first + masked_tiles * block.query_heads
    if may_have_peaks or tests.can_hide:
        state = lax.fori_loop(first, first_full, functools.partial(one_step, True), state)
    stop = first + block.steps(work)
    return lax.fori_loop(first_full, stop, functools.partial(one_step, False), state)


def _seen(block: BackwardBlock, index: jax.Array, half: Numeric, j: Numeric) -> jax.Array:
    work = block.work(index)
    is_irregular = j < work.walk.irregular * block.query_heads
    row = work.tile * block.config.keys + half * 64
    rows = MaskedRows(work.batch, work.head, row, block.queries_at(work, j).tile, is_irregular)
    return block.inputs.tests.seen(rows, 64)


def _minus_peaks(
    block: BackwardBlock, index: jax.Array, j: Numeric, values: jax.Array
) -> jax.Array:
    """Few work tiles need this, so it reads global memory and leaves the producer alone."""
    assert block.inputs.peak is not None
    work = block.work(index)
    tile, head = block.queries_at(work, j)
    own = block.inputs.peak.at[work.batch, head, pl.ds(tile * 64, 64)]
    peaks = plgpu.load(own, layout=PER_COLUMN, optimized=False)
    return block.plan.minus(values, along_columns(peaks, values))
