"""Inside the forward kernel: a sequence's keys and values, from pages and from 8 bits."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.forward_plan import ForwardPlan, StoredLayout, Strides
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.row_tiles import RowTile
from jflash._backends.triton.tile import Buffers, TileIndex, fenced, table_start

KEYS, VALUES = map(tl.constexpr, range(2))
#: The float32 1.5 * 2**23 and its bits. Between 2**23 and 2**24, the last bit is worth 1.
ONES_PLACE = tl.constexpr(12582912.0)
_ONES_PLACE_BITS = tl.constexpr(0x4B400000)


class CachePointers(NamedTuple):
    """Pointers to the arrays of `KeyValues`."""

    key: tl.tensor
    value: tl.tensor
    table: tl.tensor
    key_scale: tl.tensor
    value_scale: tl.tensor


class Slots(NamedTuple):
    """Where a tile's keys lie. They come in strips, which are never cut by the end of a page.

    Attributes:
      page, first: Each strip's page and first slot, [strips, 1]. Without pages they are scalars.
      is_real: Which keys may be read, [columns].
    """

    page: tl.tensor
    first: tl.tensor
    is_real: tl.tensor


@triton.jit
def slots_of(
    cache: CachePointers,
    tile: RowTile,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> Slots:
    """An entry outside the pool is forced into it. If it is needed, its sequence is spoiled."""
    key = at.column * plan.columns
    index = tl.arange(0, plan.columns)
    is_real = _unsigned(index + (key - tile.start)) < _unsigned(tile.stop - tile.start)
    if plan.keys.is_real is not None:
        flags = table_start(buffers.flags, plan.keys.is_real, at.batch + at.sequence, 0)
        is_real &= tl.load(flags + (at.origin + key) + index, has_idle, 1) != 0

    width: tl.constexpr = tl.int64 if forward.cache.is_large else tl.int32
    page_size: tl.constexpr = forward.cache.page_size
    if page_size is None:
        page, first = 0, (at.origin + key).to(width)
    else:
        strip: tl.constexpr = forward.cache.strip
        most_pages: tl.constexpr = plan.keys.length // page_size
        keys = _unsigned(key + tl.arange(0, plan.columns // strip) * strip)
        entries = cache.table + at.sequence.to(tl.int64) * most_pages
        entry = tl.load(entries + tl.minimum(keys // page_size, most_pages - 1).to(tl.int32))
        page = tl.minimum(_unsigned(entry), forward.cache.pages - 1).to(width)[:, None]
        first = (tl.zeros_like(keys) if strip == page_size else keys % page_size).to(width)[:, None]
    return Slots(page, first, is_real)


@triton.jit
def read(
    cache: CachePointers,
    which: tl.constexpr,
    slots: Slots,
    at: TileIndex,
    first: tl.tensor,
    width: tl.constexpr,
    dtype: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tl.tensor:
    """Columns of a tile of `KEYS` or `VALUES` in this dtype, as in `dequantised`, or 0 if idle."""
    tensor: tl.constexpr = plan.keys if which == KEYS else plan.values
    stored: tl.constexpr = forward.cache.keys if which == KEYS else forward.cache.values
    head = (at.head.to(tl.int32) // tensor.group).to(tl.int64)
    start = (cache.key if which == KEYS else cache.value) + stored.start
    column = first + tl.arange(0, width)[None, :]
    start, offsets = _located(start, stored.strides, slots, at.batch, head, plan, forward)
    wanted = slots.is_real[:, None] & (column < tensor.size)
    x = tl.load(start + (offsets[:, None] + column), wanted, 0.0)
    if x.dtype != dtype:
        x = _widened(x, stored)
        strides: tl.constexpr = stored.scale_strides
        if strides is not None:
            scales = cache.key_scale if which == KEYS else cache.value_scale
            if strides.page + strides.slot == 0:
                x *= tl.load(scales + (at.batch * strides.batch + head * strides.head))
            else:
                scales, places = _located(scales, strides, slots, at.batch, head, plan, forward)
                x *= tl.load(scales + places, slots.is_real, 0.0)[:, None]
        x = x.to(dtype)
        if forward.is_invariant:  # Training reads a copy that has the queries' dtype.
            x = fenced(x)
    if forward.cache.needs_rounding:
        x = _nearest_tf32(x)
    return x


@triton.jit
def _located(
    start: tl.tensor,
    strides: Strides,
    slots: Slots,
    batch: tl.tensor,
    head: tl.tensor,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """An address in an array, and the offset of each key's first number from it, [columns]."""
    start += batch * strides.batch + head * strides.head
    if forward.cache.page_size is None:
        offsets = (slots.first + tl.arange(0, plan.columns)) * strides.slot
    else:
        # Triton forgets in a reshape that offsets are aligned. So their common factor comes last.
        unit: tl.constexpr = _common_factor(strides.page, strides.slot)
        slot = slots.first + tl.arange(0, forward.cache.strip)[None, :]
        units = slots.page * (strides.page // unit) + slot * (strides.slot // unit)
        offsets = tl.reshape(units, (plan.columns,)) * unit
    return start, offsets


@triton.constexpr_function
def _common_factor(a: int, b: int) -> int:
    return math.gcd(a, b) or 1


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    """So a negative number is greater than all others."""
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _widened(x: tl.tensor, stored: StoredLayout) -> tl.tensor:
    """From 8 bits to float32."""
    if stored.bits_of == "float8_e4m3fn":
        # Behind the sign and a zero, the other seven bits make a float16 that is 256 times less.
        bits = (x.to(tl.int16) << 7) & ~0x4000
        wide = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
        wide = tl.where(tl.abs(wide) == 480, float("nan"), wide)  # All seven are set.
    elif stored.bits_of == "float8_e5m2":  # It is a float16's upper byte.
        wide = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif x.dtype.is_int():  # The instruction for this runs at a quarter of an addition's rate.
        wide = (x.to(tl.int32) + _ONES_PLACE_BITS).to(tl.float32, bitcast=True) - ONES_PLACE
    else:
        wide = x.to(tl.float16).to(tl.float32)
    return wide


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """As `launch.for_products` rounds, with ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))
