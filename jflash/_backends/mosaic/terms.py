"""The score terms inside a kernel.

For each step the producer loads the tables' words for the tile's rows and columns, and the tile
of the bias. So a computing warpgroup holds nothing for them from one step to the next.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from jflash._backends.gpu import limits, tables
from jflash._backends.gpu.backward import SCORE
from jflash._backends.gpu.limits import LOG2_E
from jflash._backends.gpu.score_mod import HEAD, KEY, QUERY, Split, Table, split
from jflash._backends.mosaic import elementwise, ptx
from jflash._backends.mosaic.pack_gqa import Packing
from jflash._backends.mosaic.pipeline import Ring
from jflash._backends.mosaic.tile import (
    PER_COLUMN,
    PER_ROW,
    SWIZZLED,
    Ref,
    along_columns,
    along_rows,
    filled_like,
    share_of,
    strips,
    zeros,
)
from jflash._functions.interpreter import is_float
from jflash._jax.numbers import Numeric, round_up
from jflash._problem.dropout import Dropout
from jflash._problem.problem import Problem
from jflash._problem.terms import bias_row
from jflash._schedule.walks import TileShape


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What is static about the terms of a kernel whose rows are queries (side 0) or keys (1)."""

    side: int
    size: tuple[int, int]  # A tile's rows and columns.
    tables: tuple[tuple[Table, ...], ...]  # For rows, and for columns.
    scale: float | None  # None if it is in a table, or if each item's serves.
    soft_cap: float | None
    has_rough_tanh: bool
    bias_batch: tuple[tuple[int, int], ...]
    score_mod: Split | None
    dropout: Dropout | None
    are_unbounded: bool
    log_unit: float

    def exp(self, x: jax.Array) -> jax.Array:
        return jnp.exp2(x * LOG2_E if self.are_unbounded else x)

    def factor(self, scale: Numeric) -> Numeric:
        """`Problem.logit_factor` in `log_unit`, for an item with this scale."""
        if self.are_unbounded:
            return 1.0
        return (scale if self.soft_cap is None else np.float32(self.soft_cap)) * np.float32(LOG2_E)

    def minus(self, values: jax.Array, peak: jax.Array) -> jax.Array:
        """Exactly 0 at the peak, even if a `score_mod` ends in a multiplication."""
        return values - peak if self.score_mod is None else ptx.function("sub", values, peak)

    @property
    def gain(self) -> float:
        return 1.0 if self.dropout is None else self.dropout.gain

    def length(self, axis: int) -> int:
        """The words that a tile's rows (axis 0) or columns (axis 1) take."""
        return len(self.tables[axis]) * self.size[axis]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """Attributes:
    words: For rows and for columns: int32 [B or 1, N or 1, tiles * tables * tokens], or None.
    bias: [rows of the bias, N or 1, T, S], if it is a matrix.
    """

    plan: Plan = dataclasses.field(metadata={"static": True})
    words: tuple[Ref | None, ...]
    bias: Ref | None

    @classmethod
    def of(
        cls,
        problem: Problem,
        tile: TileShape,
        side: int,
        packing: Packing | None = None,
        per_query: dict[str, jax.Array] | None = None,
    ) -> "Operands":
        """`per_query` are more tables of floats."""
        terms, sides, per_query = problem.terms, (side, 1 - side), per_query or {}
        lengths = round_up(problem.sizes.T, tile.queries), round_up(problem.sizes.S, tile.keys)
        listed = tables.of(terms)
        if packing is None:
            values = tables.values(problem, side, lengths) | per_query
        else:
            values = tables.values(problem, side, (packing.queries, lengths[1]))
            for name in (x.name for x in listed if x.kind != KEY):
                values[name] = packing.table(values[name], tile.queries)
        listed += [Table(name, QUERY, np.dtype(np.float32)) for name in per_query]
        is_static = isinstance(problem.scale, float)
        if per_query and not is_static:  # The batch row may change within an item.
            listed.append(Table("scale", HEAD, np.dtype(np.float32)))
            values["scale"] = problem.scale.reshape(-1, 1, 1)
        kinds = (HEAD, tables.SIDES[side]), (tables.SIDES[1 - side],)
        by_axis = tuple(tuple(x for x in listed if x.kind in each) for each in kinds)
        plan = Plan(
            side,
            (tile[side], tile[1 - side]),
            by_axis,
            float(problem.scale) if is_static and per_query else None,
            terms.soft_cap and float(terms.soft_cap),
            has_rough_tanh=limits.has_rough_tanh(problem),
            bias_batch=terms.bias_batch,
            score_mod=split(terms.score_mod.program) if terms.score_mod else None,
            dropout=terms.dropout and Dropout(terms.dropout.rate, None),
            are_unbounded=terms.are_unbounded,
            log_unit=limits.log_unit(terms),
        )
        words = tuple(
            _stacked([values[x.name] for x in own], lengths[i], tile[i])
            for own, i in zip(by_axis, sides, strict=True)
        )
        return cls(plan, words, limits.loadable(terms.bias) if terms.has_matrix_bias else None)

    def rings(self, stages: int, bias_stages: int, readers: int, bias_readers: int) -> "Rings":
        plan, words, bias = self.plan, None, None
        if copies := sum(x is not None for x in self.words):
            data = plgpu.SMEM((stages, plan.length(0) + plan.length(1)), jnp.int32)
            words = Ring.of(data, stages, arrivals=copies, readers=readers)
        if self.bias is not None:
            queries, keys = plan.size[plan.side], plan.size[1 - plan.side]
            chunk = 128 // self.bias.dtype.itemsize
            shape = bias_stages, keys // chunk, queries, chunk
            data = plgpu.SMEM(shape, self.bias.dtype, transforms=SWIZZLED)
            bias = Ring.of(data, bias_stages, arrivals=keys // chunk, readers=bias_readers)
        return Rings(words, bias)


def _stacked(values: list[jax.Array], length: int, size: int) -> jax.Array | None:
    if not values:
        return None

    def words(x: jax.Array) -> jax.Array:
        return tables.as_words(x, length).reshape(*x.shape[:2], -1, size)

    stacked = jnp.stack(jnp.broadcast_arrays(*map(words, values)), 3)
    return stacked.reshape(*stacked.shape[:2], -1)


class Rings(NamedTuple):
    words: Ring | None
    bias: Ring | None


class Where(NamedTuple):
    """A tile of scores. Its row and column count tiles."""

    batch: Numeric
    head: Numeric
    row: Numeric
    column: Numeric


class Logits(NamedTuple):
    """`values` times `factor` are the logits in `Plan.log_unit`.

    `slopes` are their derivatives by the arrays that were asked for. None stands for 1.
    """

    values: jax.Array
    factor: Numeric
    slopes: dict[str, jax.Array | None]


class Reader(NamedTuple):
    """One warpgroup's view of the terms of step n, whose bias is entry `bias_n`."""

    operands: Operands
    rings: Rings
    n: Numeric
    bias_n: Numeric
    warpgroup: Numeric

    @property
    def plan(self) -> Plan:
        return self.operands.plan

    def wait(self, words: bool = True, bias: bool = True) -> None:
        for ring, n in self._entries(words, bias):
            ring.wait(n)

    def release(self, words: bool = True, bias: bool = True) -> None:
        if entries := self._entries(words, bias):
            ptx.fence()
        for ring, n in entries:
            ring.release(n)

    def _entries(self, *chosen: bool) -> list[tuple[Ring, Numeric]]:
        entries = zip(self.rings, (self.n, self.bias_n), chosen, strict=True)
        return [(ring, n) for ring, n, is_chosen in entries if is_chosen and ring is not None]

    def table(self, name: str) -> jax.Array:
        """Its value at each of this warpgroup's scores."""
        plan, ring = self.plan, self.rings.words
        if name == "bias" and self.rings.bias is not None:
            tile = self.rings.bias.data.at[self.rings.bias.slot(self.bias_n)]
            return ptx.load_tile(tile, self.warpgroup, transposed=bool(plan.side))
        assert ring is not None
        axis, place, dtype = next(
            (axis, place, table.dtype)
            for axis, own in enumerate(plan.tables)
            for place, table in enumerate(own)
            if table.name == name
        )
        start, entry = place * plan.size[axis], ring.data.at[ring.slot(self.n)]
        if axis == 0:
            words = plgpu.load(entry.at[pl.ds(start + 64 * self.warpgroup, 64)], layout=PER_ROW)
        else:
            words = plgpu.load(
                entry.at[pl.ds(plan.length(0) + start, plan.size[1])], layout=PER_COLUMN
            )
        words = (along_columns if axis else along_rows)(words, zeros(plan.size[1]))
        if dtype == jnp.float32:
            return lax.bitcast_convert_type(words, dtype)
        # Mosaic's bitcast between integers would keep the sign.
        return words != 0 if dtype == jnp.bool_ else words.astype(dtype)

    def logits(self, scores: jax.Array, scale: Numeric, wanted: Sequence[str] = ()) -> Logits:
        """`wanted` names tables, "bias" or `SCORE`."""
        plan = self.plan
        names = {table.name for own in plan.tables for table in own}
        if "scale" in names:
            scale = self.table("scale")
        elif plan.scale is not None:
            scale = np.float32(plan.scale)
        values, factor = scores, scale
        slopes: dict[str, Any] = dict.fromkeys(wanted)
        if plan.soft_cap is not None:
            tanh = jnp.tanh if plan.has_rough_tanh else functools.partial(ptx.function, "tanh")
            values, factor = tanh(values * (factor * (1 / plan.soft_cap))), plan.soft_cap
            if SCORE in wanted:
                slopes[SCORE] = 1 - values * values
        if not plan.are_unbounded:
            return Logits(values, plan.factor(scale), slopes)

        # All kernels must round a logit alike, so the compiler may not choose what to fuse.
        if "bias" in names or self.rings.bias is not None:
            values = ptx.fma(values, filled_like(values, factor), self.table("bias"))
        else:
            values *= factor
        if "slopes" in names:
            distance = jnp.abs(self.table("i") - self.table("j"))
            values = ptx.fma(-self.table("slopes"), distance, values)
            if "slopes" in wanted:
                slopes["slopes"] = -distance
        if plan.score_mod is not None:
            values, slopes = self._modified(plan.score_mod, values, slopes)
        return Logits(values, 1.0, slopes)

    def _modified(self, parts: Split, values: jax.Array, slopes: dict[str, Any]) -> Any:
        results = [SCORE, *(table.name for table in parts.tables if is_float(table))]
        own = [name for name in results[1:] if name in slopes]
        by_score = parts.per_score.outvars[1]
        is_chained = len(own) < len(slopes) and not (
            isinstance(by_score, Literal) and by_score.val == 1
        )
        places = [0, *(1 + results.index(name) for name in own + [SCORE] * is_chained)]
        inputs = (self.table(table.name) for table in parts.tables)
        values, *found = elementwise.evaluate(parts.per_score, places, values, *inputs)
        if is_chained:
            slopes = {name: found[-1] if x is None else found[-1] * x for name, x in slopes.items()}
        return values, slopes | dict(zip(own, found, strict=False))

    def chained(self, x: jax.Array, slope: jax.Array | None) -> jax.Array:
        """`x` times one of `Logits.slopes`, which may be NaN where the score is hidden."""
        if slope is None:
            return x
        return x * slope if self.plan.score_mod is None else lax.select(x != 0, x * slope, x)

    def kept(self) -> jax.Array:
        """Which weights dropout keeps."""
        assert self.plan.dropout is not None
        return self.plan.dropout.keeps(*(list(map(self.table, names)) for names in tables.WORDS))

    def kept_bits(self) -> jax.Array | None:
        """The same for `ptx.hide`, in four registers. It belongs under the scores' product."""
        if self.plan.dropout is None:
            return None
        bits = zeros(8, jnp.int32)
        for s, strip in enumerate(strips(self.kept())):
            bits = lax.select(strip, bits | (1 << s), bits)
        return lax.optimization_barrier(bits)

    def dropped(self, x: jax.Array, kept_bits: jax.Array | None, again: bool = False) -> jax.Array:
        if kept_bits is None:
            return x
        # n >> 30 is 0. Without it, ptxas would store the first use's predicates, one by one.
        return ptx.hide(x, kept_bits >> (self.n >> 30) if again else kept_bits, 0.0)


def load_words(operands: Operands, rings: Rings, n: Numeric, where: Where) -> None:
    """The producer fills entry n."""
    if (ring := rings.words) is None:
        return
    plan, slot = operands.plan, ring.slot(n)
    ring.acquire(n)
    for axis, (words, tile) in enumerate(zip(operands.words, where[2:], strict=True)):
        if words is not None:
            length = plan.length(axis)
            plgpu.copy_gmem_to_smem(
                share_of(words, where.batch, where.head).at[pl.ds(tile * length, length)],
                ring.data.at[slot, pl.ds(axis * plan.length(0), length)],
                ring.full.at[slot],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )


def load_bias(operands: Operands, rings: Rings, n: Numeric, where: Where) -> None:
    if (ring := rings.bias) is None or operands.bias is None:
        return
    plan, slot, (_, chunks, queries, chunk) = operands.plan, ring.slot(n), ring.data.shape
    bias = share_of(operands.bias, bias_row(plan.bias_batch, where.batch), where.head)
    row, column = where[2 + plan.side], where[3 - plan.side]
    ring.acquire(n)
    for c in range(chunks):
        box = bias.at[pl.ds(row * queries, queries), pl.ds((column * chunks + c) * chunk, chunk)]
        plgpu.copy_gmem_to_smem(box, ring.data.at[slot, c], ring.full.at[slot])
