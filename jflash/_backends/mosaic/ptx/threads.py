"""Values that differ from thread to thread, which Pallas takes for scalars.

Arithmetic on them works as on any scalar, but no branch or barrier may depend on one.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.mosaic.internals import (
    arith,
    fragmented_array,
    ir,
    llvm,
    memref,
    mgpu,
    plgpu,
    vector,
)
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import PER_ROW, Ref, row_numbers
from jflash._jax.numbers import Numeric


def lane() -> jax.Array:
    """Each thread's place in its warp."""
    return _word("mov.u32 $0, %laneid;")


def thread() -> jax.Array:
    """Each thread's place in its warpgroup."""
    return _word("mov.u32 $0, %tid.x; and.b32 $0, $0, 127;")


def from_lane(x: jax.Array, lane: jax.Array) -> jax.Array:
    """One lane's int32, as a true scalar."""
    return _word("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane)


def take(table: Ref, *index: Numeric) -> jax.Array:
    """Each thread's own element of an array in global memory, or one for each row of a matrix."""
    if not any(map(np.ndim, index)):
        return table[index]
    result = plgpu.ShapeDtypeStruct((64,), table.dtype, layout=PER_ROW)
    is_signed = {"i": True, "u": False}.get(table.dtype.kind)

    @plgpu.inline_mgpu(arg_types=(asm.READ_ONLY, *[PER_ROW] * len(index)), return_type=result)
    def load(_: object, table: ir.Value, *index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def one(*registers: ir.Value) -> ir.Value:
            places = (vector.extract(x, [], [0]) for x in registers)
            value = memref.load(table, [arith.index_cast(ir.IndexType.get(), i) for i in places])
            return vector.from_elements(ir.VectorType.get((1,), value.type), [value])

        registers = np.frompyfunc(one, len(index), 1)(*(x.registers for x in index))
        return fragmented_array(registers, index[0].layout, is_signed)

    return load(table, *(x + 0 * row_numbers(0) for x in index))


def _word(code: str, *operands: jax.Array) -> jax.Array:
    result = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(asm.SCALAR,) * len(operands), return_type=result)
    def run(_: object, *scalars: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        inputs = [x.registers.item() for x in scalars]
        constraints = "=r" + ",r" * len(inputs)
        kind = ir.IntegerType.get_signless(32)
        word = llvm.inline_asm(kind, inputs, code, constraints, has_side_effects=bool(inputs))
        return mgpu.FragmentedArray.splat(word, (), is_signed=True)

    return run(*operands)
