"""What orders the warpgroups and the blocks."""

import jax

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import Ref

#: Mosaic names one barrier for the block and one for each warpgroup.
_FIRST_FREE_BARRIER = 8


def fence() -> None:
    """Orders this thread's accesses to shared memory before later ones by TMA or tensor cores.

    It is `plgpu.commit_smem` without its barrier, which a `publish` or `release` makes needless.
    """
    plgpu.inline_mgpu()(lambda _: asm.statement("fence.proxy.async.shared::cta;", [], ""))()


def await_turn(warpgroup: jax.Array) -> None:
    """For ping-pong: waits until another warpgroup calls `give_turn` with this one's index."""
    _named_barrier("sync", warpgroup)


def give_turn(warpgroup: jax.Array) -> None:
    _named_barrier("arrive", warpgroup)


def take_ticket(counter: Ref, mailbox: Ref) -> jax.Array:
    """Increments a global `counter` once for the warpgroup, and returns its old value.

    Pallas's atomics return nothing. `mailbox` is an int32 in shared memory to pass the value on.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: object, counter: ir.Value, mailbox: ir.Value) -> None:
        code = """{
            .reg .b32 ticket; .reg .pred leader;
            mov.u32 ticket, %tid.x; and.b32 ticket, ticket, 127; setp.eq.u32 leader, ticket, 0;
            @leader atom.relaxed.gpu.add.u32 ticket, [$0], 1;
            @leader st.shared.u32 [$1], ticket; }"""
        asm.statement(code, [asm.address(counter, 64), asm.address(mailbox, 32)], "l,r")
        mgpu.warpgroup_barrier()

    increment(counter, mailbox)
    return mailbox[0]


def _named_barrier(action: str, warpgroup: jax.Array) -> None:
    """Its 256 threads are the warpgroup that waits and the one that arrives."""

    @plgpu.inline_mgpu(arg_types=(asm.SCALAR,))
    def meet(_: object, name: mgpu.FragmentedArray) -> None:
        asm.statement(f"bar.{action} $0, 256;", [name.registers.item()], "r")

    meet(warpgroup + _FIRST_FREE_BARRIER)
