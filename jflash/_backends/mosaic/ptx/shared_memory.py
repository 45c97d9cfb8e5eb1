"""Loads and stores in shared memory.

A row of a chunk has eight units of 16 bytes. The swizzle puts unit u of row r in place u ^ (r % 8),
so that a column's units lie in different banks.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.mosaic.internals import (
    ir,
    llvm,
    mgpu,
    plgpu,
)
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, SWIZZLED, Ref, Tile
from jflash._jax.numbers import Numeric, ceil_div


def zero_rows(tile: Tile, which: Ref) -> None:
    """A warp zeroes the rows of `tile` whose bits are set, with hardly any registers.

    `which` is in global memory. Of its n words, row r has bit r // n of word r % n.
    """
    chunks = tile.chunks
    words = which.shape[0]
    assert 4 % words == 0

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), asm.READ_ONLY))
    def clear(_: object, ref: ir.Value, which: ir.Value) -> None:
        stores = "".join(
            f"@set st.shared.v4.b32 [at + {chunk * asm.chunk_bytes(ref)}], {{0, 0, 0, 0}};"
            for chunk in range(chunks)
        )
        # The swizzle moves bytes only within a row. A thread clears 16 bytes of every fourth row.
        code = f"""{{
            .reg .b32 at, row, bits, bit; .reg .b64 word; .reg .pred set, more;
            mov.u32 at, %laneid; shr.u32 row, at, 3; mad.lo.s32 at, at, 16, $0;
            rem.u32 bit, row, {words}; mad.wide.u32 word, bit, 4, $1; ld.u32 bits, [word];
            div.u32 bit, row, {words}; shr.u32 bits, bits, bit;
            AGAIN: and.b32 bit, bits, 1; setp.ne.u32 set, bit, 0; {stores}
            add.s32 at, at, {4 * asm.ROW_BYTES}; shr.u32 bits, bits, {4 // words};
            setp.ne.u32 more, bits, 0; @more bra AGAIN; bar.warp.sync -1; }}"""
        asm.statement(code, [asm.address(ref, 32), asm.address(which, 64)], "r,l")

    clear(tile.ref, which)


def zero_rows_between(tile: Tile, start: Numeric, stop: Numeric) -> None:
    _fill(tile, start, stop, 0)


def fill(tile: Tile, value: float) -> None:
    _fill(tile, 0, tile.shape[0], int(np.asarray(value, tile.ref.dtype).view(np.uint16)))


def _fill(tile: Tile, start: Numeric, stop: Numeric, bits: int) -> None:
    """A warp sets every element to these 16 bits, in the rows from `start` up to `stop`."""
    chunks = tile.chunks

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), asm.SCALAR, asm.SCALAR))
    def run(_: object, ref: ir.Value, *rows: mgpu.FragmentedArray) -> None:
        offsets = (c * asm.chunk_bytes(ref) for c in range(chunks))
        lines = [
            f".reg .b32 at, end, x; .reg .pred more; mov.b32 x, {bits << 16 | bits};",
            "mov.u32 at, %laneid; mad.lo.s32 at, at, 16, $0;",
            f"mad.lo.s32 at, $1, {asm.ROW_BYTES}, at; mad.lo.s32 end, $2, {asm.ROW_BYTES}, $0;",
            "AGAIN: setp.lt.u32 more, at, end;",
            *(f"@more st.shared.v4.b32 [at + {offset}], {{x, x, x, x}};" for offset in offsets),
            f"add.s32 at, at, {4 * asm.ROW_BYTES}; @more bra AGAIN; bar.warp.sync -1;",
        ]
        operands = [asm.address(ref, 32), *(row.registers.item() for row in rows)]
        asm.statement(asm.block(lines), operands, "r,r,r")

    run(tile.ref, jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32))


def load_matrix(tile: Tile) -> jax.Array:
    """A tile of 64 rows. This and `store_matrix` compile far sooner than Pallas's own."""
    dtype = tile.ref.dtype
    shape = tile.shape

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(SWIZZLED),), return_type=asm.matrix_type(shape, dtype)
    )
    def load(_: object, ref: ir.Value) -> mgpu.FragmentedArray:
        count = ceil_div(shape[1], 16) * 4
        word = ir.IntegerType.get_signless(32)
        lines = _matrix_moves(ref, count, f"${count}", "ldmatrix{kind} {words}, [{at}];")
        words = llvm.inline_asm(
            llvm.StructType.get_literal([word] * count),
            [asm.address(ref, 32)],
            asm.block(lines),
            "=r," * count + "r",
            has_side_effects=True,
        )
        pair = ir.VectorType.get((2,), ir.MemRefType(ref.type).element_type)
        pairs = [
            llvm.bitcast(pair, llvm.extractvalue(word, words, [i])) for i in range(shape[1] // 4)
        ]
        return asm.from_pairs(pairs, shape, is_signed=False if dtype == jnp.uint16 else None)

    return load(tile.ref)


def store_matrix(tile: Tile, x: jax.Array, first_chunk: int = 0) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), MMA))
    def store(_: object, ref: ir.Value, x: mgpu.FragmentedArray) -> None:
        words = asm.pairs(x)
        words += words[: len(words) % 4]  # An instruction takes 16 columns.
        start = f"${len(words)}"
        lines = _matrix_moves(
            ref, len(words), start, "stmatrix{kind} [{at}], {words};", first_chunk
        )
        asm.statement(asm.block(lines), [*words, asm.address(ref, 32)], "r," * len(words) + "r")

    store(tile.ref, x)


