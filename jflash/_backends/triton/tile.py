"""Inside a kernel: where a tile lies, its loads and stores, and its products."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from jflash._backends.triton.packing import PackedTable
from jflash._backends.triton.plan import TiledTensor, TritonPlan
from jflash._sizes import Side

#: A kernel may read a global only if it is marked as constant.
QUERY, KEY = map(tl.constexpr, Side)

#: Each rounds the float32 numbers $2 and $3, into $0 and $1.
_TF32 = tl.constexpr(
    "cvt.rna.tf32.f32 $0, $2; and.b32 $0, $0, 0xffffe000;"
    "cvt.rna.tf32.f32 $1, $3; and.b32 $1, $1, 0xffffe000;"
)
_BFLOAT16 = tl.constexpr(
    "cvt.rn.bf16x2.f32 $1, $3, $2; shl.b32 $0, $1, 16; and.b32 $1, $1, 0xffff0000;"
)
_FLOAT16 = tl.constexpr(
    "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $1, $3, $2; mov.b32 {a, b}, $1;"
    " cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
)


class Buffers(NamedTuple):
    """Pointers to what `make_plan` packed.

    Attributes:
      walks: The work tiles, each with its walk.
      masks: The masks' ranges, ids and classes.
      bits: The masks' tables of bits.
      flags: Which tokens are not idle.
      words: The score terms' tables, as int32.
      matrix: A matrix of bias.
    """

    walks: tl.tensor
    masks: tl.tensor
    bits: tl.tensor
    flags: tl.tensor
    words: tl.tensor
    matrix: tl.tensor


class TileIndex(NamedTuple):
    """A tile of scores. Its row and column count tiles. The batch row and the head are int64.

    Attributes:
      sequence: The paged sequence whose keys the columns are. Those have only batch row 0.
      origin: The packed key from which the columns count.
    """

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    column: tl.tensor
    sequence: tl.tensor = 0
    origin: tl.tensor = 0


@triton.jit
def table_start(
    buffer: tl.tensor, table: PackedTable, batch: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """The start of this batch row's and head's part of a table."""
    return buffer + (batch * table.batch_stride + head * table.head_stride + table.start)


@triton.jit
def along_rows(start: tl.tensor, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """Loads a value for each of a tile's rows, [rows, 1]."""
    return tl.load(start + at.row * plan.rows + tl.arange(0, plan.rows))[:, None]


