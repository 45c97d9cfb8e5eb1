"""What a kernel knows at compile time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import Device
from jflash._backends.gpu import diagonals, limits, tables
from jflash._backends.gpu.score_mod import HEAD, Table, split
from jflash._backends.triton import tuning
from jflash._backends.triton.instructions import ScoreProgram, program_of
from jflash._backends.triton.packing import PackedTable, Packer, Packers
from jflash._backends.triton.walk_plan import MaskTest, WorkGrid, mask_tests, work_grid
from jflash._jax.numbers import Numeric, ceil_div, column, round_up
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens
from jflash._schedule.idle_tokens import Idle
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.walks import Schedule
from jflash._sizes import Side


class TermTable(NamedTuple):
    """How a kernel loads one table of the score terms.

    Attributes:
      side: Whose tokens index it, unless it has one value for each head. None along diagonals.
      is_float: Whether its words are the bits of float32. If not, a kernel reads them as int32.
      packed: Its place in `Buffers.words`.
    """

    side: Side | None
    is_float: bool
    packed: PackedTable


class TiledTensor(NamedTuple):
    """An array [B, length, heads, size], which a kernel takes in tiles of so many `rows`.

    Attributes:
      widths: A tile is cut along the head into chunks of these widths. Only the last may differ.
      depth: If not None, a block holds no tile for a product that sums over the head. It loads so
        many columns of both operands at a time.
      group: Under GQA, how many query heads share one of its heads.
      is_real: A table that is 0 for idle tokens and past the end, if any token can be idle.
    """

    length: int
    heads: int
    size: int
    rows: int
    widths: tuple[int, ...]
    depth: int | None
    group: int
    is_real: PackedTable | None = None


class BiasShape(NamedTuple):
    """That of a matrix of bias, [batch rows, heads, T, S]. `batch` is `Terms.bias_batch`."""

    batch: tuple[tuple[int, int], ...]
    heads: int
    T: int
    S: int


class TritonPlan(NamedTuple):
    """The compile-time constant that describes a launch to its kernel.

    Attributes:
      side: Whether the rows of a tile of scores are queries or keys.
      rows, columns: That tile's size.
      products: How the tensor cores multiply.
      is_wide: As in `tuning`.
      work: What the blocks serve.
      queries, outs, keys, values: Q, O and dO, K, and V.
      ranges: What every masked tile tests, or None if no tile is masked.
      rest: What irregular tiles test besides, in postfix order.
      tables: The scale, the tables of all score terms, and the sinks.
      table_names: Their names, as in `gpu.tables.of`. A kernel finds each by its name.
      matrix: The bias, if it differs along both sides and so is no table.
      score_mod: Its part that runs on each score, or None.
      soft_cap, are_unbounded, may_hide, gain: As in `Terms`.
      has_rough_tanh: As in `limits`.
      threshold: `Dropout.threshold`, or None without dropout.
    """

    side: Side
    rows: int
    columns: int
    products: tuning.Products
    is_wide: bool
    work: WorkGrid
    queries: TiledTensor
    outs: TiledTensor
    keys: TiledTensor
    values: TiledTensor
    ranges: MaskTest | None
    rest: tuple[MaskTest, ...]

    tables: tuple[TermTable, ...]
    table_names: tuple[str, ...]
    matrix: BiasShape | None
    score_mod: ScoreProgram | Any
    soft_cap: float | None
    are_unbounded: bool
    may_hide: bool
    gain: float
    has_rough_tanh: bool
    threshold: int | None

    @property
    def may_fuse(self) -> bool:
        """Whether the compilers may. In a `score_mod`, each kernel's could choose otherwise."""
        return self.score_mod is None


def make_plan(
    problem: Problem,
    schedule: Schedule,
    side: Side,
    batch_and_heads: tuple[int, int],
    device: Device,
    idle: tuple[Idle, Idle],
    chunks: tuple[tuning.HeadChunks, tuning.HeadChunks],
    by_tile: bool = False,
    more_tables: Mapping[Table, jax.Array] | None = None,
) -> tuple[TritonPlan, list[Numeric | None]]:
    """The plan, and the operands that `tile.Buffers` names.

    Args:
      problem: The call.
      schedule: The kernel's walks.
      side: Whether the kernel's rows are queries or keys.
      batch_and_heads: How many batch rows and heads have work tiles of their own.
      device: The card.
      idle: The queries and the keys to read as zeros.
      chunks: Those of the keys and of the values.
      by_tile: Whether its walks list heads or the tiles of diagonals, and not those of a row.
      more_tables: Beside those of the terms.
    """
    B, T, S, N, *_ = problem.sizes
    packers = Packers()
    tile = schedule.tile
    listed = max(B * N, B * ceil_div(T, tile.queries), ceil_div(S, tile.keys)) if by_tile else 0
    work = work_grid(schedule, batch_and_heads, packers, device, listed)
    plan = plan_into(packers, problem, schedule, side, work, idle, chunks, None, more_tables)
    return plan, packers.operands(problem)


