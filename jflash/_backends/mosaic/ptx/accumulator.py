"""dQ's float32 accumulator in global memory, and the buffers through which TMA reaches it.

Both are in the order of the registers: [strips, 128 threads * 4]. A buffer is declared as a `Tile`
of 16-bit floats, because it also stages the finished dQ.
"""

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, SWIZZLED, Ref
from jflash._jax.numbers import Numeric

_STRIP_BYTES = 2048
_BUFFER = plgpu.RefType(SWIZZLED)


def accumulate(target: Ref, first: Numeric, x: jax.Array) -> None:
    """The threads add `x` atomically, from strip `first` on. Strips past the end are dropped."""
    strips = target.shape[0]
    own = x.shape[1] // 8

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), asm.SCALAR, MMA))
    def add(
        _: object, target: ir.Value, first: mgpu.FragmentedArray, x: mgpu.FragmentedArray
    ) -> None:
        lines = [
            f"{asm.THREAD} .reg .b64 at; .reg .pred exists; mad.wide.u32 at, thread, 16, $0;",
            f"mad.wide.u32 at, $1, {_STRIP_BYTES}, at;",
        ]
        for s in range(own):
            guard = f"setp.lt.s32 exists, $1, {strips - s}; @exists" * (s >= strips % own > 0)
            four = asm.four(2 + 4 * s)
            lines.append(f"{guard} red.global.add.v4.f32 [at + {_STRIP_BYTES * s}], {four};")
        operands = [asm.address(target, 64), first.registers.item(), *asm.elements(x)]
        asm.statement(asm.block(lines), operands, "l,r" + ",f" * 4 * own)

    add(target, jnp.asarray(first, jnp.int32), x)


def park(buffer: Ref, x: jax.Array) -> None:
    """Writes float32 `x` to a buffer."""
    count = x.shape[1] // 2

    @plgpu.inline_mgpu(arg_types=(_BUFFER, MMA))
    def write(_: object, buffer: ir.Value, x: mgpu.FragmentedArray) -> None:
        lines = [f"{asm.THREAD} mad.lo.u32 thread, thread, 16, ${count};"]
        for first in range(0, count, 4):
            lines.append(f"st.shared.v4.f32 [thread + {512 * first}], {asm.four(first)};")
        operands = [*asm.elements(x), asm.address(buffer, 32)]
        asm.statement(asm.block(lines), operands, "f," * count + "r")

    write(buffer, x)


def plus_parked(buffer: Ref, x: jax.Array) -> jax.Array:
    """`x` plus what a buffer holds. On return, the whole warpgroup has read it."""
    shape = x.shape
    count = shape[1] // 2

    @plgpu.inline_mgpu(arg_types=(_BUFFER, MMA), return_type=asm.matrix_type(shape))
    def add(_: object, buffer: ir.Value, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        lines = [f"{asm.THREAD} .reg .f32 y<4>; mad.lo.u32 thread, thread, 16, ${2 * count};"]
        for first in range(0, count, 4):
            lines.append(f"ld.shared.v4.f32 {{y0, y1, y2, y3}}, [thread + {512 * first}];")
            lines += [f"add.f32 ${first + i}, ${first + i}, y{i};" for i in range(4)]
        constraints = ["=f"] * count + [str(i) for i in range(count)] + ["r"]
        operands = [*asm.elements(x), asm.address(buffer, 32)]
        total = asm.matrix_of(asm.block(lines), operands, constraints, shape)
        mgpu.warpgroup_barrier()
        return total

    return add(buffer, x)


def send_parked(buffer: Ref, target: Ref, first: Numeric, strips: Numeric, adds: Numeric) -> None:
    """A warp starts to store a buffer's strips in `target` from `first` on, or to add them."""

    @plgpu.inline_mgpu(arg_types=(_BUFFER, plgpu.RefType(), asm.SCALAR, asm.SCALAR))
    def send(_: object, buffer: ir.Value, target: ir.Value, *rest: mgpu.FragmentedArray) -> None:
        code = f"""{{ {asm.ELECT} .reg .pred adds, stores;
            setp.ne.and.s32 adds|stores, $3, 0, leader;
            @adds cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$1], [$0], $2;
            @stores cp.async.bulk.global.shared::cta.bulk_group [$1], [$0], $2;
            cp.async.bulk.commit_group; }}"""
        addresses = [asm.address(buffer, 32), asm.address(target, 64)]
        asm.statement(code, [*addresses, *(x.registers.item() for x in rest)], "r,l,r,r")

    size = jnp.asarray(strips * _STRIP_BYTES, jnp.int32)
    send(buffer, target.at[first], size, jnp.asarray(adds, jnp.int32))


def take_back(buffer: Ref, source: Ref, first: Numeric, strips: Numeric, spare: Ref) -> None:
    """A warp moves `source`'s strips from `first` on into a buffer, and waits for them.

    Those are undefined afterwards, so the cache need not write them to memory. `spare` is 8 bytes
    of shared memory for a barrier, as PTX gets none of Pallas's.
    """

    @plgpu.inline_mgpu(arg_types=(_BUFFER, plgpu.RefType(), asm.SCALAR, plgpu.RefType()))
    def move(
        _: object, buffer: ir.Value, source: ir.Value, size: mgpu.FragmentedArray, spare: ir.Value
    ) -> None:
        code = f"""{{ {asm.ELECT} .reg .pred more; .reg .b32 line; .reg .b64 at;
            @leader mbarrier.init.shared::cta.b64 [$3], 1; fence.proxy.async.shared::cta;
            @leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], $2;
            @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
                [$0], [$1], $2, [$3];
            bar.warp.sync -1;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 more, [$3], 0; @!more bra WAIT;
            bar.warp.sync -1; @leader mbarrier.inval.shared::cta.b64 [$3];
            mov.u32 line, %laneid; shl.b32 line, line, 7;
            DROP: cvt.u64.u32 at, line; add.s64 at, at, $1; setp.lt.u32 more, line, $2;
            @more discard.global.L2 [at], 128;
            add.s32 line, line, 4096; @more bra DROP; bar.warp.sync -1; }}"""
        operands = [asm.address(buffer, 32), asm.address(source, 64), size.registers.item()]
        asm.statement(code, [*operands, asm.address(spare, 32)], "r,l,r,r")

    move(buffer, source.at[first], jnp.asarray(strips * _STRIP_BYTES, jnp.int32), spare)
