"""dQ's float32 accumulator in global memory.

A tile of 64 queries is in the order of the registers, [4 warps, strips, 32 threads * 4], so each
warp adds one contiguous run of bytes. One strip of one warp takes 512.
"""

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, Ref
from jflash._jax.numbers import Numeric


def accumulate(
    target: Ref, rows: Numeric, first: Numeric, x: jax.Array, stage: Ref | None, pending: int
) -> None:
    """Atomically adds float32 `x` to a tile in global memory, from its strip `first` on.

    Strips past the tile's end are dropped, and so are the warps past its first `rows`. Without a
    `stage` the threads add. With one, each warp stores its part there, once all but `pending` of
    its earlier ones are read, and TMA adds it.
    """
    strips = target.shape[1]
    own = x.shape[1] // 8
    stages = [] if stage is None else [stage]
    types = plgpu.RefType(), asm.SCALAR, asm.SCALAR, MMA, *[plgpu.RefType()] * len(stages)

    @plgpu.inline_mgpu(arg_types=types)
    def add(
        _: object,
        target: ir.Value,
        rows: mgpu.FragmentedArray,
        first: mgpu.FragmentedArray,
        x: mgpu.FragmentedArray,
        *stage: ir.Value,
    ) -> None:
        fours = [asm.braces([f"${3 + 4 * s + i}" for i in range(4)]) for s in range(own)]
        lines = [
            *_place_in_tile("$0", "$1", strips),
            ".reg .b32 left, start, mine; .reg .pred adds; mad.wide.u32 at, $2, 512, at;",
            f"sub.s32 left, {strips}, $2;" if strips % own else f"mov.b32 left, {own};",
        ]
        if stage:
            lines += [
                f"mad.lo.u32 start, warp, {512 * own}, ${3 + 4 * own};",
                "mad.lo.u32 mine, lane, 16, start;",
                f"cp.async.bulk.wait_group.read {pending}; bar.warp.sync -1;",
                *(f"st.shared.v4.f32 [mine + {512 * s}], {fours[s]};" for s in range(own)),
                "fence.proxy.async.shared::cta; bar.warp.sync -1;",
                "elect.sync _|adds, -1; and.pred adds, adds, exists;",
                f"min.s32 left, left, {own}; shl.b32 left, left, 9;",
                "@adds cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32",
                "[at], [start], left; cp.async.bulk.commit_group;",
            ]
        else:
            lines.append("mad.wide.u32 at, lane, 16, at;")
            for s in range(own):
                lines.append(f"setp.gt.and.s32 adds, left, {s}, exists;")
                lines.append(f"@adds red.global.add.v4.f32 [at + {512 * s}], {fours[s]};")
        operands = [asm.address(target, 64), rows.registers.item(), first.registers.item()]
        operands += [*asm.elements(x), *(asm.address(ref, 32) for ref in stage)]
        asm.statement(asm.block(lines), operands, "l,r,r" + ",f" * 4 * own + ",r" * len(stage))

    add(target, jnp.asarray(rows, jnp.int32), jnp.asarray(first, jnp.int32), x, *stages)


def zero_accumulated(target: Ref, rows: jax.Array) -> None:
    """Zeroes what `accumulate` adds to."""
    strips = target.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), asm.SCALAR))
    def clear(_: object, target: ir.Value, rows: mgpu.FragmentedArray) -> None:
        lines = [*_place_in_tile("$0", "$1", strips), "mad.wide.u32 at, lane, 16, at;"]
        lines += [
            f"@exists st.global.v4.b32 [at + {512 * s}], {{0, 0, 0, 0}};" for s in range(strips)
        ]
        asm.statement(asm.block(lines), [asm.address(target, 64), rows.registers.item()], "l,r")

    clear(target, rows)


def load_accumulated(source: Ref, rows: jax.Array) -> jax.Array:
    """The matrix that `accumulate` has added up. The warps that it drops get anything."""
    strips = source.shape[1]
    shape = 64, 8 * strips
    count = 4 * strips

    @plgpu.inline_mgpu(arg_types=(asm.READ_ONLY, asm.SCALAR), return_type=asm.matrix_type(shape))
    def read(_: object, source: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        lines = [
            *_place_in_tile(f"${count}", f"${count + 1}", strips),
            "mad.wide.u32 at, lane, 16, at;",
        ]
        for s in range(strips):
            four = asm.braces([f"${4 * s + i}" for i in range(4)])
            lines.append(f"@exists ld.global.v4.f32 {four}, [at + {512 * s}];")
        operands = [asm.address(source, 64), rows.registers.item()]
        return asm.matrix_of(asm.block(lines), operands, ["=f"] * count + ["l", "r"], shape)

    return read(source, rows)


def _place_in_tile(tile: str, rows: str, strips: int) -> list[str]:
    """Sets `at` to this warp's part of an accumulator's tile, and `exists` if that has any row."""
    return [
        ".reg .b32 lane, warp, row; .reg .b64 at; .reg .pred exists;",
        "mov.u32 warp, %tid.x; and.b32 lane, warp, 31; bfe.u32 warp, warp, 5, 2;",
        f"mad.wide.u32 at, warp, {512 * strips}, {tile};",
        f"shl.b32 row, warp, 4; setp.lt.s32 exists, row, {rows};",
    ]
