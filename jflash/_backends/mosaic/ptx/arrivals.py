"""Tells which of several blocks is the last to arrive, without a counter that starts at zero.

Zeroing one would take XLA a launch, a sixth of a short decoding step. So a counter is 64 bits of
any memory: a count in its lowest byte, under a tag that says it is in use. Each block sets the tag
unless it is there, and the last takes it away again, so no launch leaves one behind. Other data
would have to match 56 bits that depend on the address, and that are NaN as any kind of float.
"""

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, llvm, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import Ref

MOST_ARRIVALS = 255
_TAG = 0xFFA57FB3FF9D5300
#: Sets `first` in a warpgroup's first thread.
_FIRST = f"{asm.THREAD} .reg .pred first; setp.eq.u32 first, thread, 0;"


def expect_arrival(counter: Ref) -> None:
    """A warpgroup says that it will call `is_last_to_arrive`. `counter` is two int32."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def run(_: object, counter: ir.Value) -> None:
        # If the exchange fails, another block has set the tag meanwhile.
        code = f"""{{ {_FIRST} .reg .b64 tag, found, other;
            and.b64 tag, $0, 0xFFF00; xor.b64 tag, tag, {_TAG}; mov.b64 found, tag;
            @first ld.relaxed.gpu.global.b64 found, [$0];
            xor.b64 other, found, tag; setp.gt.u64 first, other, 0xFF;
            @first atom.relaxed.gpu.global.cas.b64 other, [$0], found, tag; }}"""
        asm.statement(code, [asm.address(counter, 64)], "l")

    run(counter)


def is_last_to_arrive(counter: Ref, blocks: jax.Array) -> jax.Array:
    """For one warpgroup in each of these blocks. The last sees what all have stored before."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), asm.SCALAR), return_type=result)
    def run(_: object, counter: ir.Value, blocks: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        code = f"""{{ {_FIRST} .reg .b64 found; .reg .b32 count; mov.b64 found, 0;
            bar.sync {asm.ARRIVALS_BARRIER}, 128;
            @first atom.acq_rel.gpu.global.add.u64 found, [$1], 1;
            cvt.u32.u64 count, found; and.b32 count, count, 0xFF; add.s32 count, count, 1;
            setp.eq.and.s32 first, count, $2, first;
            @first st.relaxed.gpu.global.b64 [$1], 0;
            bar.red.or.pred $0, {asm.ARRIVALS_BARRIER}, 128, first; }}"""
        operands = [asm.address(counter, 64), blocks.registers.item()]
        kind = ir.IntegerType.get_signless(1)
        found = llvm.inline_asm(kind, operands, code, "=b,l,r,~{memory}", has_side_effects=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return run(counter, blocks)
