"""Loads and stores between global memory and registers."""

import itertools

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import arith, ir, llvm, memref, mgpu, plgpu, vector
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, PER_ROW, Ref
from jflash._jax.numbers import Numeric, ceil_div


def gather(table: Ref, row: jax.Array, column: jax.Array) -> jax.Array:
    """`table[row, column]` as int32, for int32 or narrower unsigned integers in global memory.

    Pallas gathers only through TMA, and only on later GPUs.
    """
    result = plgpu.ShapeDtypeStruct(row.shape, jnp.dtype("int32"), layout=MMA)

    @plgpu.inline_mgpu(arg_types=(asm.READ_ONLY, MMA, MMA), return_type=result)
    def load(_: object, table: ir.Value, *indices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def one(*index: ir.Value) -> ir.Value:
            value = memref.load(table, [arith.index_cast(ir.IndexType.get(), i) for i in index])
            word = ir.IntegerType.get_signless(32)
            return value if value.type == word else arith.extui(word, value)

        values = list(map(one, *map(asm.elements, indices)))
        return asm.from_elements(values, result.shape, is_signed=True)

    return load(table, row, column)


def load_rows(source: Ref, rows: jax.Array, column: Numeric, width: int) -> jax.Array:
    """`source[rows, column : column + width]`, of float32. A negative row gives zeros."""
    shape = 64, width

    @plgpu.inline_mgpu(
        arg_types=(asm.READ_ONLY, PER_ROW, asm.SCALAR), return_type=asm.matrix_type(shape)
    )
    def read(
        _: object, source: ir.Value, rows: mgpu.FragmentedArray, column: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        count = width // 2
        lines, operands = _row_addresses(source, rows, column, count)
        lines += asm.row_loads(count, "global")
        return asm.matrix_of(asm.block(lines), operands, ["=f"] * count + list("lrrr"), shape)

    return read(source, rows, jnp.asarray(column, jnp.int32))


def store_rows(target: Ref, rows: jax.Array, column: Numeric, x: jax.Array) -> None:
    """Writes `x` to `target[rows, column:]`. A negative row is dropped."""
    size = x.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, asm.SCALAR, MMA))
    def write(
        _: object,
        target: ir.Value,
        rows: mgpu.FragmentedArray,
        column: mgpu.FragmentedArray,
        x: mgpu.FragmentedArray,
    ) -> None:
        lines, operands = _row_addresses(target, rows, column, 0)
        kind = ir.IntegerType.get_signless(16 * size)
        pairs = [llvm.bitcast(kind, pair) for pair in x.registers.flat]
        wide = len(pairs) // 8 * 8 if size == 2 else 0
        if wide:
            lines += _wide_stores(wide)
        for i in range(wide, len(pairs)):
            at = f"[at{i % 2} + {i // 2 * 8 * size}]"
            lines.append(f"@is{i % 2} st.global.b{16 * size} {at}, ${4 + i};")
        asm.statement(
            asm.block(lines),
            operands + pairs,
            "l,r,r,r" + (",l" if size == 4 else ",r") * len(pairs),
        )

    write(target, rows, jnp.asarray(column, jnp.int32), x)


