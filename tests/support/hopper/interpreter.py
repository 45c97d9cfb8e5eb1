"""Runs the Hopper kernels on the CPU, in JAX's race-detecting interpreter.

The interpreter cannot run PTX or `pl.run_state`, so plain Pallas stands in. That leaves
the kernels' own logic under test: schedules, indices, masks, barriers and arithmetic.
"""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.pallas.mosaic_gpu.interpret import race_detection_state, shared_memory
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends import hopper
from jflash._backends.hopper import forward_producer, wgmma
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import CHUNK, Tile, strips
from jflash._dispatch import autodiff
from jflash._jax import kernel_call
from tests.support.hopper import narrow
from tests.support.interpreting import called_in_place


class Deferred(NamedTuple):
    at_start: Any
    compute: Any
    earlier: Any


def load_matrix(tile):
    chunks = [tile.ref[c % tile.ref.shape[0]] for c in range(tile.chunks)]
    return jnp.concatenate(chunks, 1)[:, : tile.columns]


def store_matrix(tile, x, first_chunk=0):
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % CHUNK)), constant_values=jnp.nan)
    for c in range(x.shape[1] // CHUNK):
        tile.ref[first_chunk + c] = x[:, c * CHUNK : (c + 1) * CHUNK]


def read(operand):
    if not isinstance(operand, Tile):
        return operand
    matrix = load_matrix(operand)
    return matrix.T if operand.transposed else matrix


def start_product(a, b, into=None, widest=None, plus=None):
    def compute():
        product = jnp.dot(read(a), read(b), preferred_element_type=jnp.float32)
        if plus is not None:
            parts = lax.bitcast_convert_type(plus[...], jnp.bfloat16).reshape(-1, 8)
            product += parts.astype(jnp.float32).sum(1)[None]
        return product

    def plus_start(product):
        return product if into is None or isinstance(into, Deferred) else into + product

    earlier = into if isinstance(into, Deferred) else None
    return Deferred(plus_start(compute()), lambda: plus_start(compute()), earlier)


def wait_for_earlier(product):
    if product.earlier is None:
        return product
    done = wait(product.earlier)
    return product._replace(earlier=wgmma.InFlight(done))


def wait(product, pending=0):
    """The tensor cores may read at any time until the wait, so both ends must see the same."""
    if isinstance(product, wgmma.InFlight):  # Already waited for.
        return product.registers
    at_end = product.compute()
    plgpu.commit_smem()
    own = product.at_start / 2 + at_end / 2
    return own if product.earlier is None else wait(product.earlier) + own


def zero_rows(tile, which):
    matrix = load_matrix(tile)
    bit, word = jnp.divmod(jnp.arange(len(matrix), dtype=jnp.uint32), which.shape[0])
    store_matrix(tile, jnp.where((which[...][word] >> bit)[:, None] & 1 == 1, 0, matrix))


def gather(table, row, column):
    return table[...].at[row, column].get(mode="fill", fill_value=0).astype(jnp.int32)


def hide(scores, seen, fill=-jnp.inf):
    masked = [jnp.where(seen >> s & 1 == 1, x, fill) for s, x in enumerate(strips(scores))]
    return jnp.concatenate(masked, 1)


def load_tile(tile, warpgroup, transposed):
    matrix = jnp.concatenate([tile[c] for c in range(tile.shape[0])], 1).astype(jnp.float32)
    return lax.dynamic_slice_in_dim(matrix.T if transposed else matrix, 64 * warpgroup, 64)


def load_diagonals(pairs):
    row, column = jnp.indices((64, pairs.shape[0] // 2 - 64))
    return pairs[...][2 * (column // 2 * 2 - row + 64) + column % 2]


def take_ticket(counter):
    ticket = counter[0]
    counter[0] = ticket + 1
    return ticket


def load_rows(source, rows, column, width):
    found = source[...].at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.dynamic_slice_in_dim(found, column, width, 1)


def store_rows(target, rows, column, x):
    order = jnp.argsort(rows < 0)

    def one(i, _):
        target[rows[order[i]], pl.ds(column, x.shape[1])] = x[order[i]]

    lax.fori_loop(0, (rows >= 0).sum(), one, None)


def zero_rows_between(tile, start, stop):
    matrix = load_matrix(tile)
    row = jnp.arange(len(matrix))[:, None]
    store_matrix(tile, jnp.where((start <= row) & (row < stop), 0, matrix))


def fill(tile, value):
    store_matrix(tile, jnp.full(tile.shape, value, tile.ref.dtype))


def shortened(x):
    return ((lax.bitcast_convert_type(x, jnp.uint32) * 4 + 0x8000) >> 16).astype(jnp.uint16)


def widened(x):
    if x.dtype == jnp.uint16:
        return lax.bitcast_convert_type(x.astype(jnp.uint32) << 14, jnp.float32)
    return x.astype(jnp.float32)


def store(target, x):
    target[...] = x


def store_diagonal_sums(target, x):
    rows = x.reshape(4, 16, -1)
    target[...] = sum(jnp.pad(rows[:, r], ((0, 0), (15 - r, 1 + r))) for r in range(16))


def store_addends(target, x):
    parts = []
    for _ in range(3):
        parts.append((x.view(jnp.int32) & -65536).view(jnp.float32))
        x -= parts[-1]
    rows = jnp.pad(jnp.stack(parts, 1), ((0, 0), (0, 5))).astype(jnp.bfloat16)
    target[...] = lax.bitcast_convert_type(rows.reshape(-1, 2), jnp.float32)


def store_strips(target, x, rows=64):
    x = x.at[rows:].set(jnp.nan)
    target[...] = jnp.stack(strips(x)).reshape(target.shape)


def load_strips(source, rows=64):
    return jnp.concatenate(list(source[...].reshape(-1, 64, 8)), 1).at[rows:].set(jnp.nan)


def accumulate(target, first, x):
    places = first + jnp.arange(x.shape[1] // 8)
    target[...] = target[...].at[places].add(jnp.stack(strips(x)).reshape(-1, 512), mode="drop")


def read_buffer(buffer):
    """[strips, 512] of float32."""
    return lax.bitcast_convert_type(buffer[...].reshape(-1, 512, 2), jnp.float32)


def write_buffer(buffer, x):
    halves = lax.bitcast_convert_type(x, buffer.dtype).ravel()
    filled = jnp.pad(halves, (0, buffer.size - halves.size), constant_values=jnp.nan)
    buffer[...] = filled.reshape(buffer.shape)


def park(buffer, x):
    write_buffer(buffer, jnp.stack(strips(x)))


def plus_parked(buffer, x):
    return x + jnp.concatenate(list(read_buffer(buffer).reshape(-1, 64, 8)), 1)[:, : x.shape[1]]


def send_parked(buffer, target, first, count, adds):
    parked = read_buffer(buffer)

    def one(s, _):
        target[first + s] = parked[s] + jnp.where(adds, target[first + s], 0)

    lax.fori_loop(0, count, one, None)


def take_back(buffer, source, first, count, spare):
    def one(s, taken):
        taken = taken.at[s].set(source[first + s])
        source[first + s] = jnp.full(512, jnp.nan)
        return taken

    write_buffer(
        buffer, lax.fori_loop(0, count, one, jnp.full((buffer.size // 1024, 512), jnp.nan))
    )


def count_up(counter):
    counter[0] += 1


def await_count(counter, least):
    lax.while_loop(lambda count: count < least, lambda _: counter[0], counter[0])


def dequantise(target, source, scale, is_used):
    rows = source.shape[0]
    matrix = load_matrix(source).astype(jnp.float32)
    matrix = matrix if scale is None else matrix * scale[:rows, None]
    store_matrix(target, jnp.where(is_used[:rows, None], matrix, 0).astype(target.ref.dtype))


def take(table, *index):
    """An index out of bounds gives a value that no test would miss."""
    wrong = jnp.nan if table.dtype == jnp.float32 else 0
    return table[...].at[index].get(mode="fill", fill_value=wrong, wrap_negative_indices=False)


def start_gather(tile, pool, tokens, head, column):
    rows, width = tile.ref.shape[1:]
    tokens = jnp.concatenate(tokens)[:rows]
    matrix = jnp.where(tokens[:, None] < 0, 0, take(pool.at[0, :, head], tokens)[:, column:])
    matrix = jnp.pad(matrix, ((0, 0), (0, tile.chunks * width)))
    for c in range(tile.chunks):
        tile.ref[c] = matrix[:, c * width : (c + 1) * width]


def start_read_of_heads(tile, array, batch, tokens, heads, barrier):
    every = jnp.pad(array[batch, :, heads], ((0, tokens.size), (0, 0), (0, 0)))
    rows = lax.dynamic_slice_in_dim(every, tokens.start, tokens.size).reshape(-1, array.shape[3])
    spare = [(0, size - used) for size, used in zip(tile.shape, rows.shape, strict=True)]
    # TMA fills the spare columns with zeros, and leaves the spare rows as they were.
    store_matrix(
        tile,
        jnp.pad(jnp.pad(rows, [(0, 0), spare[1]]), [spare[0], (0, 0)], constant_values=jnp.nan),
    )
    plgpu.commit_smem()
    for _ in range(tile.chunks):
        plgpu.barrier_arrive(barrier)


def fma(a, b, c):
    """The upper and lower twelve bits of two numbers have four exact products."""
    upper = [(x.view(jnp.int32) & -4096).view(jnp.float32) for x in (a, b)]
    lower = a - upper[0], b - upper[1]
    rest = upper[0] * lower[1] + lower[0] * upper[1] + lower[0] * lower[1]
    return upper[0] * upper[1] + c + jnp.where(jnp.isfinite(a), rest, 0)


def run_state(function):
    def run(arrays):
        refs = jax.tree.map(jax.new_ref, arrays)
        function(refs)
        return jax.tree.map(jax.freeze, refs)

    return run


def except_for_clerks(check):
    """Counters order a lone warp's accesses to global memory, which the detector cannot follow."""
    in_global_memory = shared_memory.get_memory_space_idx(plgpu.MemorySpace.GMEM)

    def checked(races, thread, clock, buffer, *rest, **more):
        if not isinstance(thread, shared_memory.Warp) or buffer.memory_space_id != in_global_memory:
            check(races, thread, clock, buffer, *rest, **more)

    return checked


@contextlib.contextmanager
def interpreted():
    stand_ins = {
        "opaque": lambda x: x,
        "pin": lambda x: x,
        # Turns only shape the timing.
        "await_turn": lambda _: None,
        "give_turn": lambda _: None,
        "fence": plgpu.commit_smem,
        "zero_rows": zero_rows,
        "zero_rows_between": zero_rows_between,
        "load_matrix": load_matrix,
        "store_matrix": store_matrix,
        "gather": gather,
        "hide": hide,
        "load_tile": load_tile,
        "load_diagonals": load_diagonals,
        "function": lambda name, *operands: getattr(lax, name)(*operands),
        "fma": fma,
        "load_words": lambda record, count: list(record[:count]),
        "take_ticket": take_ticket,
        "copied": lambda x: x,
        "bitcast": lax.bitcast_convert_type,
        "park": park,
        "plus_parked": plus_parked,
        "send_parked": send_parked,
        "take_back": take_back,
        "count_up": count_up,
        "await_count": await_count,
        "store": store,
        "store_addends": store_addends,
        "store_diagonal_sums": store_diagonal_sums,
        "any_nonzero": lambda values: (values[...] != 0).any(),
        "load_rows": load_rows,
        "store_rows": store_rows,
        "load_strips": load_strips,
        "store_strips": store_strips,
        "fill": fill,
        "shortened": shortened,
        "widened": widened,
        "any_in_warp": jnp.any,
        "accumulate": accumulate,
        "dequantise": dequantise,
        # A value for each thread is an array here.
        "lane": lambda: jnp.arange(32),
        "thread": lambda: jnp.arange(128),
        "from_lane": lambda x, lane: x[lane],
        "take": take,
        "start_gather": start_gather,
        "await_gather": lambda pending: None,
        **narrow.STAND_INS,
        "own_largest": lambda x, start: jnp.maximum(start, x.max(axis=1)),
        "even_and_odd": lambda x: [jnp.repeat(x[:, i::2], 2, axis=1) for i in range(2)],
    }
    assert {*stand_ins, "opaque_zero"} == set(ptx.__all__)
    races = race_detection_state.GPURaceDetectionState
    checks = {x: except_for_clerks(getattr(races, x)) for x in ("check_read", "check_write")}
    with (
        mock.patch.multiple(races, **checks),
        mock.patch.multiple(ptx, **stand_ins),
        mock.patch.multiple(
            wgmma, start=start_product, wait=wait, wait_for_earlier=wait_for_earlier
        ),
        mock.patch.object(pl, "run_state", run_state),
        mock.patch.object(forward_producer, "start_read_of_heads", start_read_of_heads),
        mock.patch.object(hopper, "lowered_once", lambda kernel, *x, device: kernel(*x, device)),
        # The interpreter's callbacks and references cannot pass through the kernels' primitive.
        mock.patch.object(kernel_call._KernelCall, "__call__", called_in_place),
        # Nor can they pass through a `jax.custom_jvp`.
        mock.patch.object(autodiff, "_without_derivative", autodiff._without_derivative.fun),
        mock.patch.object(autodiff, "_read_in_place", autodiff._read_in_place.fun),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