@triton.jit
def along_columns(start: tl.tensor, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """Loads a value for each of a tile's columns, [1, columns]."""
    first = at.origin + at.column * plan.columns
    return tl.load(start + first + tl.arange(0, plan.columns))[None, :]


@triton.jit
def along_side(start: tl.tensor, at: TileIndex, side: tl.constexpr, plan: TritonPlan) -> tl.tensor:
    """Loads a value for each of a tile's queries or keys, whichever way round the kernel is."""
    return along_rows(start, at, plan) if side == plan.side else along_columns(start, at, plan)


@triton.jit
def strided(count: tl.constexpr, stride: tl.constexpr) -> tl.tensor:
    """arange(count) * stride. It takes 64 bits, and so twice the registers, only if it must."""
    steps = tl.arange(0, count)
    if count * stride >= 2**30:
        steps = steps.to(tl.int64)
    return steps * stride


@triton.jit
def addresses(
    start: tl.tensor,
    tensor: TiledTensor,
    batch: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Those of one tile of a tensor, [rows, width]."""
    token = batch * tensor.length + tile.to(tl.int64) * tensor.rows
    first = start + (token * tensor.heads + head) * tensor.size
    rows = strided(tensor.rows, tensor.heads * tensor.size)
    return first + (rows[:, None] + tl.arange(0, width)[None, :])


@triton.jit
def exists(
    tensor: TiledTensor, tile: tl.tensor, first: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    """Which elements of a tile lie inside the tensor. `width` divides its `first` column."""
    inside = tl.full((tensor.rows, width), True, tl.int1)
    if tensor.length % tensor.rows != 0:
        inside &= tl.arange(0, tensor.rows)[:, None] < tensor.length - tile * tensor.rows
    if tensor.size % width != 0:
        inside &= tl.arange(0, width)[None, :] < tensor.size - first
    return inside


@triton.jit
def load(
    start: tl.tensor,
    tensor: TiledTensor,
    buffers: Buffers,
    at: TileIndex,
    tile: tl.tensor,
    has_idle: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """`width` columns of a tile of a tensor, from the `first` on, with zeros past its ends.

    If `has_idle` is true at run time, idle tokens become zeros too. None compiles that out.
    """
    wanted = exists(tensor, tile, first, width)
    if tensor.is_real is not None and has_idle is not None:
        flags = table_start(buffers.flags, tensor.is_real, at.batch, 0) + tile * tensor.rows
        wanted &= tl.load(flags + tl.arange(0, tensor.rows), has_idle, 1)[:, None] != 0
    head = (at.head.to(tl.int32) // tensor.group).to(tl.int64)
    return tl.load(addresses(start + first, tensor, at.batch, head, tile, width), wanted, 0.0)


@triton.jit
def store(
    start: tl.tensor,
    tensor: TiledTensor,
    work: TileIndex,
    x: tl.tensor,
    first: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Stores a work tile's rows from the `first` column on, rounded to the tensor's dtype."""
    where = addresses(start + first, tensor, work.batch, work.head, work.row, width)
    tl.store(where, x.to(start.dtype.element_ty), exists(tensor, work.row, first, width))


@triton.jit
def zero_chunks(tensor: TiledTensor, plan: TritonPlan) -> tl.tuple:
    """The start of a sum that has this tensor's columns, for each of a block's rows."""
    chunks = ()  # type: tl.tuple
    for i in tl.static_range(len(tensor.widths)):
        chunks += (tl.zeros((plan.rows, tensor.widths[i]), tl.float32),)
    return chunks


@triton.jit
def row_offsets(work: TileIndex, plan: TritonPlan) -> tl.tensor:
    """The offsets of a work tile's rows in an array [B, N, rows in whole tiles]."""
    head = work.batch * plan.queries.heads + work.head
    length: tl.constexpr = plan.keys.length if plan.side == KEY else plan.queries.length
    tile = head * ((length + plan.rows - 1) // plan.rows) + work.row
    return tile * plan.rows + tl.arange(0, plan.rows)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """a @ b + total.

    For an exact product, each float32 is split into three bfloat16 parts, which hold all 24 bits.
    The tensor cores then make the six largest of the nine products of parts.
    """
    return tl.dot(a, b, total, input_precision="bf16x6" if plan.products == "exact" else "tf32")


@triton.jit
def scores_of(rows: tl.tensor, columns: tl.tensor, total: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """rows @ columns.T + total, with the same bits whether the rows are queries or keys.

    The last bit of a large score decides its weight. Triton would order an exact product's six
    parts by left and right operand. Here they go by query and key, the smallest first.
    """
    if plan.products == "exact":
        left = _thirds(rows)
        right = _thirds(tl.trans(columns))
        own = None
        for size in tl.static_range(2, -1, -1):
            if size == 0:  # The lesser parts of an infinite number are NaN.
                own = tl.where(own == own, own, 0.0)
            for part in tl.static_range(size + 1):
                if plan.side == KEY:
                    own = tl.dot(left[size - part], right[part], own)
                else:
                    own = tl.dot(left[part], right[size - part], own)
        total = own if total is None else total + own
    else:
        total = product(rows, tl.trans(columns), total, plan)
    return total


@triton.jit
def scores_of_chunks(rows: tl.tuple, columns: tl.tuple, plan: TritonPlan) -> tl.tensor:
    """`scores_of` whole heads."""
    total = None
    for i in tl.static_range(len(rows)):
        total = unchained(scores_of(rows[i], columns[i], total, plan), plan)
    return total


@triton.jit
def unchained(x: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """A wide head's product, where Triton cannot see that it leads to another.

    Triton shares the first product of a chain among the warps by rows alone. With 64 rows, two
    warpgroups would then both compute all of it. The search for a chain stops at a branch, and LLVM
    later removes this one.
    """
    if plan.is_wide and tl.program_id(0) < 0:
        x = -x
    return x


@triton.jit
def _thirds(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 numbers that add up to a float32, the largest first."""
    first = x.to(tl.bfloat16)
    rest = x - first.to(tl.float32)
    second = rest.to(tl.bfloat16)
    return first, second, (rest - second.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def operand(x: tl.tensor, dtype: tl.constexpr, plan: TritonPlan) -> tl.tensor:
    """Rounds float32 for a product. Left alone, the tensor cores would cut TF32 off."""
    return rounded(x, dtype) if plan.products == "tf32" else x.to(dtype)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to 16 bits, or to TF32 if `dtype` is float32, and widens it again.

    Two casts would round one number at a time, at an eighth of the rate for pairs.
    """
    ptx: tl.constexpr = _TF32 if dtype.is_fp32() else _FLOAT16 if dtype.is_fp16() else _BFLOAT16
    return tl.inline_asm_elementwise(ptx, "=&r,=&r,r,r", [x], tl.float32, True, 2)


@triton.jit
def tanh(x: tl.tensor, plan: TritonPlan) -> tl.tensor:
    if plan.has_rough_tanh:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        y = libdevice.tanh(x)
    return y


@triton.jit
def fenced(x: tl.tensor) -> tl.tensor:
    """`x`, where the compiler cannot see what it was made from.

    Triton orders a product's sum by the narrowest load that it finds behind the operands.
    """
    pack: tl.constexpr = 32 // x.dtype.primitive_bitwidth
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack)
