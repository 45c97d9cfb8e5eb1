"""Converts a tile of 8-bit numbers in shared memory to 16 bits.

A thread takes one row, or a share of its units of 16 bytes if the tile is lower. A stored number is
exact in float16, which has the cheapest conversions, and so it goes through that.
"""

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import SWIZZLED, Tile
from jflash._jax.numbers import ceil_div

#: Turns the four numbers in the word {0} into the pairs of float16 `h0` and `h1`.
AS_FLOAT16 = {
    "float8_e4m3fn": "mov.b32 {{a, b}}, {0}; cvt.rn.f16x2.e4m3x2 h0, a; cvt.rn.f16x2.e4m3x2 h1, b;",
    "float8_e5m2": "prmt.b32 h0, {0}, 0, 0x1404; prmt.b32 h1, {0}, 0, 0x3424;",
    # A byte of x + 128 behind the bits of 1,024 makes the number x + 1,152.
    "int8": "xor.b32 {0}, {0}, 0x80808080;"
    "prmt.b32 h0, {0}, 0x64, 0x4140; prmt.b32 h1, {0}, 0x64, 0x4342;"
    "sub.f16x2 h0, h0, bias; sub.f16x2 h1, h1, bias;",
}
#: The registers that those need, and two for float32.
WIDENING = ".reg .b32 bias, h<2>; .reg .b16 a, b; .reg .f32 x, y; mov.b32 bias, 0x64806480;"
_PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}
#: A thread loads this many units before it converts any.
_AT_ONCE = 4


def dequantise(target: Tile, source: Tile, scale: jax.Array | None, is_used: jax.Array) -> None:
    """A warpgroup writes `source` times `scale` to `target`, and zeros in the rows not in use.

    `scale` and `is_used` are each thread's own, for the row `thread() % rows`.
    """
    rows, columns = source.shape
    sharers = 128 // rows
    units = [sharers * i for i in range(ceil_div(columns // 16, sharers))]
    widen = AS_FLOAT16[source.ref.dtype.name]
    pairs = _PAIRS[target.ref.dtype.name]
    has_scale = scale is not None

    def rounded(result: str, pair: str) -> str:
        if pairs == "f16x2" and not has_scale:
            return f"mov.b32 {result}, {pair};"
        scaled = "mul.rn.f32 x, x, $2; mul.rn.f32 y, y, $2;" * has_scale
        return (
            f"mov.b32 {{a, b}}, {pair}; cvt.f32.f16 x, a; cvt.f32.f16 y, b; {scaled}"
            f"cvt.rn.{pairs}.f32 {result}, y, x;"
        )

    def place(start: str, unit: int) -> tuple[str, str]:
        """The code that finds a unit of this thread's row, and its address."""
        return (
            f"xor.b32 at, {start}, {unit % 8 * 16};",
            f"[at + {unit // 8 * rows * asm.ROW_BYTES}]",
        )

    def store(unit: int, words: str) -> str:
        find, address = place("to", unit)
        return f"{find} st.shared.v4.b32 {address}, {words};"

    lines = [
        f"{asm.THREAD} .reg .b32 row, part, from, to, at, o<4>, w<{4 * _AT_ONCE}>;",
        f"{WIDENING} .reg .pred used;",
        f"and.b32 row, thread, {rows - 1}; div.u32 part, thread, {rows};",
        "and.b32 at, row, 7; mad.lo.u32 row, row, 8, at;",
        "xor.b32 from, row, part; mad.lo.u32 from, from, 16, $1;",
        "shl.b32 part, part, 1; xor.b32 to, row, part; mad.lo.u32 to, to, 16, $0;",
    ]
    for first in range(0, len(units), _AT_ONCE):
        some = list(enumerate(units[first : first + _AT_ONCE]))
        for i, unit in some:
            find, address = place("from", unit)
            words = asm.braces([f"w{4 * i + j}" for j in range(4)])
            lines.append(f"{find} ld.shared.v4.b32 {words}, {address};")
        for i, unit in some:
            for j in range(4):
                lines.append(widen.format(f"w{4 * i + j}"))
                lines += [rounded(f"o{j % 2 * 2 + k}", f"h{k}") for k in range(2)]
                if j % 2:
                    lines.append(store(2 * unit + j // 2, "{o0, o1, o2, o3}"))
    lines.append("setp.ne.s32 used, $3, 0; @used bra DONE;")
    lines += [store(2 * unit + half, "{0, 0, 0, 0}") for unit in units for half in range(2)]
    lines.append("DONE: bar.warp.sync -1;")

    @plgpu.inline_mgpu(arg_types=(*[plgpu.RefType(SWIZZLED)] * 2, asm.SCALAR, asm.SCALAR))
    def run(_: object, target: ir.Value, source: ir.Value, *own: mgpu.FragmentedArray) -> None:
        addresses = [asm.address(target, 32), asm.address(source, 32)]
        asm.statement(asm.block(lines), [*addresses, *(x.registers.item() for x in own)], "r,r,f,r")

    used = jnp.where(is_used, jnp.int32(1), jnp.int32(0))
    run(target.ref, source.ref, jnp.float32(1) if scale is None else scale, used)
