"""Runs a kernel on each device's share of the batch and the heads, whatever the kind of mesh."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh

Arrays = Sequence[jax.Array]
Axes = tuple[str, ...]


class Kernel(NamedTuple):
    """A function of arrays that begin with batch axes, and the names of their other axes.

    "n" names the query heads, "k" the key/value heads, and "t" and "s" the tokens. Each "_" is
    an axis of its own. The first input has whole batch axes, and the query heads if there are any.
    A number among the outputs stands for the gradient of that input, summed over the rows and heads
    that share it.
    """

    run: Callable[..., Arrays]
    inputs: list[Axes]
    outputs: list[Axes | int]

    def axes(self, output: Axes | int) -> Axes:
        return self.inputs[output] if isinstance(output, int) else output

    def batch_shape(self, arrays: Arrays) -> tuple[int, ...]:
        return arrays[0].shape[: arrays[0].ndim - len(self.inputs[0])]

    def size(self, name: str, arrays: Arrays) -> int:
        pairs = zip(arrays, self.inputs, strict=True)
        return next((x.shape[at.index(name) - len(at)] for x, at in pairs if name in at), 1)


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


def _mesh_of(arrays: Arrays) -> Any:
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return next((each for each in meshes if not each.empty), meshes[0])


def must_wait(arrays: Arrays) -> bool:
    """Whether a call needs a `shard_map` that can only be made when the program is lowered.

    Before that, a `jax.vmap` may withhold the Explicit axes that it maps over.
    """
    mesh = _mesh_of(arrays)
    return bool(mesh.manual_axes and mesh.explicit_axes)


def call_sharded(kernel: Kernel, *arrays: jax.Array, only_types: bool = False) -> Arrays:
    """With `only_types`, the results have the right types, but the program is not for running."""
    mesh = _mesh_of(arrays)
    if mesh.manual_axes:
        if only_types:
            run = _left_to_xla(kernel, arrays, mesh, kernel.run)
        else:
            run = _within_a_shard(kernel, arrays, mesh)
        return tuple(_vary(y, _varying(arrays[0])) for y in run(*arrays))
    if mesh.explicit_axes:
        return _left_to_xla(kernel, arrays, mesh, _partitioned(kernel, arrays))(*arrays)
    # A partitioning rule keeps a program out of JAX's persistent cache. One device goes without.
    if mesh.size <= 1 and jax.device_count() == 1:
        return tuple(kernel.run(*arrays))
    return _partitioned(kernel, arrays)(*arrays)


def vary_alike(tree: Any) -> Any:
    """Inside `jax.shard_map`, marks every array as varying over each axis that any one does."""
    axes = frozenset().union(*map(_varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: _vary(x, axes), tree)


def _varying(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).mat.varying


def _vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    missing = tuple(axes - _varying(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def _explicit_spec(kernel: Kernel, arrays: Arrays, axes: Axes | int) -> PartitionSpec:
    """An output is sharded as its input is, or as one with its axes is, or else as the query is."""
    if isinstance(axes, int) or axes in kernel.inputs:
        like = axes if isinstance(axes, int) else kernel.inputs.index(axes)
        return jax.typeof(arrays[like]).sharding.spec
    spec, rank = tuple(jax.typeof(arrays[0]).sharding.spec), len(kernel.batch_shape(arrays))
    by_name = dict(zip(kernel.inputs[0], spec[rank:], strict=True))
    return PartitionSpec(*spec[:rank], *map(by_name.get, axes))


def _left_to_xla(kernel: Kernel, arrays: Arrays, mesh: Any, run: Any) -> Callable[..., Arrays]:
    """`run`, with the mesh's Explicit axes as Auto ones."""
    if not mesh.explicit_axes:
        return run
    specs = (_explicit_spec(kernel, arrays, axes) for axes in kernel.outputs)
    shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
    return auto_axes(lambda *x: tuple(run(*x)), axes=mesh.explicit_axes, out_sharding=shardings)


