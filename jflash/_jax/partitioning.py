"""Runs a kernel on each device's share along Auto mesh axes, which only XLA knows.

XLA settles them while it compiles, and then calls back for the program of one share.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, use_abstract_mesh

from jflash._jax import internals
from jflash._jax.internals import custom_partitioning, set_xla_metadata
from jflash._jax.named import Arrays, Axes, NamedKernel
from jflash._jax.plan import OperandSharding, plan
from jflash._jax.sharding import left_to_xla, mesh_of


def lower_partitioned(
    context: internals.LoweringRuleContext,
    operands: Any,
    kernel: NamedKernel,
    devices: tuple[internals.JaxDevice, ...],
    fingerprint: str,
) -> Any:
    """A lowering rule.

    Args:
      context, operands: The rule's own.
      kernel: What to run.
      devices: As many as the program has. They only number the shares, so any will do.
      fingerprint: Stands for the callback in the program, and so in the persistent cache's key.
        Without it there is only an address, which JAX may leave out and a process may reuse.
    """
    types: Any = context.avals_in
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    partitioned = _partitioned(kernel, shapes, devices)

    def marked(*arrays: jax.Array) -> Arrays:
        with set_xla_metadata(jflash_fingerprint=fingerprint):
            return partitioned(*arrays)

    context = internals.on_devices(context, devices, _Callbacks())
    return internals.lower_fun(left_to_xla(kernel, types, mesh_of(types), marked))(
        context, *operands
    )


class _Callbacks(list[Any]):
    """An executable holds them, but no longer needs them. So it is serialised without them."""

    def __reduce__(self) -> Any:
        return list, ()


def _partitioned(kernel: NamedKernel, arrays: Any, devices: tuple[Any, ...]) -> Any:
    """Tells XLA which axes go together, and gives it the `plan` for the shardings that it finds."""
    batch = kernel.batch_shape(arrays)
    shapes = [x.shape for x in arrays]
    N, K = kernel.size("n", arrays), kernel.size("k", arrays)
    has_x64 = internals.setting(jax.enable_x64)

    def partition(_: Any, operands: Any, __: Any) -> Any:
        keys = kernel.find("s")
        sizes, offered = _parts([operands[0], *([operands[keys[0]]] if keys else [])])
        mesh = Mesh(np.reshape(devices, sizes), _part_names(sizes))
        shares = OperandSharding(mesh, offered[0], offered[1][keys[1]] if keys else ())
        run, *specs = plan(kernel, arrays, shares)
        inputs, outputs = (tuple(NamedSharding(mesh, x) for x in each) for each in specs)

        def local(*arrays: jax.Array) -> Arrays:
            no_mesh = use_abstract_mesh(AbstractMesh((), ()))
            with no_mesh, jax.disable_jit(False), jax.enable_x64(has_x64):
                return run(*arrays)

        return mesh, local, outputs, inputs

    def factors(axes: Axes, shape: tuple[int, ...] = batch, index: int = 0) -> str:
        rows = [f"b{i}" if shape[i] == size else f"one{index}x{i}" for i, size in enumerate(batch)]
        names = (f"own{index}x{i}" if x in ("_", "i") else x for i, x in enumerate(axes))
        return " ".join(rows + ["n" if name == "k" and K == N else name for name in names])

    inputs = list(map(factors, kernel.inputs, shapes, range(len(shapes))))
    outputs = [inputs[x] if isinstance(x, int) else factors(x) for x in kernel.outputs]
    # On several devices, JAX takes only the results' types from this function.
    partitioned = custom_partitioning(
        lambda *_: tuple(jnp.zeros(x.shape, x.dtype) for x in kernel.results(arrays))
    )
    partitioned.def_partition(
        partition,
        sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}",
        decode_shardings=False,
    )
    return partitioned


def _parts(arrays: list[Any]) -> tuple[tuple[int, ...], list[list[Axes]]]:
    """The shape of a mesh that fits some arrays, and its axes that shard each axis of each.

    Their sizes are primes, since XLA may use a part of one of the user's axes. It does so for two
    heads that come from a projection in four shards. The first array's fit counts most.
    """
    count = arrays[0].sharding.num_devices

    def starts_of(x: Any) -> list[tuple[np.ndarray, int]]:
        slices = x.sharding.devices_indices_map((count,) * x.ndim)
        starts = np.array([[part.start or 0 for part in each] for each in slices.values()])
        return list(zip(starts.T, x.shape, strict=True))

    starts = list(map(starts_of, arrays))

    def offered(sizes: tuple[int, ...]) -> list[list[Axes]]:
        return [[_mesh_axes(x.reshape(sizes), size) for x, size in each] for each in starts]

    def shards(sizes: tuple[int, ...]) -> list[int]:
        by_name = dict(zip(_part_names(sizes), sizes, strict=True))
        return [math.prod(by_name[x] for x in jax.tree.leaves(each)) for each in offered(sizes)]

    best = max(_orders(_prime_factors(count)), key=shards)
    return best, offered(best)


def _part_names(sizes: tuple[int, ...]) -> Axes:
    """For the axes of a mesh that stands in for the user's."""
    return tuple(f"part{i}" for i in range(len(sizes)))


def _prime_factors(number: int) -> tuple[int, ...]:
    least = next((x for x in range(2, number + 1) if number % x == 0), None)
    return () if least is None else (least, *_prime_factors(number // least))


def _orders(factors: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Their distinct permutations."""
    found = []
    for first in sorted(set(factors)):
        at = factors.index(first)
        found += [(first, *rest) for rest in _orders(factors[:at] + factors[at + 1 :])]
    return found or [()]


def _mesh_axes(grid: np.ndarray, size: int) -> Axes:
    """Major first, from where each device's part of an axis starts. None unless they fit evenly."""
    steps = np.array([grid.take(1, axis).flat[0] for axis in range(grid.ndim)])
    used = [axis for axis in np.argsort(-steps) if steps[axis]]
    shards = math.prod(grid.shape[axis] for axis in used)
    is_regular = (np.tensordot(steps, np.indices(grid.shape), 1) == grid).all()
    fits = is_regular and shards == len(np.unique(grid)) and size % shards == 0
    return tuple(_part_names(grid.shape)[axis] for axis in used) if fits else ()
