"""Asynchronous products on Hopper's tensor cores, as inline PTX.

`plgpu.wgmma` reads shared memory that was tiled in groups of 8 rows and 64 columns on its way in,
so it needs lengths and head sizes that are multiples of those. `start` reads `Tile`s, which TMA
fills from any length. It also emits a whole product as one statement, which compiles far sooner.
"""

import itertools
from typing import Any, NamedTuple

import jax

from jflash._backends.mosaic.internals import (
    arith,
    ir,
    mgpu,
    plgpu,
)
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import CHUNK, MMA, SWIZZLED, Ref, Tile

#: The upper half of a matrix descriptor: the 128-byte swizzle, and the distance between 8 rows.
_DESCRIPTOR_HI = (1 << 30) | (8 * asm.ROW_BYTES >> 4)
_KINDS = {"bfloat16": "bf16", "float16": "f16"}


class InFlight(NamedTuple):
    """A product that the tensor cores are still writing. Only `wait` may read it."""

    registers: jax.Array


def start(
    a: Tile | jax.Array,
    b: Tile,
    into: jax.Array | InFlight | None = None,
    widest: int = 256,
    plus: Ref | None = None,
) -> InFlight:
    """Starts `a @ b`, or `into + a @ b`, in float32. `into` may be the last product started.

    `a` has 64 rows. One instruction makes at most `widest` columns, a multiple of 64. If a
    transposed `b` has too few chunks for its depth, they repeat.

    `plus` has a number for each column in shared memory, as `ptx.store_addends` lays them out. One
    more instruction, whose left operand is ones, adds them to every row.
    """
    depth, n = b.shape
    assert (a.shape, depth % 16, n % 8) == ((64, depth), 0, 0), (a.shape, b.shape)
    kind = _KINDS[b.ref.dtype.name]
    into = into.registers if isinstance(into, InFlight) else into
    operands: list[Ref] = [a.ref if isinstance(a, Tile) else a, b.ref, into, plus]
    types = [plgpu.RefType(SWIZZLED) if isinstance(a, Tile) else MMA, plgpu.RefType(SWIZZLED)]
    types += [MMA, plgpu.RefType()]
    given = [i for i, x in enumerate(operands) if x is not None]
    # The lowering outlives this trace, so it may keep no tracer.
    a_transposed = a.transposed if isinstance(a, Tile) else None
    b_transposed = b.transposed

    @plgpu.inline_mgpu(arg_types=[types[i] for i in given], return_type=asm.matrix_type((64, n)))
    def issue(_: object, *values: Any) -> mgpu.FragmentedArray:
        found = dict(zip(given, values, strict=True))
        a, b, into, plus = found[0], found[1], found.get(2), found.get(3)
        inputs = [] if into is None else asm.elements(into)
        constraints = ["=f"] * (n // 2) + [str(i) for i in range(len(inputs))]

        def operand(value: ir.Value) -> str:
            """Adds an input to the statement, and returns its name there."""
            inputs.append(value)
            constraints.append("r")
            return f"${len(constraints) - 1}"

        b_lo, b_offsets = _descriptor(b, depth, along_rows=not b_transposed)
        b_name = operand(b_lo)
        if a_transposed is None:
            a_names = [operand(pair) for pair in asm.pairs(a)]
            flags = f"{int(not b_transposed)}"
        else:
            a_lo, a_offsets = _descriptor(a, depth, along_rows=a_transposed)
            a_name = operand(a_lo)
            flags = f"{int(a_transposed)}, {int(not b_transposed)}"

        lines = [".reg .b32 lo;", ".reg .b64 a, b;"]
        if plus is not None:
            lines.append(".reg .b32 ones, zeros; mov.b32 ones, 0x3F803F80; mov.b32 zeros, 0;")
        lines.append("wgmma.fence.sync.aligned;")
        for step, first in itertools.product(range(depth // 16), range(0, n, widest)):
            columns = min(widest, n - first)
            skipped = first * asm.ROW_BYTES if b_transposed else first // CHUNK * asm.chunk_bytes(b)
            lines.append(_advance("b", b_name, b_offsets[step] + skipped))
            if a_transposed is not None:
                lines.append(_advance("a", a_name, a_offsets[step]))
            lhs = asm.braces(a_names[4 * step : 4 * step + 4]) if a_transposed is None else "a"
            result = asm.braces([f"${i}" for i in range(first // 2, (first + columns) // 2)])
            accumulate = int(step > 0 or into is not None)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
                f"{result}, {lhs}, b, {accumulate}, 1, 1, {flags};"
            )
        if plus is not None:
            # Without a swizzle, 8 addends take 128 bytes. Both halves of the depth read the same.
            lines.append(f"mov.b64 b, {{{operand(_in_units(plus))}, {128 >> 4}}};")
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 "
                f"{result}, {{ones, ones, zeros, zeros}}, b, 1, 1, 1, 0;"
            )
        lines.append("wgmma.commit_group.sync.aligned;")
        return asm.matrix_of(asm.block(lines), inputs, constraints, (64, n))

    return InFlight(issue(*(operands[i] for i in given)))


def wait(product: InFlight, pending: int = 0) -> jax.Array:
    """The value of a product. The `pending` products that were started after it run on."""
    return asm.through(f"wgmma.wait_group.sync.aligned {pending};", product.registers)


def wait_for_earlier(product: InFlight) -> InFlight:
    """Only this product runs on. The one that it adds to has then read its operands."""
    plgpu.inline_mgpu()(lambda _: asm.statement("wgmma.wait_group.sync.aligned 1;", [], ""))()
    return product


def _advance(descriptor: str, base: str, offset: int) -> str:
    """PTX that makes a descriptor for `offset` bytes past the one whose lower half is `base`."""
    return f"add.s32 lo, {base}, {offset >> 4}; mov.b64 {descriptor}, {{lo, {_DESCRIPTOR_HI}}};"


def _in_units(ref: ir.Value) -> ir.Value:
    """Its address as a descriptor holds it."""
    i32 = ir.IntegerType.get_signless(32)
    return arith.shrui(arith.andi(asm.address(ref, 32), mgpu.c(0x3FFFF, i32)), mgpu.c(4, i32))


def _descriptor(ref: ir.Value, depth: int, along_rows: bool) -> tuple[ir.Value, list[int]]:
    """The lower half of a tile's descriptor, and the byte offset of each 16 of `depth`.

    It holds the address in units of 16 bytes. If the depth runs `along_rows`, it also holds the
    distance between chunks, from bit 16 on.
    """
    i32 = ir.IntegerType.get_signless(32)
    chunk = asm.chunk_bytes(ref)
    address = _in_units(ref)
    if along_rows:
        offsets = [k * asm.ROW_BYTES for k in range(0, depth, 16)]
        return arith.addi(address, mgpu.c((chunk >> 4) << 16, i32)), offsets
    chunks = ir.MemRefType(ref.type).shape[0]
    return address, [k // CHUNK % chunks * chunk + k % CHUNK * 2 for k in range(0, depth, 16)]