def _within_a_shard(kernel: Kernel, arrays: Arrays, mesh: Any) -> Callable[..., Arrays]:
    """For the mesh axes that a `jax.shard_map` has left to the compiler.

    JAX has no partitioning rules there. So only Explicit axes stay sharded, and Auto ones are
    gathered.
    """
    if not (rest := set(mesh.axis_names) - set(mesh.manual_axes)):
        return kernel.run
    if not math.prod(kernel.batch_shape(arrays)) * math.prod(kernel.size(x, arrays) for x in "nts"):
        # XLA can crash on a nested `shard_map` of empty arrays. For those, kernels are plain JAX.
        return _left_to_xla(kernel, arrays, mesh, kernel.run)
    offered = [tuple(jax.tree.leaves(x)) for x in jax.typeof(arrays[0]).sharding.spec]
    local, inputs, outputs = _plan(kernel, arrays, mesh, offered)
    mapped = jax.shard_map(
        # Unchecked results do not vary. A derivative needs the same of the operands.
        lambda *arrays: local(*(x[None][0] for x in arrays)),
        in_specs=inputs,
        out_specs=outputs,
        axis_names=rest,
        check_vma=False,
    )
    if not mesh.explicit_axes:
        return mapped

    def resharded(arrays: Arrays, specs: Any) -> Arrays:
        return [jax.reshard(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]

    wanted = [_explicit_spec(kernel, arrays, axes) for axes in kernel.outputs]
    return lambda *arrays: resharded(mapped(*resharded(arrays, inputs)), wanted)


def _plan(kernel: Kernel, arrays: Arrays, mesh: Any, offered: list[Axes]) -> Any:
    """What each device runs, and the specs of its inputs and outputs.

    `offered` has the mesh axes that each of the first input's axes is sharded along.
    """
    batch, K = kernel.batch_shape(arrays), kernel.size("k", arrays)
    heads = dict(zip(kernel.inputs[0], offered[len(batch) :], strict=True)).get("n", ())
    shards = math.prod(mesh.shape[name] for name in heads)
    run = kernel.run
    by_name = {"n": heads, "k": heads} if K % shards == 0 else {}
    if not by_name and shards % K == 0:
        by_name = {"n": heads}
        run = functools.partial(_with_one_key_head, kernel, heads, shards // K)

    def spec(axes: Axes, shape: tuple[int, ...] = batch) -> PartitionSpec:
        rows = (offered[i] if shape[i] > 1 else None for i in range(len(batch)))
        return PartitionSpec(*rows, *map(by_name.get, axes))

    inputs = tuple(spec(axes, x.shape) for axes, x in zip(kernel.inputs, arrays, strict=True))
    outputs = tuple(inputs[x] if isinstance(x, int) else spec(x) for x in kernel.outputs)

    def summed(y: jax.Array, spec: PartitionSpec) -> jax.Array:
        own = jax.tree.leaves(tuple(spec))
        sharers = tuple(x for x in jax.tree.leaves(tuple(inputs[0])) if x not in own)
        return lax.psum(y, sharers) if sharers else y

    return lambda *arrays: tuple(map(summed, run(*arrays), outputs)), inputs, outputs


def _partitioned(kernel: Kernel, arrays: Arrays) -> Callable[..., Arrays]:
    """Tells XLA that batch rows and heads are independent. It gathers along all other axes."""
    batch, shapes = kernel.batch_shape(arrays), [x.shape for x in arrays]
    N, K = kernel.size("n", arrays), kernel.size("k", arrays)
    # A rule outlives tracers.
    likes: Any = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]

    def partition(mesh: Any, operands: Any, _: Any) -> Any:
        run, *specs = _plan(kernel, likes, mesh, _mesh_axes(mesh, operands[0]))
        inputs, outputs = (tuple(NamedSharding(mesh, x) for x in each) for each in specs)

        def local(*arrays: jax.Array) -> Arrays:
            with use_abstract_mesh(AbstractMesh((), ())):
                return run(*arrays)

        return mesh, local, outputs, inputs

    def factors(axes: Axes, shape: tuple[int, ...] = batch, index: int = 0) -> str:
        rows = [f"b{i}" if shape[i] == size else f"one{index}x{i}" for i, size in enumerate(batch)]
        names = (f"own{index}x{i}" if name == "_" else name for i, name in enumerate(axes))
        return " ".join(rows + ["n" if name == "k" and K == N else name for name in names])

    inputs = list(map(factors, kernel.inputs, shapes, range(len(shapes))))
    outputs = [inputs[x] if isinstance(x, int) else factors(x) for x in kernel.outputs]
    partitioned = custom_partitioning(lambda *arrays: tuple(kernel.run(*arrays)))
    partitioned.def_partition(
        partition,
        sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}",
        decode_shardings=False,
    )
    return partitioned


def _mesh_axes(mesh: Any, operand: Any) -> list[Axes]:
    """The mesh axes that each of an operand's axes is evenly sharded over, major first.

    JAX's own decoding raises where XLA has used part of a mesh axis, as it does for two heads that
    come from a projection in four shards. Here such an axis counts as unsharded.
    """
    if mesh.empty:
        return [()] * operand.ndim
    slices = operand.sharding.devices_indices_map((mesh.size,) * operand.ndim)
    starts = np.array([[part.start or 0 for part in slices[d]] for d in mesh.devices.flat])
    found = []
    for size, start in zip(operand.shape, starts.T, strict=True):
        grid = start.reshape(mesh.devices.shape)
        steps = {
            name: grid.take(1 % grid.shape[i], i).min() for i, name in enumerate(mesh.axis_names)
        }
        names = tuple(sorted(filter(steps.get, steps), key=lambda name: -steps[name]))
        shards = math.prod(mesh.shape[name] for name in names)
        found.append(names if shards == len(set(start)) and size % shards == 0 else ())
    return found


def _with_one_key_head(kernel: Kernel, mesh_axes: Any, sharers: int, *arrays: jax.Array) -> Arrays:
    """Runs a shard of query heads that shares its key/value head with other shards.

    Keys and values are replicated, so their gradients are left for a sum over the shards.
    """
    head, K = lax.axis_index(mesh_axes) // sharers, kernel.size("k", arrays)

    def mine(x: jax.Array, axes: Axes) -> jax.Array:
        if "k" not in axes:
            return x
        return lax.dynamic_slice_in_dim(x, head, 1, x.ndim - len(axes) + axes.index("k"))

    def in_place(y: jax.Array, axes: Axes) -> jax.Array:
        if "k" not in axes:
            return y
        is_mine = (jnp.arange(K) == head).reshape(K, *[1] * (len(axes) - 1 - axes.index("k")))
        return jnp.where(is_mine, y, 0)

    results = kernel.run(*map(mine, arrays, kernel.inputs))
    return tuple(map(in_place, results, map(kernel.axes, kernel.outputs)))
