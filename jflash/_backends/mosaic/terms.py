"""Brings the score terms into shared memory.

The terms are tables, with a word for each head, query or key, and perhaps a matrix of bias. For
each step the producer loads the words of the tile's rows and columns, and the tile of the bias.
So a consumer holds nothing for them from one step to the next. `logits` applies them.

Of a table along diagonals, a plain tile needs a *window* of rows + columns entries, which comes
with those words. In other tiles, each thread loads its scores' entries from global memory.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.gpu import diagonals, limits, tables
from jflash._backends.gpu.limits import LOG2_E
from jflash._backends.gpu.score_mod import HEAD, KEY, QUERY, Split, Table, split
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.tile import SWIZZLED, Ref, filled_like, share_of
from jflash._jax.numbers import Numeric, ceil_div, round_up
from jflash._problem.dropout import Dropout
from jflash._problem.problem import Problem
from jflash._problem.terms import bias_row
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.sequence_keys import KeyTiles
from jflash._schedule.walks import TileShape
from jflash._sizes import Side


class AxisTables(NamedTuple):
    """The tables along a tile's rows, or along its columns, and how many tokens those are."""

    tables: tuple[Table, ...]
    tokens: int

    @property
    def words(self) -> int:
        """For one tile. Each table's are contiguous."""
        return len(self.tables) * self.tokens


@dataclasses.dataclass(frozen=True, eq=False)
class TermsPlan:
    """What is static about a kernel's terms.

    Attributes:
      side: Whether a tile's rows are queries or keys.
      rows: That side's tables, and those of the heads.
      columns: The other side's.
      diagonals: The tables along diagonals.
      has_windows: Whether those come in windows. If not, `diagonals.PLACES` are among the others.
      all_rows: How many rows all tiles have.
      scale: None if it is in a table, or if each work tile's serves.
      dropout: Without its key.
      are_unbounded, may_hide: As in `Terms`.
      log_unit: A logit times this is what `exp` takes: log2(e), or 1 if the terms are unbounded.
      finds_max: Whether the softmax keeps track of its largest weight.
    """

    side: Side
    rows: AxisTables
    columns: AxisTables
    diagonals: tuple[Table, ...]
    has_windows: bool
    all_rows: int
    scale: float | None
    soft_cap: float | None
    has_rough_tanh: bool
    bias_batch: tuple[tuple[int, int], ...]
    score_mod: Split | None
    dropout: Dropout | None
    are_unbounded: bool
    may_hide: bool
    log_unit: float
    finds_max: bool = False

    @classmethod
    def of_logits(cls, soft_cap: float | None) -> "TermsPlan":
        """For a kernel that loads no tables, and holds whole logits in natural units."""
        none = AxisTables((), 0)
        return cls(
            Side.KEY,
            rows=none,
            columns=none,
            diagonals=(),
            has_windows=False,
            all_rows=0,
            scale=None,
            soft_cap=soft_cap and float(soft_cap),
            has_rough_tanh=False,
            bias_batch=(),
            score_mod=None,
            dropout=None,
            are_unbounded=True,
            may_hide=False,
            log_unit=1.0,
        )

    @property
    def table_names(self) -> set[str]:
        return {table.name for table in self.rows.tables + self.columns.tables}

    @property
    def windows(self) -> int:
        return len(self.diagonals) * self.has_windows

    @property
    def window_words(self) -> int:
        """Each entry comes with the next, so that a thread loads any two neighbours at once."""
        return 2 * (self.rows.tokens + self.columns.tokens)

    def window_start(self, number: int) -> int:
        """Where this window lies in an entry of `TermPipelines.words`."""
        return self.rows.words + self.columns.words + number * self.window_words

    def exp(self, x: jax.Array) -> jax.Array:
        """The exponential of a number in `log_unit`."""
        return jnp.exp2(x * LOG2_E if self.are_unbounded else x)

    def exponents(self, values: jax.Array, factor: Numeric, offsets: jax.Array) -> jax.Array:
        """The logits in base 2, plus `offsets`. An unbounded logit alone could overflow there."""
        if self.are_unbounded:
            return ptx.fma(values, filled_like(values, factor * LOG2_E), offsets)
        return values * factor + offsets

    def factor(self, scale: Numeric) -> Numeric:
        """`Problem.logit_factor` in `log_unit`, for a work tile with this scale."""
        if self.are_unbounded:
            return 1.0
        return (scale if self.soft_cap is None else np.float32(self.soft_cap)) * np.float32(LOG2_E)

    def minus(self, values: jax.Array, peak: jax.Array) -> jax.Array:
        """values - peak, which must be exactly 0 at the peak.

        If a `score_mod` ends in a multiplication, ptxas would fuse that with a plain subtraction,
        and so subtract from a product that is not rounded as the peak was.
        """
        return values - peak if self.score_mod is None else ptx.function("sub", values, peak)

    @property
    def gain(self) -> float:
        """Dropout's 1 / (1 - rate)."""
        return 1.0 if self.dropout is None else self.dropout.gain


