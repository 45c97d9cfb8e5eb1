"""What the forward kernel knows at compile time besides its `TritonPlan`, and its operands."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._backends.triton.launch import for_products
from jflash._backends.triton.packing import PackedTable, Packers
from jflash._backends.triton.plan import TritonPlan, make_plan, plan_into
from jflash._backends.triton.tiling import Tiling, reads_a_cache
from jflash._backends.triton.tuning import HeadChunks
from jflash._backends.triton.walk_plan import work_grid
from jflash._jax.numbers import INT32_MAX, Numeric, array_module, as_int32, bits_of, ceil_div
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens, splits
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.sequence_keys import SequenceKeys
from jflash._schedule.splits import SplitLimits
from jflash._schedule.walks import by_query
from jflash._sizes import Side

#: From this compute capability on, a GPU has instructions that convert floats of 8 bits.
_HAS_FLOAT8 = 89


class RowPlan(NamedTuple):
    """The row tiles. Their tables lie in `Buffers.masks`.

    Attributes:
      heads: How many share a tile.
      tiles: For each, the fields of a `row_tiles.RowTile`.
      spoiled: Which queries get NaN, or None.
    """

    heads: int
    tiles: PackedTable
    spoiled: PackedTable | None


class Strides(NamedTuple):
    """In elements. A stride is 0 along an axis of size 1. Without pages, a slot is a key."""

    batch: int
    page: int
    slot: int
    head: int

    @classmethod
    def of(cls, x: jax.Array, kv: KeyValues) -> "Strides":
        """Those of keys, values or their scales."""
        shape = x.shape if kv.is_paged else (len(x), 1, *x.shape[1:])
        return cls(*(math.prod(shape[i + 1 :]) * (shape[i] > 1) for i in range(4)))


class StoredLayout(NamedTuple):
    """How the keys or the values lie in their array.

    Attributes:
      strides: Those of the array.
      start: The first column, which in a joint array is not 0 for the values.
      bits_of: The name of the float whose bits the array holds as integers, or None.
      scale_strides: Those of the scale, or None without one.
    """

    strides: Strides
    start: int
    bits_of: str | None
    scale_strides: Strides | None


class CachePlan(NamedTuple):
    """How a kernel with row tiles finds its keys and values.

    Attributes:
      pages, page_size: Those of the pool, or None.
      strip: So many keys of a tile are known to be neighbours in memory.
      is_packed: Whether sequences lie end to end.
      is_large: Whether offsets within a batch row or the pool need 64 bits.
      needs_rounding: Whether the kernel itself must round the numbers to TF32.
    """

    keys: StoredLayout
    values: StoredLayout
    pages: int | Any
    page_size: int | None
    strip: int
    is_packed: bool
    is_large: bool
    needs_rounding: bool


class SplitPlan(NamedTuple):
    """Split-KV. `parts` and `split_rows` are those of `Splits`, and lie in `Buffers.masks`."""

    parts: PackedTable
    split_rows: PackedTable
    limits: SplitLimits


class ForwardPlan(NamedTuple):
    """The forward kernel's own compile-time constant.

    Attributes:
      has_out_correction, has_normaliser, has_max_logits: Whether it writes those.
      sums_apart: Whether each tile's P @ V starts from zero.
      reuses_keys: Whether the first chunks of a tile of keys serve as its values.
      is_invariant: As `Problem.batch_invariant`.
      leg_steps: The tiles in a leg of such a call, if its walks may have several. Otherwise None.
      rows, cache: None unless the call has row tiles.
      splits: None if all walks stay whole.
    """

    has_out_correction: bool
    has_normaliser: bool
    sums_apart: bool
    reuses_keys: bool
    is_invariant: bool
    has_max_logits: bool = False
    leg_steps: int | None = None
    rows: RowPlan | Any = None
    cache: CachePlan | Any = None
    splits: SplitPlan | Any = None


class Planned(NamedTuple):
    """A launch's constants, and the operands that `cache.CachePointers` and `tile.Buffers` name.

    No walk of a plain call has more steps than `longest_walk`.
    """

    plan: TritonPlan
    forward: ForwardPlan
    cache: list[Numeric | None]
    buffers: list[Numeric | None]
    longest_walk: int = 0


def plan_forward(problem: Problem, tiling: Tiling, device: Device) -> Planned:
    # A low tile has registers to spare. An exact product already keeps each tile's sum apart.
    is_low = tiling.config.rows == tuning.FEWEST_ROWS
    sums_apart = problem.is_for_backward or problem.batch_invariant or is_low
    sums_apart &= tuning.products(problem) != "exact"
    chunks = tuning.head_chunks(problem, tiling.config, sums_apart and not is_low)
    forward = ForwardPlan(
        problem.wants_out_correction,
        problem.wants_normaliser,
        sums_apart,
        reuses_keys=problem.kv.is_latent and chunks[0].begins_with(chunks[1]),
        is_invariant=problem.batch_invariant,
        has_max_logits=problem.wants_max_logits,
    )
    planner = _plain if tiling.rows is None else _with_row_tiles
    return planner(problem, tiling, device, forward, chunks)


def _plain(
    problem: Problem,
    tiling: Tiling,
    device: Device,
    forward: ForwardPlan,
    chunks: tuple[HeadChunks, HeadChunks],
) -> Planned:
    B, _, S, N, *_ = problem.sizes
    schedule = by_query(problem, tiling.config.tile(Side.QUERY))
    idle = None, idle_tokens.find(problem, Side.KEY)
    plan, buffers = make_plan(problem, schedule, Side.QUERY, (B, N), device, idle, chunks)
    key, value = (for_products(x, problem) for x in (problem.key, problem.value))
    longest = schedule.walks.longest(ceil_div(S, plan.columns))
    return Planned(plan, forward, [key, value, None, None, None], buffers, longest)


def _with_row_tiles(
    problem: Problem,
    tiling: Tiling,
    device: Device,
    forward: ForwardPlan,
    chunks: tuple[HeadChunks, HeadChunks],
) -> Planned:
    assert tiling.rows is not None
    B, T, S, N, *_ = problem.sizes
    batch_and_packs = B, N // tiling.rows.heads
    row_tiles, schedule, limits = tiling.in_row_tiles(problem, device)
    keys = _keys_of(problem, row_tiles)
    packers = Packers()

    spoiled = None
    if problem.spoiled is not None:
        flags = problem.spoiled.queries[:, None].astype(jnp.int32)
        spoiled = packers.masks.add(jnp.broadcast_to(flags, (len(flags), 1, T)))
    rows = RowPlan(tiling.rows.heads, packers.masks.add(_fields(problem, row_tiles, keys)), spoiled)

    split_plan = None
    if limits is not None:
        parts, _, _, split_rows = splits.split(schedule, row_tiles, limits)
        packed_parts, packed_rows = (packers.masks.add(x[None, None]) for x in (parts, split_rows))
        split_plan = SplitPlan(packed_parts, packed_rows, limits)

    work = work_grid(schedule, batch_and_packs, packers, device, is_split=limits is not None)
    cache_plan, cache = _cache(problem, tiling.config.columns, device)
    if tiling.pack is not None:
        problem = tiling.pack.with_packed_bias(problem)
    idle = None, keys.idle
    plan = plan_into(packers, problem, schedule, Side.QUERY, work, idle, chunks, row_tiles)
    leg_steps = splits.leg_steps(schedule) if S > splits.LEG_KEYS else None
    forward = forward._replace(leg_steps=leg_steps, rows=rows, cache=cache_plan, splits=split_plan)
    return Planned(plan, forward, cache, packers.operands(problem))


def _keys_of(problem: Problem, row_tiles: RowTiles) -> SequenceKeys:
    """Without packed sequences, a batch row is one."""
    if row_tiles.sequence is not None:
        return SequenceKeys.of(problem, row_tiles)
    idle = idle_tokens.find(problem, Side.KEY)
    if not isinstance(idle, idle_tokens.ActiveRun):
        return SequenceKeys(0, problem.sizes.S, None, idle)
    return SequenceKeys(0 if idle.start is None else idle.start[:, 0], idle.stop[:, 0], None, None)


def _fields(problem: Problem, row_tiles: RowTiles, keys: SequenceKeys) -> Numeric:
    """`RowPlan.tiles`, as [B or 1, 1, tiles, fields]."""
    sequence: Numeric = row_tiles.sequence
    sequence = sequence.clip(0) if problem.kv.is_paged else 0
    origin = 0 if keys.first is None else keys.first
    fields = row_tiles.first, row_tiles.count, sequence, origin, keys.start, keys.stop
    xp = array_module(fields)
    return xp.stack(xp.broadcast_arrays(*(xp.asarray(x, np.int32) for x in fields)), -1)[:, None]


def _cache(
    problem: Problem, columns: int, device: Device
) -> tuple[CachePlan, list[Numeric | None]]:
    kv = problem.kv
    stays = problem.is_quantised or kv.is_latent or reads_a_cache(problem)

    def stored(x: jax.Array, scale: jax.Array | None, start: int) -> tuple[StoredLayout, jax.Array]:
        as_int8 = (
            x.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2) and device.capability < _HAS_FLOAT8
        )
        name = x.dtype.name if as_int8 else None
        scale_strides = None if scale is None else Strides.of(scale, kv)
        x = x if stays else for_products(x, problem)
        x = bits_of(x, jnp.int8) if as_int8 else x
        return StoredLayout(Strides.of(x, kv), start, name, scale_strides), x

    key_scale, value_scale = kv.scales
    keys, key = stored(kv.key, key_scale, 0)
    if kv.value is None:
        values, value = stored(kv.key, value_scale, problem.sizes.H if kv.is_joint else 0)
    else:
        values, value = stored(kv.value, value_scale, 0)
    plan = CachePlan(
        keys,
        values,
        pages=kv.pages if kv.is_paged else None,
        page_size=kv.page_size if kv.is_paged else None,
        strip=math.gcd(kv.page_size, columns) if kv.is_paged else columns,
        is_packed=problem.visibility.boundaries is not None and not kv.is_paged,
        is_large=max(key.size, value.size) // len(key) > INT32_MAX,
        needs_rounding=stays and tuning.products(problem) == "tf32",
    )
    table = as_int32(kv.table) if kv.is_paged else None
    return plan, [key, value, table, key_scale, value_scale]
