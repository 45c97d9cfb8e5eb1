"""Copies of rows that lie apart, which TMA would have to bring one by one."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, mgpu, plgpu
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import SWIZZLED, Ref, Tile
from jflash._jax.numbers import Numeric


def start_gather(
    tile: Tile, pool: Ref, tokens: Sequence[jax.Array], head: Numeric, column: int
) -> None:
    """A warp starts to copy one head of some tokens of a pool, [1, tokens, heads, size].

    Lane l names row 32 * i + l in `tokens[i]`. A negative token gives zeros, as do the columns past
    the pool's last. An instruction brings four rows of a chunk, and each lane 16 bytes of them.
    """
    chunks = tile.chunks
    *_, heads, size = pool.shape
    head_bytes = size * pool.dtype.itemsize
    first_byte = column * pool.dtype.itemsize
    groups = tile.shape[0] // 4
    types = plgpu.RefType(SWIZZLED), asm.READ_ONLY, *[asm.SCALAR] * (1 + len(tokens))

    @plgpu.inline_mgpu(arg_types=types)
    def run(
        _: object,
        target: ir.Value,
        source: ir.Value,
        *scalars: mgpu.FragmentedArray,
    ) -> None:
        lines = [
            ".reg .b32 lane, row, unit, to<2>, token, bytes, left; .reg .b64 start, from;",
            ".reg .pred exists, inside;",
            "mov.u32 lane, %laneid; shr.u32 row, lane, 3; and.b32 unit, lane, 7;",
            f"mul.lo.u32 left, unit, 16; mad.lo.u32 bytes, $2, {head_bytes}, left;",
            "cvt.u64.u32 start, bytes; add.u64 start, start, $1;",
            # The swizzle moves a unit by its row modulo 8.
            "xor.b32 unit, unit, row; mad.lo.u32 to0, row, 8, unit; mad.lo.u32 to0, to0, 16, $0;",
            "xor.b32 to1, to0, 64;",
        ]
        for group, c in itertools.product(range(groups), range(chunks)):
            if c == 0:
                lines += [
                    f"add.u32 lane, row, {4 * group % 32};",
                    f"shfl.sync.idx.b32 token, ${3 + group // 8}, lane, 31, -1;",
                    "setp.ge.s32 exists, token, 0; max.s32 token, token, 0;",
                    f"mad.wide.u32 from, token, {heads * head_bytes}, start;",
                ]
            byte = first_byte + c * asm.ROW_BYTES
            offset = c * asm.chunk_bytes(target) + 4 * group * asm.ROW_BYTES
            is_read = "exists"
            if byte + asm.ROW_BYTES > head_bytes:
                is_read = "inside"
                lines.append(f"setp.lt.and.s32 inside, left, {head_bytes - byte}, exists;")
            addresses = f"[to{group % 2} + {offset}], [from + {byte}]"
            lines.append(f"cp.async.cg.shared.global.L2::256B {addresses}, 16, !{is_read};")
        lines.append("cp.async.commit_group;")
        operands = [asm.address(target, 32), asm.address(source, 64)]
        operands += [x.registers.item() for x in scalars]
        asm.statement(asm.block(lines), operands, "r,l" + ",r" * len(scalars))

    run(tile.ref, pool, jnp.asarray(head, jnp.int32), *tokens)


def await_gather(pending: int) -> None:
    """Waits until only a warp's last `pending` gathers run. It may then publish the others."""
    code = f"cp.async.wait_group {pending}; fence.proxy.async.shared::cta; bar.warp.sync -1;"
    plgpu.inline_mgpu()(lambda _: asm.statement(code, [], ""))()
