"""What every piece of inline PTX needs: operands, results and statements."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from jflash._backends.mosaic.tile import CHUNK, MMA

ROW_BYTES = 2 * CHUNK
#: JAX 0.12 assumes that inline code writes to its references, and refuses that for an input.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
SCALAR = plgpu.Layout.WG_SPLAT(())
#: Turns a word, {2}, into two float32.
WIDEN = {
    "bfloat16": "shl.b32 {0}, {2}, 16; and.b32 {1}, {2}, 0xFFFF0000;",
    "float16": "{{ .reg .b16 a, b; mov.b32 {{a, b}}, {2}; "
    "cvt.f32.f16 {0}, a; cvt.f32.f16 {1}, b; }}",
}


def through(code: str, x: jax.Array) -> jax.Array:
    """Runs PTX that, for all LLVM knows, changes `x` in place."""
    shape = x.shape

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=matrix_type(shape))
    def run(_: Any, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        inputs = elements(registers)
        constraints = ["=f"] * len(inputs) + [str(i) for i in range(len(inputs))]
        return matrix_of(code, inputs, constraints, shape)

    return run(x)


def matrix_type(shape: tuple[int, ...], dtype: Any = jnp.float32) -> Any:
    return plgpu.ShapeDtypeStruct(shape, dtype, layout=MMA)


def braces(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def block(lines: Sequence[str]) -> str:
    return "{\n" + "\n".join(lines) + "\n}"


def chunk_bytes(ref: ir.Value) -> int:
    strides, _ = ir.MemRefType(ref.type).get_strides_and_offset()
    return 2 * strides[0]


def address(ref: ir.Value, bits: int) -> ir.Value:
    index, integer = ir.IndexType.get(), ir.IntegerType.get_signless(bits)
    element_bytes = mgpu.c(mgpu.bytewidth(ir.MemRefType(ref.type).element_type), index)
    offset = arith.muli(memref.extract_strided_metadata(ref)[1], element_bytes)
    base = memref.extract_aligned_pointer_as_index(ref)
    return arith.index_cast(integer, arith.addi(base, offset))


def elements(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [vector.extract(pair, [], [i]) for pair in x.registers.flat for i in (0, 1)]


def pairs(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in x.registers.flat]


def statement(code: str, inputs: list[ir.Value], constraints: str) -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), inputs, code, constraints, has_side_effects=True)


def matrix_of(
    code: str, inputs: list[ir.Value], constraints: list[str], shape: tuple[int, ...]
) -> mgpu.FragmentedArray:
    """Runs PTX whose outputs are the registers of a float32 matrix."""
    return from_elements(floats_of(code, inputs, constraints, math.prod(shape) // 128), shape)


def floats_of(
    code: str, inputs: list[ir.Value], constraints: list[str], count: int
) -> list[ir.Value]:
    f32 = ir.F32Type.get()
    kind = llvm.StructType.get_literal([f32] * count) if count > 1 else f32
    result = llvm.inline_asm(kind, inputs, code, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(f32, result, [i]) for i in range(count)] if count > 1 else [result]


def from_elements(
    elements: list[ir.Value], shape: tuple[int, ...], is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    """The inverse of `elements`."""
    kind, twos = ir.VectorType.get((2,), elements[0].type), range(0, len(elements), 2)
    return from_pairs(
        [vector.from_elements(kind, elements[i : i + 2]) for i in twos], shape, is_signed
    )


def from_pairs(
    pairs: list[ir.Value], shape: tuple[int, ...], is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    layout, registers = mgpu.WGMMA_LAYOUT, np.empty(len(pairs), object)
    registers[:] = pairs
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)
