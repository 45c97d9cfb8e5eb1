"""The few Hopper instructions that the kernels write as PTX, and why Pallas's own do not do.

`plgpu.wgmma` reads shared memory that was tiled in groups of 8 rows and 64 columns on its way in,
so it needs lengths and head sizes that are multiples of those. `mma` reads `Tile`s, which TMA
fills from any length. It also emits a whole product as one statement, which compiles far sooner.

JAX's interpreter cannot run PTX: the tests replace each public function here by plain Pallas.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector
from jaxlib.mlir.dialects import math as math_dialect

from jflash._backends.hopper.tile import CHUNK, MMA, SWIZZLED, Ref, Tile

_ROW_BYTES = 2 * CHUNK
#: The upper half of a matrix descriptor: the 128-byte swizzle, and the distance between 8 rows.
_DESCRIPTOR_HI = (1 << 30) | (8 * _ROW_BYTES >> 4)
#: Mosaic names one barrier for the block and one for each warpgroup.
_FIRST_FREE_BARRIER = 8
#: JAX 0.12 assumes that inline code writes to its references, and refuses that for an input.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
_SCALAR = plgpu.Layout.WG_SPLAT(())


class InFlight(NamedTuple):
    """A product that the tensor cores are still writing. Only `wait` may read it."""

    registers: jax.Array


def mma(a: Tile | jax.Array, b: Tile, into: jax.Array | None = None, widest: int = 256) -> InFlight:
    """Starts `a @ b`, or `into + a @ b`, in float32.

    `a` has 64 rows. One instruction makes at most `widest` columns, a multiple of 64.
    """
    depth, n = b.shape
    assert (a.shape, depth % 16, n % 8) == ((64, depth), 0, 0), (a.shape, b.shape)
    kind = {"bfloat16": "bf16", "float16": "f16"}[b.ref.dtype.name]
    operands: list[Any] = [a.ref if isinstance(a, Tile) else a, b.ref]
    types: list[Any] = [plgpu.RefType(SWIZZLED) if isinstance(a, Tile) else MMA]
    types.append(plgpu.RefType(SWIZZLED))
    if into is not None:
        operands.append(into)
        types.append(MMA)
    # The lowering outlives this trace, so it may keep no tracer.
    a_transposed = a.transposed if isinstance(a, Tile) else None
    b_transposed = b.transposed

    @plgpu.inline_mgpu(arg_types=types, return_type=_product_type((64, n)))
    def issue(_: Any, a: Any, b: Any, into: Any = None) -> mgpu.FragmentedArray:
        inputs = [] if into is None else _elements(into)
        constraints = ["=f"] * (n // 2) + [str(i) for i in range(len(inputs))]

        def operand(value: ir.Value) -> str:
            inputs.append(value)
            constraints.append("r")
            return f"${len(constraints) - 1}"

        b_lo, b_offsets = _descriptor(b, depth, along_rows=not b_transposed)
        b_name = operand(b_lo)
        if a_transposed is None:
            a_names = [operand(pair) for pair in _pairs(a)]
            flags = f"{int(not b_transposed)}"
        else:
            a_lo, a_offsets = _descriptor(a, depth, along_rows=a_transposed)
            a_name = operand(a_lo)
            flags = f"{int(a_transposed)}, {int(not b_transposed)}"

        lines = [".reg .b32 lo;", ".reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for step, start in itertools.product(range(depth // 16), range(0, n, widest)):
            columns = min(widest, n - start)
            skipped = start * _ROW_BYTES if b_transposed else start // CHUNK * _chunk_bytes(b)
            lines.append(_advance("b", b_name, b_offsets[step] + skipped))
            if a_transposed is not None:
                lines.append(_advance("a", a_name, a_offsets[step]))
            lhs = _braces(a_names[4 * step : 4 * step + 4]) if a_transposed is None else "a"
            result = _braces([f"${i}" for i in range(start // 2, (start + columns) // 2)])
            accumulate = int(step > 0 or into is not None)
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
                f"{result}, {lhs}, b, {accumulate}, 1, 1, {flags};"
            )
        lines.append("wgmma.commit_group.sync.aligned;")
        return _matrix_asm("{\n" + "\n".join(lines) + "\n}", inputs, constraints, (64, n))

    return InFlight(issue(*operands))


def wait(product: InFlight, pending: int = 0) -> jax.Array:
    """The value of a product. The `pending` products that were started after it run on."""
    return _through(f"wgmma.wait_group.sync.aligned {pending};", product.registers)


def pin(x: jax.Array) -> jax.Array:
    """Keeps LLVM from moving the computation of float32 `x` past the instructions that follow."""
    return _through("", x)


def fence() -> None:
    """`plgpu.commit_smem` without its barrier, for stores that an arrival will publish."""
    plgpu.inline_mgpu()(lambda _: _statement("fence.proxy.async.shared::cta;", [], ""))()


def await_turn(warpgroup: jax.Array) -> None:
    """Waits until another warpgroup calls `give_turn` with this one's index."""
    _named_barrier("sync", warpgroup)


