"""Launches kernels: persistent, warp-specialised ones, and plain grids."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu.buffers import in_own_buffers
from jflash._backends.mosaic import branches
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.tile import Ref
from jflash._jax.numbers import Numeric

InputTree = TypeVar("InputTree")
OutputTree = TypeVar("OutputTree")
SharedTree = TypeVar("SharedTree")
UpdatedTree = TypeVar("UpdatedTree")
#: A function, and how many neighbouring warps or warpgroups call it with their index among them.
_Part: TypeAlias = tuple[Callable[[jax.Array], None], int]

#: A multiprocessor has 65,536 registers: this many for each of a warpgroup's 128 threads.
_REGISTERS = 512
_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    # Lane semantics compile sooner than the default, and the kernels run 2 to 3% faster.
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


class Role(NamedTuple):
    """What some neighbouring warpgroups of a block do.

    Attributes:
      run: Each calls it with its index among them.
      warpgroups: How many they are.
      registers: For each of their threads.
    """

    run: Callable[[jax.Array], None]
    warpgroups: int
    registers: int

    @classmethod
    def of_warps(cls, registers: int, *parts: _Part) -> "Role":
        """One warpgroup whose warps part ways."""
        run = functools.partial(_part_ways, branches.either_in_a_warp, parts)
        return cls(lambda _: plgpu.warp_map(run), 1, registers)


def _part_ways(cond: Callable[..., None], parts: Sequence[_Part], index: jax.Array) -> None:
    """The branches are nested, so that no part holds in registers what a later one needs."""
    if parts:
        (run, count), *later = parts
        cond(index < count, lambda: run(index), lambda: _part_ways(cond, later, index - count))


def launch(
    name: str,
    roles: Callable[[InputTree, OutputTree, SharedTree, UpdatedTree], Sequence[Role]],
    inputs: InputTree,
    outputs: OutputTree,
    shared: SharedTree,
    *,
    updated: UpdatedTree,
    warpgroups: int,
    blocks: int,
) -> tuple[OutputTree, UpdatedTree]:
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
    registers_at_launch = _REGISTERS // warpgroups // 8 * 8

    def play(role: Role, index: jax.Array) -> None:
        grows = role.registers >= registers_at_launch
        if warpgroups > 2:  # With up to two, each starts with as many as a thread can have.
            plgpu.set_max_registers(role.registers, action="increase" if grows else "decrease")
        role.run(index)

    def kernel(updated: UpdatedTree, *refs: Ref) -> None:
        inputs, outputs, shared = jax.tree.unflatten(structure, refs)
        all_roles = roles(inputs, outputs, shared, updated)
        registers = sum(role.warpgroups * role.registers for role in all_roles)
        assert sum(role.warpgroups for role in all_roles) == warpgroups
        assert registers <= warpgroups * registers_at_launch
        parts = [(functools.partial(play, role), role.warpgroups) for role in all_roles]
        _part_ways(branches.either, parts, lax.axis_index("warpgroup"))

    def call(refs: tuple[OutputTree, UpdatedTree]) -> None:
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


def as_constant(table: Numeric) -> Numeric:
    """A table of integers for a kernel to read. If it is static, it may get one more column.

    XLA would not store a constant whose elements are all equal, but launch a kernel to fill it.
    """
    if isinstance(table, np.ndarray) and table.min() == table.max():
        return np.concatenate([table, ~table[..., :1]], -1)
    return table


def launch_grid(
    name: str,
    run: Callable[[list[jax.Array], InputTree, OutputTree, SharedTree, UpdatedTree], None],
    grid: tuple[int, ...],
    *,
    inputs: InputTree,
    outputs: OutputTree,
    shared: SharedTree,
    updated: UpdatedTree,
) -> tuple[OutputTree, UpdatedTree]:
    """Like `launch`, with a block of one warpgroup for each index into `grid`.

    It calls `run(index, inputs, outputs, shared, updated)`.
    """

    def roles(
        inputs: InputTree, outputs: OutputTree, shared: SharedTree, updated: UpdatedTree
    ) -> list[Role]:
        block = lax.axis_index("block")
        index: list[jax.Array] = []
        for size in map(np.int32, reversed(grid)):
            index.insert(0, lax.rem(block, size))
            block = lax.div(block, size)
        return [Role(lambda _: run(index, inputs, outputs, shared, updated), 1, 0)]

    blocks = math.prod(grid)
    return launch(
        name, roles, inputs, outputs, shared, updated=updated, warpgroups=1, blocks=blocks
    )
