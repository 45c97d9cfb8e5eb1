"""Operations on a warpgroup's registers."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jflash._backends.mosaic.internals import (
    arith,
    fragmented_array,
    ir,
    llvm,
    math_dialect,
    mgpu,
    plgpu,
    vector,
)
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.tile import MMA, PER_ROW
from jflash._jax.numbers import Numeric

_INSTRUCTIONS = {
    "div": "div.full.f32",  # An exact quotient calls a subroutine, which stalls products in flight.
    "sub": "sub.rn.f32",  # With the rounding named, ptxas fuses no multiplication into it.
}


def pin(x: jax.Array) -> jax.Array:
    """Keeps LLVM from moving the computation of `x` past the instructions that follow.

    Delayed, it would hold its operands in registers for longer, or miss its overlap with a product.
    `lax.optimization_barrier` would take pairs of 16-bit floats apart, and join them again.
    """
    if x.dtype == jnp.float32:
        return asm.through("", x)

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(x.shape, x.dtype))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def one(word: ir.Value) -> ir.Value:
            word = llvm.inline_asm(word.type, [word], "", "=r,0", has_side_effects=True)
            return llvm.bitcast(x.registers.flat[0].type, word)

        return asm.from_pairs(list(map(one, asm.pairs(x))), x.shape, x.is_signed)

    return run(x)


def copied(x: jax.Array) -> jax.Array:
    """A matrix of 16-bit floats in other registers.

    ptxas would drop a plain move and make `x` in those registers. If a product still reads them,
    it would then serialise all products.
    """

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(x.shape, x.dtype))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        zero = _unknown_zero()

        def one(word: ir.Value) -> ir.Value:
            code = "add.s32 $0, $1, $2;"
            word = llvm.inline_asm(word.type, [word, zero], code, "=r,r,r", has_side_effects=True)
            return llvm.bitcast(x.registers.flat[0].type, word)

        return asm.from_pairs(list(map(one, asm.pairs(x))), x.shape)

    return run(x)


def _unknown_zero() -> ir.Value:
    """The block's z coordinate. All grids have one axis, which no compiler knows."""
    return llvm.inline_asm(ir.IntegerType.get_signless(32), [], "mov.u32 $0, %ctaid.z;", "=r")


def opaque(x: jax.Array) -> jax.Array:
    """`_jax.opaque.opaque` for a matrix of 32-bit integers."""
    shape = x.shape

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(shape, x.dtype))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        values = asm.elements(x)
        zero = _unknown_zero()
        return asm.from_elements([arith.ori(each, zero) for each in values], shape, x.is_signed)

    return run(x)


def opaque_zero(counter: Numeric) -> Numeric:
    """0, which for all a compiler knows changes with a loop's `counter`. That must be below 2**30.

    The kernels have no register to spare. LLVM and ptxas spend some to save instructions: they
    hoist addresses out of loops, unroll loops, and keep what two uses share. Adding this zero to a
    value makes them compute it where it is used, and adding it to a bound keeps a loop rolled.
    """
    return counter >> 30


def widened(x: jax.Array) -> jax.Array:
    """`x` as float32, in one instruction an element, where Pallas would take three for two.

    It takes uint16 for what `shortened` made.
    """
    if x.dtype == jnp.float32:
        return x
    shape = x.shape
    code = asm.WIDEN[x.dtype.name].format("$0", "$1", "$2")

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(shape))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = (asm.floats_of(code, [word], ["=f", "=f", "r"], 2) for word in asm.pairs(x))
        return asm.from_elements(list(itertools.chain(*pairs)), shape)

    return run(x)


def shortened(x: jax.Array) -> jax.Array:
    """Float32 in [0, 2) as uint16, with bfloat16's range and two more bits.

    Such numbers begin with two zero bits, and this rounds to the next sixteen.
    """
    code = (
        "{ .reg .b32 a, b; mov.b32 a, $1; mov.b32 b, $2; "
        "mad.lo.u32 a, a, 4, 0x8000; mad.lo.u32 b, b, 4, 0x8000; prmt.b32 $0, a, b, 0x7632; }"
    )

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(x.shape, jnp.uint16))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        word, half = map(ir.IntegerType.get_signless, (32, 16))
        own = asm.elements(x)
        twos = zip(own[::2], own[1::2], strict=True)
        words = (llvm.inline_asm(word, list(each), code, "=r,f,f") for each in twos)
        pairs = [llvm.bitcast(ir.VectorType.get((2,), half), each) for each in words]
        return asm.from_pairs(pairs, x.shape, is_signed=False)

    return run(x)


