"""Applies the score terms to a warpgroup's tile of scores.

    logit = score_mod(soft_cap(scale * score) + bias - slope * |i - j|)

The backward pass also gets the logit's derivatives. Dropout comes later, on the weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu import diagonals, tables
from jflash._backends.gpu.backward import SCORE
from jflash._backends.gpu.score_mod import DIAGONAL, Split, Table, is_one
from jflash._backends.mosaic import elementwise, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.terms import TermPipelines, TermsPlan
from jflash._backends.mosaic.tile import (
    PER_COLUMN,
    PER_ROW,
    Ref,
    along_columns,
    along_rows,
    filled_like,
    strips,
    zeros,
)
from jflash._functions.interpreter import is_float
from jflash._jax.numbers import Numeric
from jflash._sizes import Side

#: The logits' derivatives by tables, by "bias", and under `SCORE` by the scaled score. None is 1.
Derivatives: TypeAlias = dict[str, jax.Array | None]
#: Among them: the derivative of the soft cap's derivative, by the capped score. None is 0.
BEND = "bend"


class Logits(NamedTuple):
    """`values` times `factor` are the logits in `TermsPlan.log_unit`.

    The factor stays apart so that the softmax can scale and subtract in one instruction.
    """

    values: jax.Array
    factor: Numeric
    derivatives: Derivatives


class TermsReader(NamedTuple):
    """One warpgroup's view of the terms of one step.

    Attributes:
      n: The step's entry in the pipeline of words.
      bias_n: Its entry in that of the bias.
      warpgroup: Which 64 of the tile's rows are this warpgroup's.
      diagonals: As in `TermOperands`.
    """

    plan: TermsPlan
    pipelines: TermPipelines
    n: Numeric
    bias_n: Numeric
    warpgroup: Numeric
    diagonals: Ref | None

    def wait(self, words: bool = True, bias: bool = True) -> None:
        for pipeline, n in self._entries(words, bias):
            pipeline.wait(n)

    def release(self, words: bool = True, bias: bool = True) -> None:
        if entries := self._entries(words, bias):
            ptx.fence()  # The threads' reads must end before TMA writes there again.
        for pipeline, n in entries:
            pipeline.release(n)

    def _entries(self, *chosen: bool) -> list[tuple[Pipeline, Numeric]]:
        entries = zip(self.pipelines, (self.n, self.bias_n), chosen, strict=True)
        return [(each, n) for each, n, is_chosen in entries if is_chosen and each is not None]

    def table(self, name: str) -> jax.Array:
        """Its value at each of this warpgroup's scores."""
        if name == "bias" and (bias := self.pipelines.bias) is not None:
            tile = bias.data.at[bias.slot(self.bias_n)]
            loaded = ptx.load_tile(tile, self.warpgroup, transposed=self.plan.side is Side.KEY)
            return loaded[:, : self.plan.columns.tokens]
        pipeline = self.pipelines.words
        assert pipeline is not None
        rows, columns = self.plan.rows, self.plan.columns
        axis = rows if any(x.name == name for x in rows.tables) else columns
        place = [x.name for x in axis.tables].index(name)
        start = place * axis.tokens
        entry = pipeline.data.at[pipeline.slot(self.n)]
        if axis is rows:
            words = plgpu.load(entry.at[pl.ds(start + 64 * self.warpgroup, 64)], layout=PER_ROW)
            words = along_rows(words, zeros(columns.tokens))
        else:
            own = entry.at[pl.ds(rows.words + start, columns.tokens)]
            words = along_columns(plgpu.load(own, layout=PER_COLUMN), zeros(columns.tokens))
        return _from_words(words, axis.tables[place].dtype)

    def _in_columns(self, table: Table) -> Callable[[slice], jax.Array]:
        """For some columns, `table`. One along diagonals is loaded only then, to save registers."""
        plan = self.plan
        if table.kind != DIAGONAL:
            whole = self.table(table.name)
            return lambda columns: whole[:, columns]
        number = plan.diagonals.index(table)
        if plan.has_windows:
            return lambda columns: _from_words(self._in_window(number, columns), table.dtype)
        query, key = (self.table(x.name) for x in diagonals.PLACES)

        def gathered(columns: slice) -> jax.Array:
            entries = query[:, columns] + key[:, columns]
            words = ptx.gather(self.diagonals, filled_like(entries, number), entries)
            return _from_words(words, table.dtype)

        return gathered

    def _in_window(self, number: int, columns: slice) -> jax.Array:
        pipeline = self.pipelines.words
        assert pipeline is not None
        # This warpgroup's part of the window starts with the diagonal below its last row.
        first = self.plan.rows.tokens - 64 * (self.warpgroup + 1) + columns.start
        count = 64 + columns.stop - columns.start
        own = pl.ds(self.plan.window_start(number) + 2 * first, 2 * count)
        return ptx.load_diagonals(pipeline.data.at[pipeline.slot(self.n), own])

    def scale(self, of_work_tile: Numeric) -> Numeric:
        """That of the work tile serves unless the terms have their own."""
        if "scale" in self.plan.table_names:
            return self.table("scale")
        return of_work_tile if self.plan.scale is None else np.float32(self.plan.scale)

    def logits(self, scores: jax.Array, scale: Numeric, wanted: Sequence[str] = ()) -> Logits:
        """With the `wanted` derivatives. `scale` is the work tile's."""
        plan = self.plan
        names = plan.table_names
        scale = self.scale(scale)
        values = scores
        factor = scale
        derivatives: Derivatives = dict.fromkeys(wanted)
        if plan.soft_cap is not None:
            tanh = jnp.tanh if plan.has_rough_tanh else functools.partial(ptx.function, "tanh")
            values = tanh(values * (factor * (1 / plan.soft_cap)))
            factor = plan.soft_cap
            if SCORE in wanted:
                derivatives[SCORE] = 1 - values * values
            if BEND in wanted:
                derivatives[BEND] = values * (-2 / plan.soft_cap)
        if not plan.are_unbounded:
            return Logits(values, plan.factor(scale), derivatives)

        # All kernels must round a logit alike, so the compiler may not choose what to fuse.
        if "bias" in names or self.pipelines.bias is not None:
            values = ptx.fma(values, filled_like(values, factor), self.table("bias"))
        else:
            values *= factor
        if "slopes" in names:
            distance = jnp.abs(self.table("i") - self.table("j"))
            values = ptx.fma(-self.table("slopes"), distance, values)
            if "slopes" in wanted:
                derivatives["slopes"] = -distance
        if plan.score_mod is not None:
            values, derivatives = self._modified(plan.score_mod, values, derivatives)
        return Logits(values, 1.0, derivatives)

    def _modified(
        self, score_mod: Split, values: jax.Array, derivatives: Derivatives
    ) -> tuple[jax.Array, Derivatives]:
        """After `score_mod`.

        It gives the derivatives by its own tables. The others are by what came before it, so the
        chain rule multiplies them by its derivative by the score, unless that is the constant 1.
        """
        offered = [SCORE, *(table.name for table in score_mod.tables if is_float(table))]
        ones = {
            x for x, by in zip(offered, score_mod.per_score.outvars[1:], strict=True) if is_one(by)
        }
        own = [name for name in offered[1:] if name in derivatives]
        needs_chain_rule = len(own) < len(derivatives) and SCORE not in ones
        varying = [name for name in own if name not in ones]
        needed = [*varying, SCORE] if needs_chain_rule else varying
        places = [0, *(1 + offered.index(name) for name in needed)]
        inputs = map(self._in_columns, score_mod.tables)
        values, *found = elementwise.evaluate(score_mod.per_score, places, values, *inputs)
        if needs_chain_rule:
            outer = found.pop()
            derivatives = {k: outer if x is None else outer * x for k, x in derivatives.items()}
        return values, derivatives | dict.fromkeys(own) | dict(zip(varying, found, strict=True))

    def chained(self, x: jax.Array, derivative: jax.Array | None) -> jax.Array:
        """x * derivative. It is 0 where x is: a hidden score's derivative may be NaN."""
        if derivative is None:
            return x
        if self.plan.score_mod is None:
            return x * derivative
        return lax.select(x != 0, x * derivative, x)

    def kept(self) -> jax.Array:
        """Which weights dropout keeps."""
        assert self.plan.dropout is not None
        return self.plan.dropout.keeps(*(list(map(self.table, names)) for names in tables.WORDS))

    def kept_bits(self) -> jax.Array | None:
        """The same as bits for `ptx.hide`, in four registers, or None without dropout.

        It needs no scores, so call it while their product runs.
        """
        if self.plan.dropout is None:
            return None
        bits = zeros(8, jnp.int32)
        for s, strip in enumerate(strips(self.kept())):
            bits = lax.select(strip, bits | (1 << s), bits)
        return lax.optimization_barrier(bits)

    def dropped(self, x: jax.Array, kept_bits: jax.Array | None, again: bool = False) -> jax.Array:
        """With zeros for what dropout drops. `again` is for a second use of the same bits."""
        if kept_bits is None:
            return x
        if again:  # Or else ptxas would save the first use's predicates, one by one.
            kept_bits >>= ptx.opaque_zero(self.n)
        return ptx.hide(x, kept_bits, 0.0)


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.float32:
        return lax.bitcast_convert_type(words, dtype)
    # Not a bitcast, after which Mosaic would still take unsigned integers for signed.
    return words != 0 if dtype == jnp.bool_ else words.astype(dtype)