def plan_into(
    packers: Packers,
    problem: Problem,
    schedule: Schedule,
    side: Side,
    work: WorkGrid,
    idle: tuple[Idle, Idle],
    chunks: tuple[tuning.HeadChunks, tuning.HeadChunks],
    row_tiles: RowTiles | None = None,
    more_tables: Mapping[Table, jax.Array] | None = None,
) -> TritonPlan:
    """`make_plan`, for buffers that hold more. With `row_tiles`, a pack of heads counts as one."""
    _, T, S, N, K, H, Hv = problem.sizes
    terms = problem.terms
    tile = schedule.tile
    filled = round_up(T, tile.queries), round_up(S, tile.keys)
    group = N // K
    if row_tiles is not None:
        # A packed sequence's last tile of keys may start anywhere.
        is_packed = row_tiles.sequence is not None and not problem.kv.is_paged
        filled = T, filled[Side.KEY] + tile.keys * is_packed
        group //= row_tiles.rows.heads
    masks, bits, flags = packers.masks, packers.bits, packers.flags
    of_keys, of_values = chunks
    real_queries, real_keys = (_is_real(problem, x, idle[x], filled[x], flags) for x in Side)
    lo = masks.add(schedule.ranges.lo) if schedule.tests_lo else None
    hi = masks.add(schedule.ranges.hi) if schedule.tests_hi else None
    bias = jax.eval_shape(limits.loadable, terms.bias) if terms.has_matrix_bias else None
    term_tables = dict(
        _term_tables(problem, side, filled, packers.words, row_tiles, more_tables or {})
    )
    return TritonPlan(
        side=side,
        rows=tile[side],
        columns=tile[side.other],
        products=tuning.products(problem),
        is_wide=tuning.is_wide(problem),
        work=work,
        queries=TiledTensor(T, N, H, tile.queries, *of_keys, 1, real_queries),
        outs=TiledTensor(T, N, Hv, tile.queries, *of_values, 1, real_queries),
        keys=TiledTensor(S, K, H, tile.keys, *of_keys, group, real_keys),
        values=TiledTensor(S, K, Hv, tile.keys, *of_values, group, real_keys),
        ranges=MaskTest("range", lo, hi) if schedule.has_masked_tiles else None,
        rest=() if schedule.rest is None else tuple(mask_tests(schedule.rest, masks, bits)),
        tables=tuple(term_tables.values()),
        table_names=tuple(term_tables),
        matrix=None if bias is None else BiasShape(terms.bias_batch, *bias.shape[1:]),
        score_mod=_score_program(problem, row_tiles),
        soft_cap=terms.soft_cap and float(terms.soft_cap),
        are_unbounded=terms.are_unbounded,
        may_hide=terms.may_hide,
        gain=terms.gain,
        has_rough_tanh=limits.has_rough_tanh(problem),
        threshold=terms.dropout.threshold if terms.dropout else None,
    )


def _score_program(problem: Problem, row_tiles: RowTiles | None) -> ScoreProgram | None:
    if problem.terms.score_mod is None:
        return None
    offset = problem.visibility.query_offset
    is_plain = _has_plain_tiles(problem, row_tiles)
    is_exact = isinstance(offset, int) and abs(offset) + max(problem.sizes.lengths) < 2**23
    parts = split(problem.terms.score_mod.program)
    return program_of(parts, int(offset) if is_plain and is_exact else None)


def _has_plain_tiles(problem: Problem, row_tiles: RowTiles | None) -> bool:
    """Whether the rows of a tile are neighbouring tokens of one sequence, and so its columns."""
    return row_tiles is None and problem.visibility.boundaries is None


def _term_tables(
    problem: Problem,
    row_side: Side,
    filled: tuple[int, int],
    words: Packer,
    row_tiles: RowTiles | None,
    more: Mapping[Table, jax.Array],
) -> Iterator[tuple[str, TermTable]]:
    """Packs whatever `tables.of` lists. The scale and the sinks join it as tables for heads."""
    terms = problem.terms
    scale = column(problem.scale, np.float32)[..., None].view(np.int32)
    yield "scale", TermTable(row_side, True, words.add(scale))

    listed = [*tables.of(terms), *more]
    values = tables.values(problem, row_side, filled) | {table.name: x for table, x in more.items()}
    if terms.sinks is not None:
        listed.append(Table("sinks", HEAD, np.dtype(np.float32)))
        values["sinks"] = terms.sinks[..., None].astype(np.float32) * limits.log_unit(terms)
    if along_diagonals := tables.of_diagonals(terms):
        if _has_plain_tiles(problem, row_tiles):
            entries = diagonals.in_order(problem, row_side, filled)
        else:
            flat, places = diagonals.by_places(problem, filled)
            entries = flat[:, None, None]
            listed += diagonals.PLACES
            values |= places
        for table, own in zip(along_diagonals, entries, strict=True):
            yield table.name, TermTable(None, table.dtype == np.float32, words.add(own))
    for table in listed:
        side = tables.side_of(table.kind, row_side)
        _, heads, tokens = values[table.name].shape
        bits = tables.as_words(values[table.name], filled[side] if tokens > 1 else 1)
        if row_tiles is not None and side is Side.QUERY:
            differs_in_a_tile = tokens > 1 or min(heads, row_tiles.rows.heads) > 1
            bits = row_tiles.spread(bits) if differs_in_a_tile else bits
        yield table.name, TermTable(side, table.dtype == np.float32, words.add(bits))


def _is_real(
    problem: Problem, side: Side, idle: Idle, filled: int, flags: Packer
) -> PackedTable | None:
    """`TiledTensor.is_real`."""
    count = problem.sizes.lengths[side]
    if (is_idle := idle_tokens.flags(idle, count)) is None:
        return None
    # As wide as the inputs. Triton orders a product's sum by the narrowest load behind its
    # operands, so with narrower flags a score's last bit would differ between the kernels.
    # Wider ones would take a stage of the pipeline from the tiles that they mask.
    dtype = np.int16 if problem.query.dtype.itemsize == 2 else np.int32
    return flags.add(jnp.pad(~is_idle, ((0, 0), (0, filled - count)))[:, None].astype(dtype))