def even_and_odd(x: jax.Array) -> list[jax.Array]:
    """Two matrices like `x`, with its even and with its odd columns twice each."""
    shape = x.shape

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=[asm.matrix_type(shape)] * 2)
    def run(_: object, x: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        own = asm.elements(x)
        twice = ([each for each in own[i::2] for _ in range(2)] for i in range(2))
        return [asm.from_elements(each, shape) for each in twice]

    return run(x)


def bitcast(x: Numeric, dtype: DTypeLike) -> jax.Array:
    """Between a float32 scalar and an int32. Pallas has no such cast for a lone warp."""
    is_integer = dtype == jnp.int32
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(dtype), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(asm.SCALAR,), return_type=result)
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        kind = ir.IntegerType.get_signless(32) if is_integer else ir.F32Type.get()
        value = llvm.bitcast(kind, x.registers.item())
        return mgpu.FragmentedArray.splat(value, (), is_signed=is_integer or None)

    return run(x)


def any_in_warp(x: jax.Array) -> jax.Array:
    """Whether any of this warp's 16 rows of booleans holds one that is set."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=asm.SCALAR)

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=result)
    def vote(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = functools.reduce(arith.ori, asm.elements(x))
        code = "vote.sync.any.pred $0, $1, -1;"
        found = llvm.inline_asm(own.type, [own], code, "=b,b", has_side_effects=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(x)


def own_largest(x: jax.Array, start: jax.Array) -> jax.Array:
    """For each row, the largest of `start` and of this thread's elements. None may be negative.

    Such floats are ordered as integers are, and Hopper compares three of those in one instruction.
    """
    result = plgpu.ShapeDtypeStruct(start.shape, start.dtype, layout=PER_ROW)

    @plgpu.inline_mgpu(arg_types=(MMA, PER_ROW), return_type=result)
    def run(
        _: object, x: mgpu.FragmentedArray, start: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        own = asm.elements(x)
        registers = start.registers.copy()
        for row, before in enumerate(start.registers.flat):
            values = [each for i, each in enumerate(own) if i // 2 % 2 == row]
            lines = [".reg .b32 most, next; mov.b32 most, $1;"]
            lines += [
                f"mov.b32 next, ${2 + i}; max.s32 most, most, next;" for i in range(len(values))
            ]
            code = asm.block([*lines, "mov.b32 $0, most;"])
            inputs = [vector.extract(before, [], [0]), *values]
            (found,) = asm.floats_of(code, inputs, ["=f"] + ["f"] * len(inputs), 1)
            registers.flat[row] = vector.from_elements(before.type, [found])
        return fragmented_array(registers, start.layout)

    return run(x, start)


def hide(scores: jax.Array, seen: jax.Array, fill: float = -math.inf) -> jax.Array:
    """Sets `scores[row, 8 * s + c]` to `fill` unless `seen[row, c]` has bit s.

    In this order, word by word, ptxas turns seven bits into predicates with one instruction.
    """
    shape = scores.shape
    bits = np.float32(fill).view(np.uint32)

    @plgpu.inline_mgpu(arg_types=(MMA, MMA), return_type=asm.matrix_type(shape))
    def select(
        _: object, x: mgpu.FragmentedArray, seen: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        values = asm.elements(x)
        count = len(values)
        lines = [
            f"and.b32 bit, ${2 * count + word}, {1 << s}; setp.ne.u32 set, bit, 0; "
            f"selp.f32 ${4 * s + word}, ${4 * s + word}, 0f{bits:08X}, set;"
            for word, s in itertools.product(range(4), range(count // 4))
        ]
        code = "{ .reg .b32 bit; .reg .pred set;\n" + "\n".join(lines) + "\n}"
        constraints = ["=f"] * count + [str(i) for i in range(count)] + ["r"] * 4
        return asm.matrix_of(code, values + asm.elements(seen), constraints, shape)

    return select(scores, seen)


def fma(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """a * b + c with one rounding, on float32 matrices or on values for each row."""
    layout = MMA if a.ndim == 2 else PER_ROW
    result = plgpu.ShapeDtypeStruct(a.shape, jnp.dtype("float32"), layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * 3, return_type=result)
    def run(_: object, *operands: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.frompyfunc(llvm.intr_fma, 3, 1)(*(x.registers for x in operands))
        return fragmented_array(registers, operands[0].layout)

    return run(a, b, c)


def function(name: str, *operands: jax.Array) -> jax.Array:
    """A function of float32 matrices to within a few roundings. Pallas's own are far rougher."""
    shape = operands[0].shape

    def instruction(a: ir.Value, b: ir.Value) -> ir.Value:
        return llvm.inline_asm(a.type, [a, b], f"{_INSTRUCTIONS[name]} $0, $1, $2;", "=f,f,f")

    @plgpu.inline_mgpu(arg_types=(MMA,) * len(operands), return_type=asm.matrix_type(shape))
    def run(_: object, *matrices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        in_mlir = "powf" if name == "pow" else name
        one = instruction if name in _INSTRUCTIONS else getattr(math_dialect, in_mlir)
        return asm.from_elements(list(map(one, *map(asm.elements, matrices))), shape)

    return run(*operands)
