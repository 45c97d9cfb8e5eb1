"""Sums along the diagonals of a matrix in registers."""

import jax

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, Ref


def store_diagonal_sums(target: Ref, x: jax.Array) -> None:
    """Each warp adds up its 16 rows of float32 `x` into a row of `target`, [4, columns + 16].

    Element [r, c] of those rows goes to entry c - r + 15. The last entry is 0.

    A thread first adds its upper row, moved right by a strip, to its lower one. Then the rows that
    are left move down and right by 4, 2 and 1, and so all meet in the warp's last four threads.
    """
    own = x.shape[1] // 8
    strips = own + 2

    def element(strip: int, place: int) -> str:
        return f"${1 + 4 * strip + place}" if 0 <= strip < own else "0.0"

    def total(strip: int, column: int) -> str:
        return f"sum{2 * strip + column}" if strip >= 0 else "0.0"

    def added_from_above(shift: int) -> list[str]:
        lines = []
        # For each of a thread's two columns: the source's thread, relative, and its column there.
        sources = [divmod(column - shift, 2) for column in range(2)]
        for i, (step, _) in enumerate(sources):
            lines += [
                f"sub.u32 from{i}, thread, {4 * shift}; add.s32 other, thread, {step};",
                f"bfi.b32 from{i}, other, from{i}, 0, 2; setp.ge.u32 wraps{i}, pair, {4 + step};",
            ]
        for s in reversed(range(strips)):
            for i, (_, column) in enumerate(sources):
                lines += [
                    f"selp.f32 sent{i}, {total(s - 1, column)}, {total(s, column)}, wraps{i};",
                    f"shfl.sync.idx.b32 sent{i}, sent{i}, from{i}, 31, -1;",
                ]
            lines += [f"add.f32 {total(s, i)}, {total(s, i)}, sent{i};" for i in range(2)]
        return lines

    lines = [
        f"{asm.THREAD} .reg .b32 pair, other, from<2>; .reg .b64 at; .reg .pred wraps<2>, last;",
        f".reg .f32 sum<{2 * strips}>, sent<2>; and.b32 pair, thread, 3;",
    ]
    for s in range(strips):
        lines += [
            f"add.f32 {total(s, i)}, {element(s, 2 + i)}, {element(s - 1, i)};" for i in (0, 1)
        ]
    for shift in (4, 2, 1):
        lines += added_from_above(shift)
    lines += [
        f"shr.u32 other, thread, 5; mad.wide.u32 at, other, {32 * strips}, $0;",
        "mad.wide.u32 at, pair, 8, at; and.b32 other, thread, 31; setp.ge.u32 last, other, 28;",
    ]
    for s in range(strips):
        lines.append(f"@last st.global.v2.f32 [at + {32 * s}], {{{total(s, 0)}, {total(s, 1)}}};")

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MMA))
    def write(_: object, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        operands = [asm.address(target, 64), *asm.elements(x)]
        asm.statement(asm.block(lines), operands, "l" + ",f" * 4 * own)

    write(target, x)
