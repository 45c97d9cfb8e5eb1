"""Inside the forward kernel: a sequence's keys and values, from pages and from 8 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.forward_plan import ForwardPlan, Stored
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.row_tiles import RowTile
from jflash._backends.triton.tile import Buffers, TileIndex, fenced, table_start

KEYS, VALUES = map(tl.constexpr, range(2))
#: The float32 1.5 * 2**23 and its bits. Between 2**23 and 2**24, the last bit is worth 1.
_ONES_PLACE = tl.constexpr(12582912.0)
_ONES_PLACE_BITS = tl.constexpr(0x4B400000)


class Cache(NamedTuple):
    """Pointers to the arrays of `KeyValues`."""

    key: tl.tensor
    value: tl.tensor
    table: tl.tensor
    key_scale: tl.tensor
    value_scale: tl.tensor


class Slots(NamedTuple):
    """Where a tile's keys lie, and which of them may be read. Each is [columns]."""

    page: tl.tensor
    slot: tl.tensor
    is_real: tl.tensor


@triton.jit
def slots_of(
    cache: Cache,
    tile: RowTile,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> Slots:
    """An entry outside the pool is forced into it. That sequence's output is spoiled anyway."""
    index = at.column * plan.columns + tl.arange(0, plan.columns)
    is_real = (tile.start <= index) & (index < tile.stop)
    page_size: tl.constexpr = forward.cache.page_size
    if page_size is None:
        page = tl.zeros_like(index)
        slot = at.origin + index
    else:
        entries = cache.table + at.sequence.to(tl.int64) * (plan.keys.length // page_size)
        column = (index.to(tl.uint32) // page_size).to(tl.int32)
        entry = tl.load(entries + column, is_real, 0).to(tl.uint32, bitcast=True)
        page = tl.minimum(entry, forward.cache.pages - 1).to(tl.int32)
        slot = index - column * page_size
    if plan.keys.is_real is not None:
        flags = table_start(buffers.flags, plan.keys.is_real, at.batch + at.sequence, 0)
        is_real &= tl.load(flags + at.origin + index, has_idle, 1) != 0
    if forward.cache.is_large:
        page = page.to(tl.int64)
        slot = slot.to(tl.int64)
    return Slots(page, slot, is_real)


@triton.jit
def read(
    cache: Cache,
    which: tl.constexpr,
    slots: Slots,
    at: TileIndex,
    chunk: tl.constexpr,
    dtype: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tl.tensor:
    """A tile of `KEYS` or `VALUES` in this dtype, as in `dequantised`. Idle ones are zeros."""
    start = cache.key if which == KEYS else cache.value
    scales = cache.key_scale if which == KEYS else cache.value_scale
    tensor: tl.constexpr = plan.keys if which == KEYS else plan.values
    stored: tl.constexpr = forward.cache.keys if which == KEYS else forward.cache.values
    head = at.head.to(tl.int32) // tensor.group
    token = slots.slot
    if forward.cache.page_size is None:
        start += at.batch * (tensor.length * tensor.heads * stored.stride)
    else:
        token += slots.page * forward.cache.page_size
    start += head.to(tl.int64) * stored.stride + stored.start
    column = chunk * tensor.width + tl.arange(0, tensor.width)[None, :]
    where = start + ((token * (tensor.heads * stored.stride))[:, None] + column)
    x = tl.load(where, slots.is_real[:, None] & (column < tensor.size), 0.0)
    if x.dtype != dtype:
        x = _widened(x, stored)
        if stored.scale_strides is not None:
            x *= _scale(scales, stored.scale_strides, slots, at.batch, head)
        x = x.to(dtype)
        if forward.leg_steps is not None:  # Training reads a copy that has the queries' dtype.
            x = fenced(x)
    if forward.cache.needs_rounding:
        x = _nearest_tf32(x)
    return x


@triton.jit
def _scale(
    scales: tl.tensor, strides: tl.constexpr, slots: Slots, batch: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """A scalar, or [columns, 1]."""
    first = scales + batch * strides[0] + head * strides[3]
    if strides[1] + strides[2] == 0:
        scale = tl.load(first)
    else:
        offsets = slots.page * strides[1] + slots.slot * strides[2]
        scale = tl.load(first + offsets, slots.is_real, 0.0)[:, None]
    return scale


@triton.jit
def _widened(x: tl.tensor, stored: Stored) -> tl.tensor:
    """From 8 bits to float32."""
    if stored.is_e4m3_as_int8:
        # Behind the sign and a zero, the other seven bits make a float16 that is 256 times less.
        bits = (x.to(tl.int16) << 7) & ~0x4000
        wide = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
        wide = tl.where(tl.abs(wide) == 480, float("nan"), wide)  # All seven are set.
    elif x.dtype.is_int():  # The instruction for this runs at a quarter of an addition's rate.
        wide = (x.to(tl.int32) + _ONES_PLACE_BITS).to(tl.float32, bitcast=True) - _ONES_PLACE
    else:
        wide = x.to(tl.float16).to(tl.float32)
    return wide


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """As `launch.for_products` rounds, with ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), float("nan"))