def _matrix_moves(
    ref: ir.Value, words: int, start: str, move: str, first_chunk: int = 0
) -> list[str]:
    """PTX that moves each 16 columns, or four words a thread, with one `move`."""
    lines = asm.matrix_addresses(start)
    for i in range(words // 4):
        at = f"at{i % 4} + {(first_chunk + i // 4) * asm.chunk_bytes(ref)}"
        own = asm.braces([f"${4 * i + j}" for j in range(4)])
        lines.append(move.format(kind=".sync.aligned.m8n8.x4.shared.b16", words=own, at=at))
    return lines


def load_tile(tile: Ref, warpgroup: jax.Array | int, transposed: bool) -> jax.Array:
    """A warpgroup's 64 rows of a tile in shared memory, or of its transpose, as float32.

    `tile` is swizzled chunks of 128 bytes, [chunks, rows, columns]. Pallas cannot transpose those.
    """
    chunks, rows, chunk = tile.shape
    is_wide = tile.dtype.itemsize == 4
    kind = tile.dtype.name
    stride = rows * asm.ROW_BYTES
    shape = (64, rows if transposed else chunks * chunk)

    def first_load(
        warpgroup: mgpu.FragmentedArray, warp: mgpu.FragmentedArray, lane: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        """Where a thread's first load starts: in a row, at a unit, and some more bytes."""
        rest: mgpu.FragmentedArray | int = 0
        match is_wide, transposed:
            case False, False:
                row = 64 * warpgroup + 16 * warp + lane % 16
                unit = lane // 16
            case False, True:
                row = lane // 16 * 8 + lane % 8
                unit = 2 * warp + lane // 8 % 2
            case True, False:
                row = 64 * warpgroup + 16 * warp + lane // 4
                unit = lane % 4 // 2
                rest = lane % 2 * 8
            case True, True:
                row = lane % 4 * 2
                unit = warp % 2 * 4 + lane // 16
                rest = lane // 4 % 4 * 4
        if transposed:
            rest += (2 * warpgroup + warp // 2 if is_wide else warpgroup) * stride
        return row * asm.ROW_BYTES + (unit ^ (row % 8)) * 16 + rest

    def loads() -> Iterator[tuple[int, int]]:
        """For each load: which bits of the first one's address to flip, and what to add."""
        for strip, half in itertools.product(range(shape[1] // 8), range(2)):
            if not is_wide and (strip % 2, half) == (0, 0):
                yield (0, strip * 1024) if transposed else (strip % 8 * 16, strip // 8 * stride)
            elif is_wide and transposed:
                yield from (
                    (32 * half + 16 * i, strip * 1024 + i * asm.ROW_BYTES) for i in range(2)
                )
            elif is_wide:
                yield strip % 4 * 32, strip // 4 * stride + half * 1024

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(SWIZZLED), asm.SCALAR), return_type=asm.matrix_type(shape)
    )
    def load(_: object, tile: ir.Value, warpgroup: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def number(value: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        thread = number(mgpu.thread_idx()) % 128
        first = first_load(number(warpgroup.registers.item()), thread // 32, thread % 32)
        start = number(asm.address(tile, 32)) + first
        count = 8 if not is_wide else 1 if transposed else 2
        results = asm.braces([f"${i}" for i in range(count)])
        code = f"ld.shared{'.v2' * (count == 2)}.f32 {results}, [${count} + OFFSET];"
        if not is_wide:
            code = (
                "{ .reg .b32 r<4>; ldmatrix.sync.aligned.m8n8.x4"
                f"{'.trans' * transposed}.shared.b16 {{r0, r1, r2, r3}}, [$8 + OFFSET];"
            )
            code += "".join(
                asm.WIDEN[kind].format(f"${2 * i}", f"${2 * i + 1}", f"r{i}") for i in range(4)
            )
            code += "}"
        values = []
        for flipped, offset in loads():
            address = (start ^ flipped).registers.item()
            text = code.replace("OFFSET", str(offset))
            values += asm.floats_of(text, [address], ["=f"] * count + ["r"], count)
        return asm.from_elements(values, shape)

    return load(tile, jnp.asarray(warpgroup, jnp.int32))


def load_diagonals(pairs: Ref) -> jax.Array:
    """The int32 matrix whose element [r, c] is entry c - r + 64, from each entry with its next.

    A thread's lower row has the same diagonals in a strip as its upper row in the strip before. So
    one load serves four elements. A warp's load reads 14 neighbouring pairs, which share no bank.
    """
    shape = 64, pairs.shape[0] // 2 - 64

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=asm.matrix_type(shape, jnp.int32))
    def load(_: object, pairs: ir.Value) -> mgpu.FragmentedArray:
        def number(value: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        thread = number(mgpu.thread_idx()) % 128
        lower_row = thread // 32 * 16 + thread % 32 // 4 + 8
        start = number(asm.address(pairs, 32)) + (thread % 4 * 2 + 64 - lower_row) * 8
        word = ir.IntegerType.get_signless(32)

        def pair(strip: int) -> list[ir.Value]:
            both = llvm.inline_asm(
                llvm.StructType.get_literal([word] * 2),
                [start.registers.item()],
                f"ld.shared.v2.b32 {{$0, $1}}, [$2 + {64 * strip}];",
                "=r,=r,r",
                has_side_effects=True,
            )
            return [llvm.extractvalue(word, both, [i]) for i in range(2)]

        loaded = map(pair, range(shape[1] // 8 + 1))
        values = [x for lower, upper in itertools.pairwise(loaded) for x in (*upper, *lower)]
        return asm.from_elements(values, shape, is_signed=True)

    return load(pairs)


def load_words(record: Ref, count: int) -> list[jax.Array]:
    """The first int32s of a record in shared memory. Pallas's own loads take long to compile."""
    results = [plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=asm.SCALAR)] * count

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=results)
    def read(_: object, record: ir.Value) -> list[mgpu.FragmentedArray]:
        address = asm.address(record, 32)
        loads = (f"ld.shared.b32 $0, [$1 + {4 * i}];" for i in range(count))
        words = (
            llvm.inline_asm(address.type, [address], x, "=r,r", has_side_effects=True)
            for x in loads
        )
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in words]

    return read(record)


def any_nonzero(values: Ref) -> jax.Array:
    """Among 64 float32 in shared memory. It takes each warp one load."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def read(_: object, values: ir.Value) -> mgpu.FragmentedArray:
        code = """{ .reg .b32 at, a, b; mov.u32 at, %laneid; mad.lo.u32 at, at, 8, $1;
            ld.shared.v2.b32 {a, b}, [at]; or.b32 a, a, b; setp.ne.u32 $0, a, 0;
            vote.sync.any.pred $0, $0, -1; }"""
        kind = ir.IntegerType.get_signless(1)
        found = llvm.inline_asm(
            kind, [asm.address(values, 32)], code, "=b,r", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return read(values)
