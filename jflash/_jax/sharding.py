"""Runs a kernel on each device's share of its work, by `jax.shard_map`.

Where a function takes `types`, they are those of the kernel's operands, as `jax.typeof` gives them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh

from jflash._jax import internals
from jflash._jax.named import Arrays, Axes, NamedKernel
from jflash._jax.plan import OperandSharding, plan


def with_batch_axes(tree: Any, rank: int) -> Any:
    """Gives `rank` batch axes to each array of a pytree that has an `axes` method."""

    def arranged(x: Any, axes: str) -> jax.Array:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        ndim = rank + len(axes.split())
        return x.reshape(((1,) * ndim + x.shape)[x.ndim :])

    return jax.tree.map(arranged, tree, tree.axes())


def fold(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Makes one axis of the batch axes. It has size 1 if they all do."""
    own, rest = x.shape[: len(batch)], x.shape[len(batch) :]
    if math.prod(own) == 1:
        return x.reshape(1, *rest)
    return jnp.broadcast_to(x, batch + rest).reshape(math.prod(batch), *rest)


def repeated_like(x: jax.Array, other: jax.Array, axis: int) -> jax.Array:
    """With a new first axis like one of `other`, and as sharded as the rest of `x` allows."""
    shape = other.shape[axis], *x.shape
    sharding, own = jax.typeof(other).sharding, tuple(jax.typeof(x).sharding.spec)
    wanted = jax.tree.leaves(tuple(sharding.spec)[axis])
    if not (names := tuple(name for name in wanted if name not in jax.tree.leaves(own))):
        return jnp.broadcast_to(x, shape)
    spec = PartitionSpec(names, *own)
    return jnp.broadcast_to(x, shape, out_sharding=NamedSharding(sharding.mesh, spec))


def mesh_of(types: Sequence[internals.ShapedArray]) -> Any:
    meshes = [x.sharding.mesh for x in types]
    return next((each for each in meshes if not each.empty), meshes[0])


def result_types(kernel: NamedKernel, types: Any) -> list[Any]:
    """Inside `jax.shard_map`, they vary as the first operand does."""
    mesh = mesh_of(types)

    def result(like: jax.ShapeDtypeStruct, axes: Axes | int) -> Any:
        sharding = NamedSharding(mesh, _explicit_spec(kernel, types, axes))
        return types[0].update(
            shape=like.shape, dtype=like.dtype, weak_type=False, sharding=sharding
        )

    return list(map(result, kernel.results(types), kernel.outputs))


def has_auto_shares(mesh: AbstractMesh) -> bool:
    """Whether XLA decides the devices' shares, and takes a partitioning rule for that."""
    return not mesh.manual_axes and any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def shares_of(
    kernel: NamedKernel, types: Sequence[internals.ShapedArray], mesh: AbstractMesh
) -> OperandSharding | None:
    """On the program's mesh. None if the operands are one device's already.

    Explicit axes stay sharded. Auto ones get a conventional sharding, except inside a
    `jax.shard_map`, where they are gathered.
    """
    offered = _mesh_axes(types[0].sharding)
    keys = _mesh_axes(types[found[0]].sharding)[found[1]] if (found := kernel.find("s")) else ()
    if has_auto_shares(mesh):
        return OperandSharding(mesh, _conventional(kernel, types, mesh, offered), keys)
    is_shared = mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes)
    return OperandSharding(mesh, offered, keys) if is_shared else None


def _mesh_axes(sharding: NamedSharding) -> list[Axes]:
    """The Explicit ones that shard each of an array's axes."""
    return [tuple(jax.tree.leaves(each)) for each in sharding.spec]


def on_shares(
    kernel: NamedKernel, types: Any, shares: OperandSharding | None
) -> Callable[..., Arrays]:
    """`kernel.run`, on each device's share."""
    if shares is None:
        return kernel.run
    mesh = shares.mesh
    if 0 in (*kernel.batch_shape(types), *(kernel.size(x, types) for x in "nts")):
        # XLA can crash on a `shard_map` of empty arrays. For those, kernels are plain JAX.
        return left_to_xla(kernel, types, mesh, kernel.run)
    local, inputs, outputs = plan(kernel, types, shares)
    wanted = [_explicit_spec(kernel, types, axes) for axes in kernel.outputs]

    def resharded(arrays: Arrays, specs: Any) -> Arrays:
        if not mesh.explicit_axes:
            return arrays
        pairs = zip(arrays, specs, strict=True)
        return [_resharded(x, _explicit_part(mesh, spec)) for x, spec in pairs]

    def run(*arrays: jax.Array) -> Arrays:
        with use_abstract_mesh(mesh):
            mapped = jax.shard_map(
                # Unchecked results do not vary. A derivative needs the same of the operands.
                lambda *arrays: local(*(x[None][0] for x in arrays)),
                in_specs=inputs,
                out_specs=outputs,
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
                check_vma=False,
            )
            return resharded(mapped(*resharded(arrays, inputs)), wanted)

    return run