class TermPipelines(NamedTuple):
    """An entry of `words` has the rows' words, the columns', and then the windows."""

    words: Pipeline | None
    bias: Pipeline | None


class ScoreTile(NamedTuple):
    """Which tile of scores a step makes. Its row and column count tiles.

    The tables of keys in pages have a row for each sequence, which is then the `column_batch`.
    """

    batch: Numeric
    head: Numeric
    row: Numeric
    column: Numeric
    column_batch: Numeric = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TermOperands:
    """The terms in global memory.

    Attributes:
      row_words, column_words: int32 [B or 1, N or 1, tiles * tables * tokens], if there are tables.
      bias: [rows of the bias, N or 1, T, S], if it is a matrix.
      diagonals: None without such tables. For windows, int32 [B or 1, N or 1, tables * words].
        Otherwise `ByPlaces.words`.
    """

    plan: TermsPlan = dataclasses.field(metadata={"static": True})
    row_words: Ref | None
    column_words: Ref | None
    bias: Ref | None
    diagonals: Ref | None

    @classmethod
    def of(
        cls,
        problem: Problem,
        tile: TileShape,
        side: Side,
        row_tiles: RowTiles | None = None,
        key_tiles: KeyTiles | None = None,
        per_query: dict[str, jax.Array] | None = None,
        more_tables: dict[Table, jax.Array] | None = None,
    ) -> "TermOperands":
        """For a kernel whose rows are `side`. `per_query` are the backward pass's tables.

        `row_tiles` and `key_tiles` say where the tokens stand, unless they stand in their order.
        """
        terms = problem.terms
        per_query = per_query or {}
        lengths = round_up(problem.sizes.T, tile.queries), round_up(problem.sizes.S, tile.keys)
        listed = tables.of(terms)
        tokens = lengths if row_tiles is None else (problem.sizes.T, lengths[Side.KEY])
        values = tables.values(problem, side, tokens) | per_query
        along_diagonals = tuple(tables.of_diagonals(terms))
        has_windows = row_tiles is None and diagonals.have_windows(problem)
        entries = None
        if has_windows:
            entries = _in_pairs(diagonals.in_order(problem, side, lengths))
        elif along_diagonals:
            entries, places = diagonals.by_places(problem, tokens)
            listed += diagonals.PLACES
            values |= places
        if row_tiles is not None:
            for name, kind, *_ in listed:
                if layout := key_tiles if kind == KEY else row_tiles:
                    values[name] = layout.spread(values[name])
            keys = lengths[Side.KEY] if key_tiles is None else key_tiles.keys.shape[1]
            lengths = row_tiles.tiles * tile.queries, keys
        listed += [Table(name, QUERY, np.dtype(np.float32)) for name in per_query]
        for table, x in (more_tables or {}).items():
            listed.append(table)
            values[table.name] = x
        is_static = isinstance(problem.scale, float)
        if per_query and not is_static:  # The batch row may change within a work tile.
            listed.append(Table("scale", HEAD, np.dtype(np.float32)))
            values["scale"] = problem.scale.reshape(-1, 1, 1)

        def along(side: Side, *more_kinds: str) -> tuple[AxisTables, jax.Array | None]:
            own = tuple(x for x in listed if x.kind in (tables.SIDES[side], *more_kinds))
            words = _stacked([values[x.name] for x in own], lengths[side], tile[side])
            return AxisTables(own, tile[side]), words

        rows, row_words = along(side, HEAD)
        columns, column_words = along(side.other)
        plan = TermsPlan(
            side,
            rows,
            columns,
            along_diagonals,
            has_windows,
            all_rows=lengths[side],
            scale=float(problem.scale) if is_static and per_query else None,
            soft_cap=terms.soft_cap and float(terms.soft_cap),
            has_rough_tanh=limits.has_rough_tanh(problem),
            bias_batch=terms.bias_batch,
            score_mod=split(terms.score_mod.program) if terms.score_mod else None,
            dropout=terms.dropout and Dropout(terms.dropout.rate, None),
            are_unbounded=terms.are_unbounded,
            may_hide=terms.may_hide,
            log_unit=limits.log_unit(terms),
            finds_max=problem.wants_max_logits,
        )
        bias = limits.loadable(terms.bias) if terms.has_matrix_bias else None
        return cls(plan, row_words, column_words, bias, entries)

    def pipelines(
        self, stages: int, bias_stages: int, readers: int, bias_readers: int
    ) -> TermPipelines:
        """What `launch` is to allocate."""
        rows, columns = self.plan.rows, self.plan.columns
        words = bias = None
        windows = self.plan.windows
        if copies := windows + sum(x is not None for x in (self.row_words, self.column_words)):
            data = plgpu.SMEM((stages, self.plan.window_start(windows)), jnp.int32)
            words = Pipeline.of(data, stages, arrivals=copies, readers=readers)
        if self.bias is not None:
            queries, keys = self._query_and_key(rows.tokens, columns.tokens)
            chunk = 128 // self.bias.dtype.itemsize
            chunks = ceil_div(keys, chunk)  # 32 keys of 16 bits come with the next tile's.
            shape = bias_stages, chunks, queries, chunk
            data = plgpu.SMEM(shape, self.bias.dtype, transforms=SWIZZLED)
            bias = Pipeline.of(data, bias_stages, arrivals=chunks, readers=bias_readers)
        return TermPipelines(words, bias)

    def load_words(self, pipelines: TermPipelines, n: Numeric, at: ScoreTile) -> None:
        """The producer fills entry n of the words."""
        if (pipeline := pipelines.words) is None:
            return
        rows, columns = self.plan.rows, self.plan.columns
        slot = pipeline.slot(n)
        pipeline.acquire(n)
        column_batch = at.batch if at.column_batch is None else at.column_batch
        for words, batch, source, start, length in (
            (self.row_words, at.batch, at.row * rows.words, 0, rows.words),
            (self.column_words, column_batch, at.column * columns.words, rows.words, columns.words),
            *(self._window(number, at) for number in range(self.plan.windows)),
        ):
            if words is not None:
                plgpu.copy_gmem_to_smem(
                    share_of(words, batch, at.head).at[pl.ds(source, length)],
                    pipeline.data.at[slot, pl.ds(start, length)],
                    pipeline.full.at[slot],
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )

    def _window(self, number: int, at: ScoreTile) -> tuple[Ref, Numeric, Numeric, int, int]:
        """Its array, its batch row, its start there and in the pipeline's entry, and its length."""
        assert self.diagonals is not None
        plan = self.plan
        ahead = at.column * plan.columns.tokens - (at.row + 1) * plan.rows.tokens
        table = number * self.diagonals.shape[2] // plan.windows
        source = table + 2 * (ahead + plan.all_rows)
        return self.diagonals, at.batch, source, plan.window_start(number), plan.window_words

    def load_bias(self, pipelines: TermPipelines, n: Numeric, at: ScoreTile) -> None:
        """The producer fills entry n of the bias, whose rows are queries in every kernel."""
        if (pipeline := pipelines.bias) is None or self.bias is None:
            return
        _, chunks, queries, chunk = pipeline.data.shape
        slot = pipeline.slot(n)
        bias = share_of(self.bias, bias_row(self.plan.bias_batch, at.batch), at.head)
        query_tile, key_tile = self._query_and_key(at.row, at.column)
        _, keys = self._query_and_key(self.plan.rows.tokens, self.plan.columns.tokens)
        pipeline.acquire(n)
        for c in range(chunks):
            rows = pl.ds(query_tile * queries, queries)
            box = bias.at[rows, pl.ds(key_tile * keys + c * chunk, chunk)]
            plgpu.copy_gmem_to_smem(box, pipeline.data.at[slot, c], pipeline.full.at[slot])

    def _query_and_key(self, row: Numeric, column: Numeric) -> tuple[Numeric, Numeric]:
        return (row, column) if self.plan.side is Side.QUERY else (column, row)


def _in_pairs(entries: jax.Array) -> jax.Array:
    """From `diagonals.in_order`, each entry but the last with the next."""
    pairs = jnp.stack([entries[..., :-1], entries[..., 1:]], -1)
    return jnp.moveaxis(pairs, 0, 2).reshape(*entries.shape[1:3], -1)


def _stacked(values: list[jax.Array], length: int, tokens: int) -> jax.Array | None:
    """Interleaves tables so that one copy brings all their words for a tile of `tokens`."""
    if not values:
        return None

    def words(x: jax.Array) -> jax.Array:
        return tables.as_words(x, length).reshape(*x.shape[:2], -1, tokens)

    stacked = jnp.stack(jnp.broadcast_arrays(*map(words, values)), 3)
    return stacked.reshape(*stacked.shape[:2], -1)
