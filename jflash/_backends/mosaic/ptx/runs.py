"""Moves a run of float32 for each row of a matrix, between registers and a flat array.

The array may be in shared or in global memory. The latter's runs pass by the L1 cache, since other
blocks of the same launch write or read them.
"""

import jax

from jflash._backends.mosaic.internals import ir, mgpu, plgpu, vector
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, PER_ROW, Ref
from jflash._jax.numbers import Numeric


def load_runs(source: Ref, at: jax.Array, offset: Numeric, width: int) -> jax.Array:
    """Row r is the run from `at[r] + offset[r]` on, or zeros if `at[r]` is negative."""
    shape = 64, width
    count = width // 2

    @plgpu.inline_mgpu(arg_types=(asm.READ_ONLY, PER_ROW), return_type=asm.matrix_type(shape))
    def read(_: object, source: ir.Value, at: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        lines, operands, space = _addresses(source, at, count)
        lines += asm.row_loads(count, space)
        return asm.matrix_of(asm.block(lines), operands, ["=f"] * count + list("lrr"), shape)

    return read(source, at + offset | at >> 31)


def store_runs(target: Ref, at: jax.Array, offset: Numeric, x: jax.Array) -> None:
    """The inverse of `load_runs`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, MMA))
    def write(
        _: object, target: ir.Value, at: mgpu.FragmentedArray, x: mgpu.FragmentedArray
    ) -> None:
        own = asm.elements(x)
        lines, operands, space = _addresses(target, at, 0)
        for i in range(len(own) // 2):
            pair = asm.braces([f"${3 + 2 * i + j}" for j in range(2)])
            lines.append(f"@is{i % 2} st.{space}.v2.f32 [at{i % 2} + {i // 2 * 32}], {pair};")
        asm.statement(asm.block(lines), operands + own, "l,r,r" + ",f" * len(own))

    write(target, at + offset | at >> 31, x)


def _addresses(
    ref: ir.Value, at: mgpu.FragmentedArray, first: int
) -> tuple[list[str], list[ir.Value], str]:
    """PTX that sets `at0`, `at1`, `is0` and `is1`, its operands from `first` on, and the space."""
    lines = [
        ".reg .b32 lane; .reg .b64 at<2>, start; .reg .pred is<2>;",
        f"mov.u32 lane, %laneid; and.b32 lane, lane, 3; mad.wide.u32 start, lane, 8, ${first};",
    ]
    for half in range(2):
        own = f"${first + 1 + half}"
        lines.append(f"mad.wide.s32 at{half}, {own}, 4, start; setp.ge.s32 is{half}, {own}, 0;")
    operands = [asm.address(ref, 64), *(vector.extract(x, [], [0]) for x in at.registers.flat)]
    return (
        lines,
        operands,
        "global.cg" if ir.MemRefType(ref.type).memory_space is None else "shared",
    )
