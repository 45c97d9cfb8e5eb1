"""Launches kernels: persistent ones whose warpgroups play different roles, and plain grids."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.gpu.buffers import in_own_buffers

_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    # Lane semantics compile sooner than the default, and the kernels run 2 to 3% faster.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


class Role(NamedTuple):
    """`warpgroups` neighbours that call `run`, each with its index among them."""

    run: Callable[[jax.Array], None]
    warpgroups: int
    registers: int


def launch(
    name: str,
    roles: Callable[..., Sequence[Role]],
    inputs: Any,
    outputs: Any,
    shared: Any,
    *,
    updated: Any,
    warpgroups: int,
    blocks: int,
) -> Any:
    """Runs `roles(inputs, outputs, shared, updated)`, which gets these pytrees as references.

    Args:
      name: The kernel's name in profiles.
      roles: Says what each warpgroup does.
      inputs: Arrays to read.
      outputs: The shapes of arrays to write.
      shared: The shared memory and barriers to allocate.
      updated: Arrays to change in place.
      warpgroups: In each block.
      blocks: To launch.

    Returns:
      The outputs, and the updated arrays.
    """
    if jax.tree.leaves(updated):
        inputs, updated = in_own_buffers((inputs, updated))
    trees = (inputs, outputs, shared)
    structure = jax.tree.structure(trees)
    operands, results, scratch = (jax.tree.leaves(tree) for tree in trees)
    at_launch = 512 // warpgroups // 8 * 8

    def play(role: Role, index: jax.Array) -> None:
        grows = role.registers >= at_launch
        if warpgroups > 2:  # Two each have all that a thread can.
            plgpu.set_max_registers(role.registers, action="increase" if grows else "decrease")
        role.run(index)

    def kernel(updated: Any, *refs: Any) -> None:
        cast = roles(*jax.tree.unflatten(structure, refs), updated)
        assert sum(role.warpgroups for role in cast) == warpgroups
        assert sum(role.warpgroups * role.registers for role in cast) <= warpgroups * at_launch
        index = lax.axis_index("warpgroup")
        for role in cast:
            is_mine = (index >= 0) & (index < role.warpgroups)
            lax.cond(is_mine, functools.partial(play, role, index), lambda: None)
            index -= role.warpgroups

    def call(refs: tuple[Any, Any]) -> None:
        destinations, updated = refs
        values = plgpu.kernel(
            functools.partial(kernel, updated),
            out_type=tuple(results),
            scratch_types=scratch,
            grid=(blocks,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            compiler_params=_PARAMS,
            kernel_name=name,
        )(*map(jnp.asarray, operands))
        for destination, value in zip(jax.tree.leaves(destinations), values, strict=True):
            destination[...] = value

    # `jax.new_ref` would be simpler, but leaves an effect that a partitioning rule cannot lower.
    # The zeros are overwritten whole, so XLA never makes them.
    destinations = jax.tree.map(jnp.zeros_like, outputs)
    with jax.enable_x64(False):  # The kernels count in int32, whatever the user's default is.
        return in_own_buffers(pl.run_state(call)((destinations, updated)))


def launch_blocks(
    name: str,
    run: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any,
    shared: Any,
    updated: Any = None,
) -> Any:
    """Like `launch`, with a block of one warpgroup for each place in `grid`.

    It calls `run(place, inputs, outputs, shared, updated)`.
    """

    def roles(*refs: Any) -> list[Role]:
        index = lax.axis_index("block")
        place: list[jax.Array] = []
        for size in map(np.int32, reversed(grid)):
            place.insert(0, lax.rem(index, size))
            index = lax.div(index, size)
        return [Role(lambda _: run(place, *refs), 1, 0)]

    sizes = {"warpgroups": 1, "blocks": math.prod(grid)}
    return launch(name, roles, inputs, outputs, shared, updated=updated, **sizes)