def give_turn(warpgroup: jax.Array) -> None:
    _named_barrier("arrive", warpgroup)


def zero_rows(tile: Tile, which: Ref) -> None:
    """Zeroes the rows of `tile` whose bits are set, with hardly any registers.

    `which` is in global memory. Of its n words, row r has bit r // n of word r % n.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), _READ_ONLY))
    def clear(_: Any, ref: ir.Value, which: ir.Value) -> None:
        chunks, rows, _ = ir.MemRefType(ref.type).shape
        stores = "".join(
            f"@set st.shared.v4.b32 [at + {chunk * _chunk_bytes(ref)}], {{0, 0, 0, 0}};"
            for chunk in range(chunks)
        )
        words = rows // 32
        # The swizzle moves bytes only within a row. A thread clears 16 bytes of every 16th row.
        code = f"""{{
            .reg .b32 at, row, bits, bit; .reg .b64 word; .reg .pred set, more;
            mov.u32 at, %tid.x; and.b32 at, at, 127; shr.u32 row, at, 3; mad.lo.s32 at, at, 16, $0;
            rem.u32 bit, row, {words}; mad.wide.u32 word, bit, 4, $1; ld.u32 bits, [word];
            div.u32 bit, row, {words}; shr.u32 bits, bits, bit;
            AGAIN: and.b32 bit, bits, 1; setp.ne.u32 set, bit, 0; {stores}
            add.s32 at, at, {16 * _ROW_BYTES}; shr.u32 bits, bits, {16 // words};
            setp.ne.u32 more, bits, 0; @more bra AGAIN; }}"""
        _statement(code, [_address(ref, 32), _address(which, 64)], "r,l")

    clear(tile.ref, which)


def gather(table: Ref, row: jax.Array, column: jax.Array) -> jax.Array:
    """`table[row, column]` as int32, for unsigned integers in global memory.

    Pallas gathers only through TMA, and only on later GPUs.
    """
    result = plgpu.ShapeDtypeStruct(row.shape, jnp.int32, layout=MMA)

    @plgpu.inline_mgpu(arg_types=(_READ_ONLY, MMA, MMA), return_type=result)
    def load(_: Any, table: ir.Value, *indices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def one(*index: ir.Value) -> ir.Value:
            value = memref.load(table, [arith.index_cast(ir.IndexType.get(), i) for i in index])
            return arith.extui(ir.IntegerType.get_signless(32), value)

        values = list(map(one, *map(_elements, indices)))
        return _matrix(values, result.shape, is_signed=True)

    return load(table, row, column)


def hide(scores: jax.Array, seen: jax.Array, fill: float = -math.inf) -> jax.Array:
    """Sets `scores[row, 8 * s + c]` to `fill` unless `seen[row, c]` has bit s.

    In this order, word by word, ptxas turns seven bits into predicates with one instruction.
    """
    shape, bits = scores.shape, np.float32(fill).view(np.uint32)

    @plgpu.inline_mgpu(arg_types=(MMA, MMA), return_type=_product_type(shape))
    def select(_: Any, x: mgpu.FragmentedArray, seen: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        values = _elements(x)
        count = len(values)
        lines = [
            f"and.b32 bit, ${2 * count + word}, {1 << s}; setp.ne.u32 set, bit, 0; "
            f"selp.f32 ${4 * s + word}, ${4 * s + word}, 0f{bits:08X}, set;"
            for word, s in itertools.product(range(4), range(count // 4))
        ]
        code = "{ .reg .b32 bit; .reg .pred set;\n" + "\n".join(lines) + "\n}"
        constraints = ["=f"] * count + [str(i) for i in range(count)] + ["r"] * 4
        return _matrix_asm(code, values + _elements(seen), constraints, shape)

    return select(scores, seen)


def load_tile(tile: Ref, warpgroup: jax.Array | int, transposed: bool) -> jax.Array:
    """A warpgroup's 64 rows of a tile in shared memory, or of its transpose, as float32.

    `tile` is swizzled chunks of 128 bytes, [chunks, rows, columns]. Pallas cannot transpose those.
    """
    (chunks, rows, chunk), is_wide = tile.shape, tile.dtype.itemsize == 4
    kind, stride = tile.dtype.name, rows * _ROW_BYTES
    shape = (64, rows if transposed else chunks * chunk)

    def first_piece(warpgroup: Any, warp: Any, lane: Any) -> Any:
        """Where a thread's first load starts, in bytes."""
        match is_wide, transposed:
            case False, False:
                row, unit, rest = 64 * warpgroup + 16 * warp + lane % 16, lane // 16, 0
            case False, True:
                row, unit, rest = lane // 16 * 8 + lane % 8, 2 * warp + lane // 8 % 2, 0
            case True, False:
                row, unit, rest = (
                    64 * warpgroup + 16 * warp + lane // 4,
                    lane % 4 // 2,
                    lane % 2 * 8,
                )
            case True, True:
                row, unit, rest = lane % 4 * 2, warp % 2 * 4 + lane // 16, lane // 4 % 4 * 4
        if transposed:
            rest += (2 * warpgroup + warp // 2 if is_wide else warpgroup) * stride
        return row * _ROW_BYTES + (unit ^ (row % 8)) * 16 + rest

    def pieces() -> Iterator[tuple[int, int]]:
        """For each load: which bits of the first one's address to flip, and what to add."""
        for strip, half in itertools.product(range(shape[1] // 8), range(2)):
            if not is_wide and (strip % 2, half) == (0, 0):
                yield (0, strip * 1024) if transposed else (strip % 8 * 16, strip // 8 * stride)
            elif is_wide and transposed:
                yield from ((32 * half + 16 * i, strip * 1024 + i * _ROW_BYTES) for i in range(2))
            elif is_wide:
                yield strip % 4 * 32, strip // 4 * stride + half * 1024

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(SWIZZLED), _SCALAR), return_type=_product_type(shape)
    )
    def load(_: Any, tile: ir.Value, warpgroup: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def number(value: ir.Value) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        thread = number(mgpu.thread_idx()) % 128
        first = first_piece(number(warpgroup.registers.item()), thread // 32, thread % 32)
        start, values = number(_address(tile, 32)) + first, []
        count = 8 if not is_wide else 1 if transposed else 2
        results = _braces([f"${i}" for i in range(count)])
        code = f"ld.shared{'.v2' * (count == 2)}.f32 {results}, [${count} + OFFSET];"
        if not is_wide:
            widen = {
                "bfloat16": "shl.b32 $A, R, 16; and.b32 $B, R, 0xFFFF0000;",
                "float16": "mov.b32 {a, b}, R; cvt.f32.f16 $A, a; cvt.f32.f16 $B, b;",
            }[kind]
            code = (
                "{ .reg .b32 r<4>; .reg .b16 a, b; ldmatrix.sync.aligned.m8n8.x4"
                f"{'.trans' * transposed}.shared.b16 {{r0, r1, r2, r3}}, [$8 + OFFSET];"
            )
            for i in range(4):
                code += (
                    widen.replace("A", f"{2 * i}")
                    .replace("B", f"{2 * i + 1}")
                    .replace("R", f"r{i}")
                )
            code += "}"
        for flipped, offset in pieces():
            address = (start ^ flipped).registers.item()
            text = code.replace("OFFSET", str(offset))
            values += _floats_asm(text, [address], ["=f"] * count + ["r"], count)
        return _matrix(values, shape)

    return load(tile, jnp.asarray(warpgroup, jnp.int32))


def function(name: str, *operands: jax.Array) -> jax.Array:
    """A function of float32 matrices to within a few roundings. Pallas's own are far rougher."""
    shape = operands[0].shape

    def divide(a: ir.Value, b: ir.Value) -> ir.Value:
        # An exact quotient calls a subroutine, which would stall the products in flight.
        return llvm.inline_asm(a.type, [a, b], "div.full.f32 $0, $1, $2;", "=f,f,f")

    @plgpu.inline_mgpu(arg_types=(MMA,) * len(operands), return_type=_product_type(shape))
    def run(_: Any, *matrices: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        one = divide if name == "div" else getattr(math_dialect, "powf" if name == "pow" else name)
        return _matrix(list(map(one, *map(_elements, matrices))), shape)

    return run(*operands)


def take_ticket(counter: Ref, mailbox: Ref) -> jax.Array:
    """Increments a global `counter` once for the warpgroup, and returns its old value.

    Pallas's atomics return nothing. `mailbox` is an int32 in shared memory to pass the value on.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: Any, counter: ir.Value, mailbox: ir.Value) -> None:
        code = """{
            .reg .b32 ticket; .reg .pred leader;
            mov.u32 ticket, %tid.x; and.b32 ticket, ticket, 127; setp.eq.u32 leader, ticket, 0;
            @leader atom.relaxed.gpu.add.u32 ticket, [$0], 1;
            @leader st.shared.u32 [$1], ticket; }"""
        _statement(code, [_address(counter, 64), _address(mailbox, 32)], "l,r")
        mgpu.warpgroup_barrier()

    increment(counter, mailbox)
    return mailbox[0]


def start_add(source: Ref, target: Ref) -> None:
    """Starts to add contiguous float32 from shared to global memory, atomically.

    `plgpu.wait_smem_to_gmem` waits for it. Pallas's own adding copy would move 32 bytes at a time.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def add(_: Any, source: ir.Value, target: ir.Value) -> None:
        size = 4 * math.prod(ir.MemRefType(source.type).shape)
        code = f"""{{
            .reg .b32 thread; .reg .pred leader;
            mov.u32 thread, %tid.x; and.b32 thread, thread, 127; setp.eq.u32 leader, thread, 0;
            @leader cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], {size};
            cp.async.bulk.commit_group; }}"""
        _statement(code, [_address(target, 64), _address(source, 32)], "l,r")

    add(source, target)


def store(target: Ref, x: jax.Array) -> None:
    """Writes `x`, [64, n], to global memory.

    JAX 0.12 refuses an assignment of 16-bit values, as each instruction fills half of a sector.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MMA))
    def write(_: Any, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        x.store_untiled(target, optimized=False)

    write(target, x)


def add_to_global(target: Ref, x: jax.Array) -> None:
    """Atomically adds float32 `x`, [64, n], to `target`, which is in strips: [n / 8, 64, 8].

    `plgpu.atomic_add` would take an instruction for each element, and half of each sector.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MMA))
    def add(_: Any, target: ir.Value, x: mgpu.FragmentedArray) -> None:
        values = _elements(x)
        lines = [
            ".reg .b32 lane, warp; .reg .b64 at;",
            "mov.u32 warp, %tid.x; and.b32 lane, warp, 31; and.b32 warp, warp, 96;",
            "mad.lo.u32 lane, warp, 2, lane; mad.wide.u32 at, lane, 8, $0;",
        ]
        for pair in range(len(values) // 2):
            at = f"[at + {pair // 2 * 2048 + pair % 2 * 256}]"
            lines.append(f"red.global.add.v2.f32 {at}, {{${2 * pair + 1}, ${2 * pair + 2}}};")
        code = "{\n" + "\n".join(lines) + "\n}"
        _statement(code, [_address(target, 64), *values], "l" + ",f" * len(values))

    add(target, x)


def _through(code: str, x: jax.Array) -> jax.Array:
    """Runs PTX that, for all LLVM knows, changes `x` in place."""
    shape = x.shape

    @plgpu.inline_mgpu(arg_types=(MMA,), return_type=_product_type(shape))
    def run(_: Any, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        inputs = _elements(registers)
        constraints = ["=f"] * len(inputs) + [str(i) for i in range(len(inputs))]
        return _matrix_asm(code, inputs, constraints, shape)

    return run(x)


def _named_barrier(action: str, warpgroup: jax.Array) -> None:
    @plgpu.inline_mgpu(arg_types=(_SCALAR,))
    def meet(_: Any, name: mgpu.FragmentedArray) -> None:
        _statement(f"bar.{action} $0, 256;", [name.registers.item()], "r")

    meet(warpgroup + _FIRST_FREE_BARRIER)


def _product_type(shape: tuple[int, ...]) -> Any:
    return plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=MMA)


def _braces(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def _advance(descriptor: str, base: str, offset: int) -> str:
    return f"add.s32 lo, {base}, {offset >> 4}; mov.b64 {descriptor}, {{lo, {_DESCRIPTOR_HI}}};"


def _chunk_bytes(ref: ir.Value) -> int:
    strides, _ = ir.MemRefType(ref.type).get_strides_and_offset()
    return 2 * strides[0]


def _descriptor(ref: ir.Value, depth: int, along_rows: bool) -> tuple[ir.Value, list[int]]:
    """The lower half of a tile's descriptor, and the byte offset of each 16 of `depth`."""
    i32, chunk = ir.IntegerType.get_signless(32), _chunk_bytes(ref)
    address = arith.shrui(arith.andi(_address(ref, 32), mgpu.c(0x3FFFF, i32)), mgpu.c(4, i32))
    if along_rows:
        offsets = [k * _ROW_BYTES for k in range(0, depth, 16)]
        return arith.addi(address, mgpu.c((chunk >> 4) << 16, i32)), offsets
    return address, [k // CHUNK * chunk + k % CHUNK * 2 for k in range(0, depth, 16)]


def _address(ref: ir.Value, bits: int) -> ir.Value:
    index, integer = ir.IndexType.get(), ir.IntegerType.get_signless(bits)
    element_bytes = mgpu.c(mgpu.bytewidth(ir.MemRefType(ref.type).element_type), index)
    offset = arith.muli(memref.extract_strided_metadata(ref)[1], element_bytes)
    base = memref.extract_aligned_pointer_as_index(ref)
    return arith.index_cast(integer, arith.addi(base, offset))


def _elements(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [vector.extract(pair, [], [i]) for pair in x.registers.flat for i in (0, 1)]


def _pairs(x: mgpu.FragmentedArray) -> list[ir.Value]:
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in x.registers.flat]


def _statement(code: str, inputs: list[ir.Value], constraints: str) -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), inputs, code, constraints, has_side_effects=True)


def _matrix_asm(
    code: str, inputs: list[ir.Value], constraints: list[str], shape: tuple[int, ...]
) -> mgpu.FragmentedArray:
    """Runs PTX whose outputs are the registers of a float32 matrix."""
    return _matrix(_floats_asm(code, inputs, constraints, math.prod(shape) // 128), shape)


def _floats_asm(
    code: str, inputs: list[ir.Value], constraints: list[str], count: int
) -> list[ir.Value]:
    f32 = ir.F32Type.get()
    kind = llvm.StructType.get_literal([f32] * count) if count > 1 else f32
    result = llvm.inline_asm(kind, inputs, code, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(f32, result, [i]) for i in range(count)] if count > 1 else [result]


def _matrix(
    elements: list[ir.Value], shape: tuple[int, ...], is_signed: bool | None = None
) -> mgpu.FragmentedArray:
    """The inverse of `_elements`."""
    pair, pairs = ir.VectorType.get((2,), elements[0].type), np.empty(len(elements) // 2, object)
    for i in range(len(pairs)):
        pairs[i] = vector.from_elements(pair, elements[2 * i : 2 * i + 2])
    layout = mgpu.WGMMA_LAYOUT
    registers = pairs.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)
