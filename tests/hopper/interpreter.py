"""Runs the Hopper kernels on the CPU, in JAX's race-detecting interpreter.

The interpreter cannot run PTX or `pl.run_state`, so plain Pallas stands in. That leaves
the kernels' own logic under test: schedules, indices, masks, barriers and arithmetic.
"""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash import _transforms
from jflash._backends import hopper
from jflash._backends.hopper import ptx
from jflash._backends.hopper.tile import Tile, strips
from tests.gpu import called_in_place, traced_in_place


class Deferred(NamedTuple):
    at_start: Any
    compute: Any


def read(operand):
    if not isinstance(operand, Tile):
        return operand
    matrix = operand._replace(transposed=False).load()
    return matrix.T if operand.transposed else matrix


def mma(a, b, into=None, widest=None):
    def compute():
        product = jnp.dot(read(a), read(b), preferred_element_type=jnp.float32)
        return product if into is None else into + product

    return Deferred(compute(), compute)


def wait(product, pending=0):
    """The tensor cores may read at any time until the wait, so both ends must see the same."""
    if isinstance(product, ptx.InFlight):  # Already waited for.
        return product.registers
    at_end = product.compute()
    plgpu.commit_smem()
    return (product.at_start + at_end) / 2


def zero_rows(tile, which):
    matrix = tile.load()
    bit, word = jnp.divmod(jnp.arange(len(matrix), dtype=jnp.uint32), which.shape[0])
    tile.store(jnp.where((which[...][word] >> bit)[:, None] & 1 == 1, 0, matrix))


def gather(table, row, column):
    return table[...].at[row, column].get(mode="fill", fill_value=0).astype(jnp.int32)


def hide(scores, seen, fill=-jnp.inf):
    masked = [jnp.where(seen >> s & 1 == 1, x, fill) for s, x in enumerate(strips(scores))]
    return jnp.concatenate(masked, 1)


def load_tile(tile, warpgroup, transposed):
    matrix = jnp.concatenate([tile[c] for c in range(tile.shape[0])], 1).astype(jnp.float32)
    return jax.lax.dynamic_slice_in_dim(matrix.T if transposed else matrix, 64 * warpgroup, 64)


def take_ticket(counter, mailbox):
    ticket = counter[0]
    counter[0] = ticket + 1
    return ticket


def store(target, x):
    target[...] = x


def add_to_global(target, x):
    target[...] += jnp.stack(strips(x))


def start_add(source, target):
    target[...] += source[...]


def run_state(function):
    def run(arrays):
        refs = jax.tree.map(jax.new_ref, arrays)
        function(refs)
        return jax.tree.map(jax.freeze, refs)

    return run


@contextlib.contextmanager
def interpreted():
    stand_ins = {
        "mma": mma,
        "wait": wait,
        "pin": lambda x: x,
        # Turns only shape the timing.
        "await_turn": lambda _: None,
        "give_turn": lambda _: None,
        "fence": plgpu.commit_smem,
        "zero_rows": zero_rows,
        "gather": gather,
        "hide": hide,
        "load_tile": load_tile,
        "function": lambda name, *operands: getattr(jax.lax, name)(*operands),
        "take_ticket": take_ticket,
        "start_add": start_add,
        "store": store,
        "add_to_global": add_to_global,
    }
    with (
        mock.patch.multiple(ptx, **stand_ins),
        mock.patch.object(pl, "run_state", run_state),
        mock.patch.object(hopper.Hopper, "_launch", traced_in_place),
        mock.patch.object(hopper, "lowered_once", lambda kernel, *arguments: kernel(*arguments)),
        # The interpreter's callbacks and references cannot pass through the kernels' primitive.
        mock.patch.object(_transforms._Call, "__call__", called_in_place),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
