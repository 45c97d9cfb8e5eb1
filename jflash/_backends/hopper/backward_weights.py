"""The backward kernel's loop over a work tile's steps, which recomputes the weights P."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu.backward import SCORE
from jflash._backends.hopper import wgmma
from jflash._backends.hopper.backward_block import BackwardBlock
from jflash._backends.hopper.offsets import REST, SCORES
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.masking import MaskedRows, all_seen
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
    """Calls `step(n, weights_of, state)` for each of a work tile's steps, from n = `first` on."""
    work = block.work(index)
    tests = block.inputs.tests

    def one_step(n: jax.Array, state: State) -> State:
        place = block.place(work, n - first)
        is_masked = place < work.walk.masked * block.query_heads

        def weights_of(product: wgmma.InFlight, pending: int) -> TileWeights:
            def minus_rest(values: jax.Array) -> jax.Array:
                return block.plan.minus(values, block.per_query(REST, n))

            has_peaks = seen = None
            if block.offsets.has_rest:
                has_peaks = ptx.any_nonzero(block.offsets_of(REST, n))
            if tests.can_hide:
                seen = branches.cond(is_masked, lambda: _seen(block, index, half, place), all_seen)
            reader = block.reader(n, half)
            reader.wait()
            kept_bits = reader.kept_bits()
            scores = wgmma.wait(product, pending)
            values, factor, derivatives = reader.logits(scores, work.scale, [SCORE])
            if has_peaks is not None:
                values = branches.cond(has_peaks, minus_rest, lambda x: x, values)
            if seen is not None:
                values = branches.cond(is_masked, lambda x: ptx.hide(x, seen), lambda x: x, values)
            if block.plan.soft_cap is not None and has_peaks is None:
                # The values are still the tanh, or -inf. Made earlier, this would spill.
                derivatives = {SCORE: lax.max(1 - values * values, np.float32(0))}
            if block.offsets.is_folded(SCORES):
                exponents = values * factor
            else:
                exponents = block.plan.exponents(values, factor, block.per_query(SCORES, n))
            weights = jnp.exp2(exponents)
            reader.release()
            if kept_bits is None and derivatives[SCORE] is None:
                return TileWeights(weights, None, None)
            chained = reader.chained(weights, derivatives[SCORE])
            return TileWeights(reader.dropped(weights, kept_bits), chained, kept_bits)

        return step(n, weights_of, state)

    return lax.fori_loop(first, first + block.steps(work), one_step, state)


def _seen(block: BackwardBlock, index: jax.Array, half: Numeric, place: Numeric) -> jax.Array:
    work = block.work(index)
    is_irregular = place < work.walk.irregular * block.query_heads
    row = work.tile * block.config.keys + half * 64
    tile, head = block.queries_at(work, place)
    step = lax.div(place, block.query_heads)
    pattern = block.scheduler.pattern_at(block.inputs.tables, work, step)
    rows = MaskedRows(work.batch, head, row, tile, is_irregular, pattern)
    return block.inputs.tests.seen(rows, 64)