def store(target: Ref, x: jax.Array) -> None:
    """Writes `x`, [64, n], to global memory.

    JAX 0.12 refuses an assignment of 16-bit values, as each instruction fills half of a sector.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MMA))
    def write(_: object, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        x.store_untiled(target, optimized=False)

    write(target, x)


def store_addends(target: Ref, x: jax.Array) -> None:
    """Writes a finite float32 for each row as 16 bytes, for the tensor cores to add.

    They are eight bfloat16 numbers. Three add up to it exactly, and the rest are 0.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW))
    def write(_: object, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        lines = [
            ".reg .b32 lane, warp, word, part<3>; .reg .b64 at; .reg .pred is<2>;",
            "mov.u32 warp, %tid.x; and.b32 lane, warp, 31; bfe.u32 warp, warp, 5, 2;",
            "mad.wide.u32 at, warp, 256, $0; mad.wide.u32 at, lane, 4, at;",
            "and.b32 lane, lane, 3; setp.eq.u32 is0, lane, 0; setp.eq.u32 is1, lane, 1;",
        ]
        for half in range(2):
            lines.append(f"mov.b32 word, ${1 + half};")
            for i in range(3):
                lines.append(f"and.b32 part{i}, word, 0xFFFF0000; sub.rn.f32 word, word, part{i};")
            lines += [
                "prmt.b32 part0, part0, part1, 0x3276; selp.b32 word, part2, 0, is1;",
                f"selp.b32 word, part0, word, is0; st.global.b32 [at + {128 * half}], word;",
            ]
        own = [vector.extract(each, [], [0]) for each in x.registers.flat]
        asm.statement(asm.block(lines), [asm.address(target, 64), *own], "l,f,f")

    write(target, x)


def store_strips(target: Ref, x: jax.Array, rows: int = 64) -> None:
    """Writes float32 `x` to [strips, 512], in the order of the registers.

    Only the warps that hold its first `rows` take part.
    """
    count = x.shape[1] // 2

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MMA))
    def write(_: object, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        code = _each_strip("st.global.cg.v4.f32 {at}, {four};", count, rows)
        asm.statement(code, [*asm.elements(x), asm.address(target, 64)], "f," * count + "l")

    write(target, x)


def load_strips(source: Ref, rows: int = 64) -> jax.Array:
    """What this warpgroup's `store_strips` wrote. Later rows may hold anything."""
    shape = 64, 8 * source.shape[0]
    count = 4 * source.shape[0]

    @plgpu.inline_mgpu(arg_types=(asm.READ_ONLY,), return_type=asm.matrix_type(shape))
    def read(_: object, source: ir.Value) -> mgpu.FragmentedArray:
        code = _each_strip("ld.global.cg.v4.f32 {four}, {at};", count, rows)
        if rows < 64:  # A register that a load may skip would be live from the kernel's start.
            code = "".join(f"mov.b32 ${i}, 0;\n" for i in range(count)) + code
        return asm.matrix_of(code, [asm.address(source, 64)], ["=f"] * count + ["l"], shape)

    return read(source)


def _wide_stores(words: int) -> list[str]:
    """For `store_rows`, whose first operands after the addresses' are so many pairs of 16 bits.

    A row's four threads hold a word each of every strip. They swap those of four strips, so that
    each stores 16 bytes of one. That takes a quarter of the instructions.
    """
    lines = [
        ".reg .b32 quad, bit, sent, w<4>; .reg .pred has<2>; .reg .b64 wide<2>;",
        "mov.u32 quad, %tid.x; and.b32 quad, quad, 3;",
        *(f"and.b32 bit, quad, {1 << i}; setp.ne.u32 has{i}, bit, 0;" for i in range(2)),
        *(f"mad.wide.u32 wide{half}, quad, 12, at{half};" for half in range(2)),
    ]
    for first, half in itertools.product(range(0, words, 8), range(2)):
        lines += [f"mov.b32 w{i}, ${4 + first + 2 * i + half};" for i in range(4)]
        for bit, low, high in ((0, 0, 1), (0, 2, 3), (1, 0, 2), (1, 1, 3)):
            lines.append(
                f"selp.b32 sent, w{low}, w{high}, has{bit};"
                f"shfl.sync.bfly.b32 sent, sent, {1 << bit}, 31, -1;"
                f"selp.b32 w{low}, sent, w{low}, has{bit};"
                f"selp.b32 w{high}, w{high}, sent, has{bit};"
            )
        lines.append(f"@is{half} st.global.v4.b32 [wide{half} + {8 * first}], {{w0, w1, w2, w3}};")
    return lines


def _each_strip(instruction: str, count: int, rows: int) -> str:
    """The operands are `count` floats, and then the first strip's address."""
    lines = [asm.THREAD, f".reg .b64 at; mad.wide.u32 at, thread, 16, ${count};"]
    if (threads := 32 * ceil_div(rows, 16)) < 128:
        lines.append(f".reg .pred is; setp.lt.u32 is, thread, {threads};")
        instruction = f"@is {instruction}"
    for first in range(0, count, 4):
        lines.append(instruction.format(at=f"[at + {512 * first}]", four=asm.four(first)))
    return asm.block(lines)


def _row_addresses(
    ref: ir.Value, rows: mgpu.FragmentedArray, column: mgpu.FragmentedArray, first: int
) -> tuple[list[str], list[ir.Value]]:
    """PTX, and its operands, which it numbers from `first` on.

    It sets `at0` and `at1` to the addresses in a thread's two rows, and `is0` and `is1` to whether
    those rows exist.
    """
    matrix = ir.MemRefType(ref.type)
    size = mgpu.bytewidth(matrix.element_type)
    strides, _ = matrix.get_strides_and_offset()
    lines = [
        ".reg .b32 column; .reg .b64 at<2>, start; .reg .pred is<2>;",
        "mov.u32 column, %tid.x; and.b32 column, column, 3;",
        f"mad.lo.u32 column, column, 2, ${first + 1};",
        f"mad.wide.u32 start, column, {size}, ${first};",
    ]
    for half in range(2):
        lines.append(f"mad.wide.s32 at{half}, ${first + 2 + half}, {size * strides[0]}, start;")
        lines.append(f"setp.ge.s32 is{half}, ${first + 2 + half}, 0;")
    own = [vector.extract(x, [], [0]) for x in rows.registers.flat]
    return lines, [asm.address(ref, 64), column.registers.item(), *own]