def _resharded(x: jax.Array, wanted: NamedSharding) -> jax.Array:
    """XLA can abort when it moves a mesh axis to or from an array's axis that several shard.

    So such an array is first gathered along the axes that lose a mesh axis or reorder theirs.
    """
    held, targets = _mesh_axes(jax.typeof(x).sharding), _mesh_axes(wanted)
    moves = itertools.product(enumerate(held), enumerate(targets))
    if any(i != j and set(a) & set(b) and len(a + b) > 2 for (i, a), (j, b) in moves):
        kept = (a if a == b[: len(a)] else () for a, b in zip(held, targets, strict=True))
        x = jax.reshard(x, NamedSharding(wanted.mesh, PartitionSpec(*kept)))
        x = lax.optimization_barrier(x)  # Or XLA would join the two steps.
    return jax.reshard(x, wanted)


def _conventional(kernel: NamedKernel, types: Any, mesh: Any, offered: list[Axes]) -> list[Axes]:
    """Adds the Auto axes to the first operand's: to its batch, its heads or else its tokens.

    The last of several tries the heads first, as meshes usually end in their model's axis.
    """
    rank = len(kernel.batch_shape(types))
    offered = list(offered)
    heads, tokens = ([rank + i for i, x in enumerate(kernel.inputs[0]) if x == y] for y in "nt")
    names = [name for name in mesh.axis_names if mesh.shape[name] > 1]
    for name in filter(mesh.auto_axes.__contains__, names):
        is_for_heads = name == names[-1] and len(names) > 1
        order = [*heads, *range(rank)] if is_for_heads else [*range(rank), *heads]
        for axis in order + tokens:
            shards = math.prod(mesh.shape[each] for each in (*offered[axis], name))
            if types[0].shape[axis] % shards == 0:
                offered[axis] += (name,)
                break
    return offered


def vary_alike(tree: Any) -> Any:
    """Inside `jax.shard_map`, marks every array as varying over each axis that any one does."""
    axes = varying_axes(tree)
    return jax.tree.map(lambda x: _vary(x, axes), tree)


def varying_axes(tree: Any) -> frozenset[Any]:
    """Inside `jax.shard_map`, the mesh axes over which any of its arrays varies."""
    return frozenset().union(
        *(internals.varying_axes_of(jax.typeof(x)) for x in jax.tree.leaves(tree))
    )


def _vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = tuple(axes - varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def _explicit_spec(kernel: NamedKernel, types: Any, axes: Axes | int) -> PartitionSpec:
    """An output is sharded as its input is, or else as one with its axes and the whole batch.

    If there is no such input, it is sharded as the query is.
    """
    if isinstance(axes, int):
        return types[axes].sharding.spec
    batch = kernel.batch_shape(types)
    rank = len(batch)
    for own, x in zip(kernel.inputs, types, strict=True):
        if own == axes and x.shape[:rank] == batch:
            return x.sharding.spec
    spec = tuple(types[0].sharding.spec)
    by_name = dict(zip(kernel.inputs[0], spec[rank:], strict=True))
    return PartitionSpec(*spec[:rank], *map(by_name.get, axes))


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> NamedSharding:
    kept = (tuple(x for x in jax.tree.leaves(each) if x in mesh.explicit_axes) for each in spec)
    return NamedSharding(mesh, PartitionSpec(*kept))


def left_to_xla(
    kernel: NamedKernel,
    types: Sequence[internals.ShapedArray],
    mesh: AbstractMesh,
    run: Callable[..., Any],
) -> Callable[..., Arrays]:
    """`run`, with the mesh's Explicit axes as Auto ones."""
    if not mesh.explicit_axes:
        return run
    specs = (_explicit_spec(kernel, types, axes) for axes in kernel.outputs)
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return auto_axes(lambda *x: tuple(run(*x)), axes=mesh.explicit_axes, out_sharding=shardings)
