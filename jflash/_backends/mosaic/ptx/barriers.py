"""What orders the warpgroups and the blocks."""

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, llvm, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import Ref
from jflash._jax.numbers import Numeric


def fence() -> None:
    """Orders this thread's accesses to shared memory before later ones by TMA or tensor cores.

    It is `plgpu.commit_smem` without its barrier, which a `publish` or `release` makes needless.
    """
    plgpu.inline_mgpu()(lambda _: asm.statement("fence.proxy.async.shared::cta;", [], ""))()


def await_turn(warpgroup: Numeric) -> None:
    """For ping-pong: waits until another warpgroup calls `give_turn` with this one's index."""
    _named_barrier("sync", warpgroup)


def give_turn(warpgroup: Numeric) -> None:
    _named_barrier("arrive", warpgroup)


def take_ticket(counter: Ref) -> jax.Array:
    """A warp increments a global `counter`, and gets its old value, as Pallas cannot."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def increment(_: object, counter: ir.Value) -> mgpu.FragmentedArray:
        code = """{
            .reg .b32 ticket; .reg .pred leader;
            mov.u32 ticket, %laneid; setp.eq.u32 leader, ticket, 0;
            @leader atom.relaxed.gpu.global.add.u32 ticket, [$1], 1;
            shfl.sync.idx.b32 $0, ticket, 0, 31, -1; }"""
        word = ir.IntegerType.get_signless(32)
        address = asm.address(counter, 64)
        ticket = llvm.inline_asm(word, [address], code, "=r,l", has_side_effects=True)
        return mgpu.FragmentedArray.splat(ticket, (), is_signed=True)

    return increment(counter)


def count_up(counter: Ref) -> None:
    """A warp increments a global `counter`, and thereby publishes the copies that it knows done."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def increment(_: object, counter: ir.Value) -> None:
        code = asm.block([asm.ELECT, "@leader red.release.gpu.global.add.u32 [$0], 1;"])
        asm.statement(code, [asm.address(counter, 64)], "l")

    increment(counter)


def await_count(counter: Ref, least: Numeric) -> None:
    """A warp waits for a global `counter`. Its later copies see what `count_up` has published."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), asm.SCALAR))
    def poll(_: object, counter: ir.Value, least: mgpu.FragmentedArray) -> None:
        code = """{ .reg .b32 count; .reg .pred short;
            AGAIN: ld.acquire.gpu.global.b32 count, [$0]; setp.lt.s32 short, count, $1;
            @short bra AGAIN; fence.proxy.async.global; }"""
        asm.statement(code, [asm.address(counter, 64), least.registers.item()], "l,r")

    poll(counter, jnp.asarray(least, jnp.int32))


def _named_barrier(action: str, warpgroup: Numeric) -> None:
    """Its 256 threads are the warpgroup that waits and the one that arrives."""

    @plgpu.inline_mgpu(arg_types=(asm.SCALAR,))
    def meet(_: object, name: mgpu.FragmentedArray) -> None:
        asm.statement(f"bar.{action} $0, 256;", [name.registers.item()], "r")

    meet(jnp.asarray(warpgroup + asm.FIRST_FREE_BARRIER, jnp.int32))
