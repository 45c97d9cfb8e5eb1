"""What every piece of inline PTX needs: operands, results and statements."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jflash._backends.mosaic.internals import (
    arith,
    fragmented_array,
    ir,
    llvm,
    memref,
    mgpu,
    plgpu,
    read_only_ref_type,
    vector,
)
from jflash._backends.mosaic.tile import CHUNK, MMA

ROW_BYTES = 2 * CHUNK
READ_ONLY = read_only_ref_type()
SCALAR = plgpu.Layout.WG_SPLAT(())
#: Mosaic names one barrier for the block and one for each warpgroup. Ping-pong takes the next.
FIRST_FREE_BARRIER = 8
ARRIVALS_BARRIER = 15
#: Sets `thread` to this thread's place in its warpgroup.
THREAD = ".reg .b32 thread; mov.u32 thread, %tid.x; and.b32 thread, thread, 127;"
#: Sets `leader` in one thread of a warp. Pallas's own copies, and their waits, take the same.
ELECT = ".reg .pred leader; elect.sync _|leader, -1;"
#: Turns a pair of 16-bit floats, {2}, into the float32 {0} and {1}.
WIDEN = {
    "bfloat16": "shl.b32 {0}, {2}, 16; and.b32 {1}, {2}, 0xFFFF0000;",
    "float16": "{{ .reg .b16 a, b; mov.b32 {{a, b}}, {2}; "
    "cvt.f32.f16 {0}, a; cvt.f32.f16 {1}, b; }}",
    "uint16": "{{ .reg .b16 a, b; .reg .b32 c, d; mov.b32 {{a, b}}, {2}; "
    "mul.wide.u16 c, a, 0x4000; mul.wide.u16 d, b, 0x4000; mov.b32 {0}, c; mov.b32 {1}, d; }}",
}


def through(code: str, x: jax.Array) -> jax.Array:
    """Runs PTX that, for all LLVM knows, changes `x` in place."""
    shape = x.shape

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=matrix_type(shape))
    def run(_: object, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        inputs = elements(registers)
        constraints = ["=f"] * len(inputs) + [str(i) for i in range(len(inputs))]
        return matrix_of(code, inputs, constraints, shape)

    return run(x)


def matrix_type(shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=MMA)


def braces(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def four(first: int) -> str:
    """The operands from this one on, as a vector."""
    return braces([f"${first + i}" for i in range(4)])


def block(lines: Sequence[str]) -> str:
    return "{\n" + "\n".join(lines) + "\n}"


def chunk_bytes(ref: ir.Value) -> int:
    """From one chunk of a `Tile` to the next."""
    strides, _ = ir.MemRefType(ref.type).get_strides_and_offset()
    return mgpu.bytewidth(ir.MemRefType(ref.type).element_type) * strides[0]


def matrix_addresses(start: str) -> list[str]:
    """Sets `at0` to `at3`, where `ldmatrix` finds each 32 bytes of a warp's rows in a chunk.

    Thread t of warp w names one unit: in row 16w + t % 16, the left for t < 16, or else the right.
    """
    return [
        ".reg .b32 thread, row, unit, at<4>; mov.u32 thread, %tid.x;",
        "bfe.u32 row, thread, 5, 2; bfi.b32 row, row, thread, 4, 28;",
        "bfe.u32 unit, thread, 4, 1; xor.b32 unit, unit, row; and.b32 unit, unit, 7;",
        f"mad.lo.u32 row, row, 8, unit; mad.lo.u32 at0, row, 16, {start};",
        *(f"xor.b32 at{i}, at0, {32 * i};" for i in range(1, 4)),
    ]


def address(ref: ir.Value, bits: int) -> ir.Value:
    """Of its first element: 32 bits for shared memory, and 64 for global memory."""
    index = ir.IndexType.get()
    integer = ir.IntegerType.get_signless(bits)
    element_bytes = mgpu.c(mgpu.bytewidth(ir.MemRefType(ref.type).element_type), index)
    offset = arith.muli(memref.extract_strided_metadata(ref)[1], element_bytes)
    base = memref.extract_aligned_pointer_as_index(ref)
    return arith.index_cast(integer, arith.addi(base, offset))


def elements(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """This thread's: four of each strip, and of those first the two in the upper row."""
    return [vector.extract(pair, [], [i]) for pair in x.registers.flat for i in (0, 1)]


def pairs(x: mgpu.FragmentedArray) -> list[ir.Value]:
    """The same for 16-bit elements, as words of two."""
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in x.registers.flat]


def statement(code: str, inputs: list[ir.Value], constraints: str) -> None:
    """Runs PTX that has no outputs."""
    llvm.inline_asm(ir.Type.parse("!llvm.void"), inputs, code, constraints, has_side_effects=True)


def row_loads(count: int, space: str) -> list[str]:
    """PTX that fills the first `count` operands with a float32 matrix, from a thread's two rows.

    They start at `at0` and `at1`. A row whose `is0` or `is1` is false gives zeros.
    """
    lines = []
    for pair in range(count // 2):
        a, b = f"${2 * pair}", f"${2 * pair + 1}"
        strip, half = divmod(pair, 2)
        lines.append(f"mov.b32 {a}, 0; mov.b32 {b}, 0;")
        lines.append(f"@is{half} ld.{space}.v2.f32 {{{a}, {b}}}, [at{half} + {32 * strip}];")
    return lines


def matrix_of(
    code: str, inputs: list[ir.Value], constraints: list[str], shape: tuple[int, ...]
) -> mgpu.FragmentedArray:
    """Runs PTX whose outputs are the registers of a float32 matrix."""
    return from_elements(floats_of(code, inputs, constraints, math.prod(shape) // 128), shape)


def floats_of(
    code: str, inputs: list[ir.Value], constraints: list[str], count: int
) -> list[ir.Value]:
    """Runs PTX whose outputs are `count` float32."""
    f32 = ir.F32Type.get()
    kind = llvm.StructType.get_literal([f32] * count) if count > 1 else f32
    result = llvm.inline_asm(kind, inputs, code, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(f32, result, [i]) for i in range(count)] if count > 1 else [result]


def from_elements(
    elements: list[ir.Value], shape: tuple[int, ...], is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    """The inverse of `elements`."""
    kind = ir.VectorType.get((2,), elements[0].type)
    pairs = [vector.from_elements(kind, elements[i : i + 2]) for i in range(0, len(elements), 2)]
    return from_pairs(pairs, shape, is_signed)


def from_pairs(
    pairs: list[ir.Value], shape: tuple[int, ...], is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    layout = mgpu.WGMMA_LAYOUT
    registers = np.empty(len(pairs), object)
    registers[:] = pairs
    registers = registers.reshape(layout.registers_shape(shape))
    return fragmented_array(registers, layout, is_signed)
