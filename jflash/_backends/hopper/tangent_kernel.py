"""The forward kernel with tangents. `gpu/tangent.py` has its arithmetic.

Its sums are W @ V and U, and for the output correction W @ gauge.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.gpu.backward import SCORE
from jflash._backends.gpu.tables import tangent_name
from jflash._backends.gpu.tangent import Moving
from jflash._backends.hopper import legs, wgmma
from jflash._backends.hopper.alternating import AlternatingBlock, BlockStep, Carry, Products, Sums
from jflash._backends.hopper.forward_block import gauge_value
from jflash._backends.mosaic import branches, ptx, tangent_softmax, tile_scheduler
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.logits import Derivatives, TermsReader
from jflash._backends.mosaic.pipeline import open_all
from jflash._backends.mosaic.softmax import OnlineSoftmax, rescale_factor
from jflash._backends.mosaic.staging import OutCorrection, write_out
from jflash._backends.mosaic.tangent_softmax import Centres, Rates, rescaled
from jflash._backends.mosaic.terms import ScoreTile, TermOperands, TermPipelines
from jflash._backends.mosaic.tile import (
    CHUNK,
    Ref,
    Tile,
    along_rows,
    share_of,
    side_by_side,
    summed,
    zeros,
)
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Result

_OF_QUERY, _OF_KEY, _OF_VALUE = map(tangent_name, ("query", "key", "value"))
#: The registers hold this many columns of both earlier sums beside a leg's own.
_COLUMNS_AT_ONCE = 16


class TangentInputs(NamedTuple):
    """The tangent of a matrix of bias, and [B or 1, N, 1] of the sinks and of their tangents."""

    of_bias: TermOperands | None
    sinks: Ref | None
    of_sinks: Ref | None


class TangentShared(NamedTuple):
    of_bias: TermPipelines | None
    gauge: Ref | None


class _TangentState(NamedTuple):
    """The softmax's weights are W, and `turned` is W' unless the logits have no tangent."""

    softmax: OnlineSoftmax
    centres: Centres
    turned: jax.Array | None


@dataclasses.dataclass(frozen=True)
class TangentKernel(AlternatingBlock):
    moving: Moving
    own: TangentInputs
    own_shared: TangentShared
    result: Result
    found: Result
    scratch: Ref | None  # If rows go in legs.

    def produce(self, warp: jax.Array) -> None:
        if self.own_shared.gauge is not None:
            ptx.fill(self.gauge, gauge_value(self.dtype))
            ptx.fence()
        super().produce(warp)

    def load_bias(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        super().load_bias(index, j, n, at)
        if self.own.of_bias and self.own_shared.of_bias:
            self.own.of_bias.load_bias(self.own_shared.of_bias, n, at)

    def consume(self, warpgroup: jax.Array) -> None:
        open_all(*self.own_shared.of_bias or ())
        super().consume(warpgroup)

    def other_products(self) -> Sequence[Sequence[tuple[str, str]]]:
        return [[(_OF_QUERY, "key"), ("query", _OF_KEY)]]

    @property
    def summed_columns(self) -> set[str]:
        return {"value", _OF_VALUE}

    def start_sums(self, n: Numeric, carry: Carry) -> Sequence[wgmma.InFlight | jax.Array]:
        (out, moved, *gauged), (softmax, _, turned) = carry
        values = self.columns("value")
        values.wait(n)
        gauge = [self.gauge._replace(columns=self.config.columns).T for _ in gauged]
        applied = [wgmma.start(softmax.weights, *x) for x in zip(gauge, gauged, strict=True)]
        weighted = wgmma.start(softmax.weights, values[n], out)
        adding: wgmma.InFlight | jax.Array = moved
        if turned is not None:
            adding = wgmma.start(turned, values[n], adding)
        if self.moving.values:
            self.columns(_OF_VALUE).wait(n)
            adding = wgmma.start(softmax.weights, self.columns(_OF_VALUE)[n], adding)
        return [weighted, adding, *applied]

    def make_operands(self, step: BlockStep, products: Products, carry: Carry | None) -> Carry:
        plan = self.plan
        reader = self.reader(step.warpgroup, step.work_index, step.n)
        reader.wait()
        scale = tile_scheduler.read(self.shared.work_tiles, step.work_index).scale
        has_tangent = {SCORE: self.moving.queries or self.moving.keys, **self.moving._asdict()}
        wanted = [name for name in (SCORE, "bias", "slopes") if has_tangent[name]]
        logits = products.seen.hide(reader.logits(products.scores, scale, wanted))

        if carry is None:
            counts_kept = self.own_shared.gauge is not None and plan.dropout is not None
            softmax = OnlineSoftmax.empty(None, counts_kept).starting_at(logits, plan)
            sums, centres = self.no_sums(), Centres.empty()
        else:
            sums, (softmax, centres, _) = carry
            softmax, centres, sums = tangent_softmax.raised_references(
                softmax._replace(weights=None), centres, sums, logits, plan, self.dtype
            )
        weights = ptx.pin(plan.exp(softmax.exponents(logits.values, plan)))
        earlier = softmax.totals
        softmax = softmax._replace(totals=earlier + summed(weights))
        kept = reader.kept_bits()

        (of_scores,) = products.others()
        turned = None
        if self.moving.logits:
            rates = self.rates(reader, of_scores, scale, logits.derivatives, weights)
            before, (out, moved, *gauged) = centres, sums

            def recentred() -> tuple[Centres, jax.Array]:
                centres, shift = before.moved(weights, rates, earlier, softmax.totals)
                return centres, moved if carry is None else moved - out * along_rows(shift, out)

            if carry is None:
                centres, moved = recentred()
            else:
                is_stale = before.are_stale(softmax.totals)
                centres, moved = branches.cond(is_stale, recentred, lambda: (before, moved))
            sums = out, moved, *gauged
            centres, turned = centres.turned(weights, rates)
            turned = ptx.pin(reader.dropped(turned, kept, again=True).astype(self.dtype))
        weights = reader.dropped(weights, kept)
        if softmax.kept is not None:
            softmax = softmax._replace(kept=softmax.kept + summed(weights))
        softmax = softmax._replace(weights=ptx.pin(weights.astype(self.dtype)))
        reader.release()
        return sums, _TangentState(softmax, centres, turned)

    def rates(
        self,
        reader: TermsReader,
        of_scores: jax.Array | None,
        scale: Numeric,
        derivatives: Derivatives,
        weights: jax.Array,
    ) -> Rates:
        parts = {}
        if of_scores is not None:
            if derivatives.keys() == {SCORE} and derivatives[SCORE] is None:
                return Rates(of_scores, scale)
            parts[SCORE] = of_scores * scale
        if (pipelines := self.own_shared.of_bias) is not None:
            of_bias = reader._replace(pipelines=pipelines)
            of_bias.wait()
            parts["bias"] = of_bias.table("bias")
            of_bias.release()
        for name in sorted(derivatives.keys() - parts.keys()):
            parts[name] = reader.table(tangent_name(name))
        first, *rest = (reader.chained(x, derivatives[name]) for name, x in parts.items())
        rates = sum(rest, first)
        if self.moving.bias or self.plan.score_mod is not None:  # A hidden one may be NaN.
            rates = lax.select(weights != 0, rates, jnp.zeros_like(rates))
        return Rates(rates, 1.0)

    def no_sums(self) -> Sums:
        columns = self.columns("value").columns
        gauged = [] if self.own_shared.gauge is None else [zeros(8)]
        return zeros(columns), zeros(columns), *gauged

    def walk(self, steps: Numeric, step: Callable[..., Carry], carry: Carry) -> Carry:
        if self.scratch is None:
            return super().walk(steps, step, carry)
        leg_steps = legs.KEYS[self.dtype.name] // self.config.columns
        return legs.walk(self.scratch, leg_steps, steps, step, carry, self.add_legs, self.save_legs)

    def save_legs(self, sums: Sums, state: _TangentState, saved: Ref) -> Sums:
        """Stores the sums with their reference and centre, and returns zeros for the next leg."""
        out, moved, gauged = sums
        of_rows = (along_rows(x, gauged) for x in (state.softmax.reference, state.centres.centre))
        ptx.store_strips(saved.at[:3], side_by_side([*of_rows, gauged]))
        strips = out.shape[1] // 8
        for first, x in ((3, out), (3 + strips, moved)):
            ptx.store_strips(saved.at[first : first + strips], x)
        return self.no_sums()

    def add_legs(self, sums: Sums, state: _TangentState, saved: Ref) -> Sums:
        """With those of the earlier legs, brought to the present reference and centre."""
        out, moved, gauged = sums
        of_rows = ptx.load_strips(saved.at[:3])
        factor = rescale_factor(of_rows[:, :8].max(axis=1), state.softmax.reference, self.plan)
        shift = jnp.where(factor == 0, 0.0, state.centres.centre - of_rows[:, 8:16].max(axis=1))
        width = out.shape[1]

        def earlier(start: int, stop: int) -> jax.Array:
            return rescaled(ptx.load_strips(saved.at[3 + start // 8 : 3 + stop // 8]), factor)

        outs, moveds = [], []
        for start in range(0, width, _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, width)
            x = earlier(start, stop)
            recentred = earlier(width + start, width + stop) - x * along_rows(shift, x)
            outs.append(ptx.pin(out[:, start:stop] + x))
            moveds.append(ptx.pin(moved[:, start:stop] + recentred))
        gauged += of_rows[:, 16:] * along_rows(factor, gauged)
        return side_by_side(outs), side_by_side(moveds), gauged

    def store(self, warpgroup: jax.Array, index: jax.Array, carry: Carry) -> None:
        (out, moved, *gauged), (softmax, centres, _) = carry
        plan = self.plan
        work = tile_scheduler.read(self.shared.work_tiles, index)
        row = work.tile * self.config.rows + 64 * warpgroup
        sink, of_sink = (
            None if x is None else share_of(x, work.batch, work.head)[0] for x in self.own[1:]
        )
        stats = softmax.stats()
        if gauged:
            stats = stats._replace(applied=gauged[0].max(axis=1) / gauge_value(self.dtype))
        per_row = stats.finalise(plan, work.scale, None if sink is None else sink * plan.log_unit)
        per_row.store(self.result, work.batch, work.head, row)

        has_keys = stats.total != 0  # An idle query's tangent may be NaN.
        centre = jnp.where(has_keys, centres.centre, 0.0)
        moment = jnp.where(has_keys, centres.moments.sum(axis=1), 0.0)
        offset = moment * (per_row.out_factor / plan.gain)
        if sink is not None:
            offset += ((0.0 if of_sink is None else of_sink) - centre) * per_row.sink_weight
        self.found.lse[work.batch, work.head, pl.ds(row, 64)] = centre + offset

        staging = self.staging_of(warpgroup)
        moved = (moved - out * along_rows(offset, out)) * along_rows(per_row.out_factor, out)
        moved = lax.select(along_rows(stats.total, out) != 0, moved, jnp.zeros_like(moved))
        write_out(moved, staging, self.found.out, work.batch, row, work.head)
        correction = None
        if per_row.correction_factor is not None:
            correction = OutCorrection(self.result.out_correction, per_row.correction_factor)
        out *= along_rows(per_row.out_factor, out)
        write_out(out, staging, self.result.out, work.batch, row, work.head, correction)

    @property
    def gauge(self) -> Tile:
        assert self.own_shared.gauge is not None
        return Tile(self.own_shared.gauge.at[0], CHUNK)
