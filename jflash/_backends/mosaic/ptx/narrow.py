"""Products for a few queries, in which each warp works alone on 16 keys of a tile.

`wgmma` needs 64 rows, and decoding has about four queries. Here the keys are the rows, and 8 or 16
queries the columns, of `mma.sync`. So a warpgroup's scores are a [64, queries] matrix. Its *sums*
are each warp's own P @ V, transposed: a block of `queries` columns for each 16 of the values', in
which the warp's 16 rows stand for those.

Both operands pass through registers, so 8-bit numbers are widened on the way. A thread then gets
four neighbouring numbers where it would get two, which permutes each 16 columns of the keys and
values. `load_queries` and `store_transposed` make up for that.
"""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp

from jflash._backends.mosaic.internals import ir, llvm, mgpu, plgpu, vector
from jflash._backends.mosaic.ptx import asm
from jflash._backends.mosaic.ptx.dequantise import AS_FLOAT16, WIDENING
from jflash._backends.mosaic.tile import MMA, PER_ROW, SWIZZLED, Ref, Tile
from jflash._jax.numbers import Numeric, round_up

_KINDS = {"bfloat16": "bf16", "float16": "f16"}
_LANE = ".reg .b32 lane; mov.u32 lane, %laneid;"


def load_queries(source: Ref, rows: jax.Array, for_8_bits: bool) -> jax.Array:
    """`source[rows]`, filled up to a multiple of 16 columns. A negative row gives zeros."""
    size = source.shape[1]
    shape = 64, round_up(size, 16)
    strides = (8, 4) if for_8_bits else (4, 16)  # In bytes: between threads, and between strips.

    @plgpu.inline_mgpu(
        arg_types=(asm.READ_ONLY, PER_ROW), return_type=asm.matrix_type(shape, source.dtype)
    )
    def load(_: object, source: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pair = ir.VectorType.get((2,), ir.MemRefType(source.type).element_type)
        word = ir.IntegerType.get_signless(32)
        own = [vector.extract(x, [], [0]) for x in rows.registers.flat]

        def one(strip: int, row: ir.Value) -> ir.Value:
            """Without side effects, so that a word that no product needs is not loaded."""
            lines = [
                f"{_LANE} .reg .b64 at; .reg .pred is; and.b32 lane, lane, 3; mov.b32 $0, 0;",
                f"mad.wide.u32 at, lane, {strides[0]}, $1; mad.wide.s32 at, $2, {2 * size}, at;",
                f"setp.ge.s32 is, $2, 0;"
                f"@is ld.global.b32 $0, [at + {strip // 2 * 32 + strip % 2 * strides[1]}];"
                * (8 * strip < size),
            ]
            found = llvm.inline_asm(
                word, [asm.address(source, 64), row], asm.block(lines), "=&r,l,r"
            )
            return llvm.bitcast(pair, found)

        return asm.from_pairs([one(s, row) for s in range(shape[1] // 8) for row in own], shape)

    return load(source, rows)


def narrow_scores(keys: Tile, queries: jax.Array, count: int) -> jax.Array:
    """The 64 `keys` times the first `count` rows that each warp has of `queries`, transposed."""
    kind = _KINDS[queries.dtype.name]
    steps = queries.shape[1] // 16
    strips = count // 8
    stored = keys.ref.dtype

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(SWIZZLED), MMA), return_type=asm.matrix_type((64, count))
    )
    def run(_: object, ref: ir.Value, queries: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        words = asm.pairs(queries)
        inputs = [asm.address(ref, 32)]
        results = 4 * strips
        # Two sums, as each product would wait for the last.
        lines = [f".reg .f32 s<{2 * results}>;", *_rows_of_a_warp(f"${results}")]
        lines += [f"mov.b32 s{i}, 0;" for i in range(2 * results)]
        for step, left in enumerate(_fragments(ref, stored, steps, kind, transposed=False)):
            lines += left
            for n in range(strips):
                inputs += [words[4 * step + n], words[4 * step + 2 + n]]
                right = [f"${results + len(inputs) - i}" for i in (2, 1)]
                first = step % 2 * results + 4 * n
                lines.append(_mma(kind, [f"s{first + i}" for i in range(4)], right))
        lines += [f"add.f32 ${i}, s{i}, s{results + i};" for i in range(results)]
        constraints = ["=f"] * results + ["r"] * len(inputs)
        return asm.matrix_of(asm.block(lines), inputs, constraints, (64, count))

    return run(keys.ref, queries)


def narrow_sums(
    values: Tile, weights: jax.Array, sums: jax.Array, start: Numeric, stop: Numeric
) -> jax.Array:
    """`sums` plus those of 64 `values`, of which all but the rows from `start` to `stop` are 0."""
    kind = _KINDS[weights.dtype.name]
    strips = weights.shape[1] // 8
    shape = sums.shape
    blocks = shape[1] // weights.shape[1]
    stored = values.ref.dtype

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(SWIZZLED), MMA, MMA, asm.SCALAR, asm.SCALAR),
        return_type=asm.matrix_type(shape),
    )
    def run(_: object, ref: ir.Value, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        weights, sums, start, stop = arrays
        tied = asm.elements(sums)
        words = [asm.address(ref, 32), start.registers.item(), stop.registers.item()]
        words += asm.pairs(weights)
        at, lo, hi, *pairs = (f"${2 * len(tied) + i}" for i in range(len(words)))
        lines = [*_rows_of_a_warp(at), *_masks_of_keys(lo, hi), f".reg .b32 p<{len(pairs)}>;"]
        for i, pair in enumerate(pairs):
            lines.append(f"movmatrix.sync.aligned.m8n8.trans.b16 p{i}, {pair};")
        for block, left in enumerate(_fragments(ref, stored, blocks, kind, transposed=True)):
            lines += left
            for n in range(strips):
                result = [f"${4 * (block * strips + n) + i}" for i in range(4)]
                lines.append(_mma(kind, result, [f"p{2 * n}", f"p{2 * n + 1}"]))
        constraints = ["=f"] * len(tied) + [str(i) for i in range(len(tied))] + ["r"] * len(words)
        return asm.matrix_of(asm.block(lines), tied + words, constraints, shape)

    return run(values.ref, weights, sums, *(jnp.asarray(x, jnp.int32) for x in (start, stop)))


def over_keys(operation: Literal["max", "add"], x: jax.Array) -> jax.Array:
    """Replaces each element by the maximum or the sum of its column, within each warp."""
    shape = x.shape
    swaps = (f"shfl.sync.bfly.b32 y, $0, {lanes}, 31, -1;" for lanes in (4, 8, 16))
    lines = [f".reg .f32 y; {operation}.f32 $0, $1, $2;"]
    lines += [f"{swap} {operation}.f32 $0, $0, y;" for swap in swaps]

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=asm.matrix_type(shape))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = asm.elements(x)
        found: list[ir.Value] = []
        for first in range(0, len(own), 4):
            columns = ([own[first + i], own[first + i + 2]] for i in range(2))
            found += 2 * [asm.floats_of(asm.block(lines), c, ["=f,f,f"], 1)[0] for c in columns]
        return asm.from_elements(found, shape)

    return run(x)


def rows_as_columns(x: jax.Array, count: int) -> jax.Array:
    """A [64, count] matrix whose column c has the value of each warp's row c."""

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=asm.matrix_type((64, count)))
    def run(_: object, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        code = f"""{{ {_LANE} and.b32 lane, lane, 3; shl.b32 lane, lane, 3;
            shfl.sync.idx.b32 $0, $2, lane, 31, -1; add.s32 lane, lane, 4;
            shfl.sync.idx.b32 $1, $2, lane, 31, -1; }}"""
        halves = [vector.extract(each, [], [0]) for each in x.registers.flat][: count // 8]
        found = (2 * asm.floats_of(code, [half], ["=&f,=&f,f"], 2) for half in halves)
        return asm.from_elements(list(itertools.chain(*found)), (64, count))

    return run(x)


def store_transposed(
    target: Ref, first: Numeric, stride: int, x: jax.Array, queries: int, from_8_bits: bool
) -> None:
    """Writes sums to a flat array in shared memory.

    Those of warp w for query c become a run that starts at first + (w * queries + c) * stride.
    """
    along_rows, between_halves = (8, 4) if from_8_bits else (4, 32)  # In bytes.

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), asm.SCALAR, MMA))
    def write(
        _: object, target: ir.Value, first: mgpu.FragmentedArray, x: mgpu.FragmentedArray
    ) -> None:
        own = asm.elements(x)
        lines = [
            f"{asm.THREAD} .reg .b32 at, part; mad.lo.u32 at, $1, 4, $0;",
            f"shr.u32 part, thread, 5; mad.lo.u32 at, part, {4 * queries * stride}, at;",
            f"and.b32 part, thread, 3; mad.lo.u32 at, part, {8 * stride}, at;",
            f"bfe.u32 part, thread, 2, 3; mad.lo.u32 at, part, {along_rows}, at;",
        ]
        for i in range(len(own)):
            block, strip = divmod(i // 4, queries // 8)
            offset = 4 * (8 * strip + i % 2) * stride + 64 * block + i // 2 % 2 * between_halves
            lines.append(f"st.shared.f32 [at + {offset}], ${2 + i};")
        operands = [asm.address(target, 32), first.registers.item(), *own]
        asm.statement(asm.block(lines), operands, "r,r" + ",f" * len(own))

    write(target, jnp.asarray(first, jnp.int32), x)


def _mma(kind: str, result: list[str], right: list[str]) -> str:
    """Adds the product of `a0` to `a3` and two more words to `result`."""
    sums = asm.braces(result)
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    return f"{name} {sums}, {{a0, a1, a2, a3}}, {asm.braces(right)}, {sums};"


def _rows_of_a_warp(start: str) -> list[str]:
    return [*asm.matrix_addresses(start), WIDENING, ".reg .b32 a<4>, r<4>;"]


def _masks_of_keys(start: str, stop: str) -> list[str]:
    """Sets `keep0` and `keep1`, for a transposed load's words of a warp's two halves."""
    lines = [
        ".reg .b32 key, next, keep<2>; .reg .pred is;",
        "bfe.u32 key, thread, 5, 2; and.b32 next, thread, 3; mad.lo.u32 key, key, 8, next;",
    ]
    for half in range(2):
        lines.append(f"mov.b32 keep{half}, 0;")
        for i in range(2):
            lines += [
                f"mad.lo.s32 next, key, 2, {8 * half + i}; setp.ge.s32 is, next, {start};",
                f"setp.lt.and.s32 is, next, {stop}, is;",
                f"@is or.b32 keep{half}, keep{half}, {0xFFFF << 16 * i};",
            ]
    return lines


def _fragments(
    ref: ir.Value, stored: jnp.dtype, count: int, kind: str, transposed: bool
) -> list[list[str]]:
    """For each 16 columns of a warp's rows, the code that puts them into `a0` to `a3`."""

    def load(i: int) -> list[str]:
        at = f"at{i % 4} + {i // 4 * asm.chunk_bytes(ref)}"
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
        kept = [f"and.b32 r{j}, r{j}, keep{j % 2};" for j in range(4)] * transposed
        return [f"{name} {{r0, r1, r2, r3}}, [{at}];", *kept]

    def widened(word: str, low: str, high: str) -> list[str]:
        # A transposed word has two columns of one key, and then the same of the next.
        lines = [f"prmt.b32 {word}, {word}, 0, 0x3120;"] * transposed
        lines.append(AS_FLOAT16[stored.name].format(word))
        for name, pair in ((low, "h0"), (high, "h1")):
            narrowed = f"cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 {name}, y, x;"
            lines.append(
                f"mov.b32 {name}, {pair};"
                if kind == "f16"
                else f"mov.b32 {{a, b}}, {pair}; {narrowed}"
            )
        return lines

    def of_16_bits(i: int) -> list[str]:
        order = (0, 2, 1, 3) if transposed else range(4)
        return [*load(i), *(f"mov.b32 a{j}, r{k};" for j, k in enumerate(order))]

    def of_8_bits(i: int) -> list[str]:
        targets = (("a0", "a1"), ("a2", "a3")) if transposed else (("a0", "a2"), ("a1", "a3"))
        lines = [] if i % 2 else load(i // 2)
        for j, (low, high) in enumerate(targets):
            lines += widened(f"r{i % 2 * 2 + j}", low, high)
        return lines

    return list(map(of_8_bits if stored.itemsize == 1 else of_16_bits, range(count)))
