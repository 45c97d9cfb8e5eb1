"""Calls whose tokens are sharded under plain `jax.jit`, on however many devices there are."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash._backends.base import gradient_shapes, result_shapes
from jflash._backends.xla import Xla
from jflash._jax.named import QueryRun
from jflash._schedule.walks import TileShape, by_key, by_query
from tests.support import oracle

#: In the other order than the mesh's, which collectives must follow.
BY_TOKEN = P(None, ("model", "data"))
EXCHANGE = {"all-to-all"}
HALVES = {"all-gather", "collective-permute", "reduce-scatter"}
KINDS = AxisType.Auto, AxisType.Explicit


def placed(tree, mesh, spec=BY_TOKEN):
    """It works across processes too."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def run(inputs, mesh, spec=BY_TOKEN, key_spec=None, **options):
    """As `oracle.run`, and the compiled program. The ids and a bias's rows are sharded too."""
    key_spec = spec if key_spec is None else key_spec
    specs = oracle.Inputs(spec, key_spec, key_spec, spec, spec)
    inputs = jax.tree.map(lambda x, spec: placed(x, mesh, spec), inputs, specs)
    options |= {"mask": options["mask"].mask} if "mask" in options else {}
    traced = {
        name: x for name, x in options.items() if name.endswith(("mask", "lengths", "offset"))
    }
    if "segment_ids" in options:
        traced["segment_ids"] = placed(options["segment_ids"], mesh, P(*spec[:2]))
    more = oracle.learned(options)
    if "bias" in options and options["bias"].shape[-2] > 1:
        more[0]["bias"] = placed(options["bias"], mesh, P(None, None, spec[1]))

    def everything(inputs, traced, more):
        attend = functools.partial(oracle.attend, **(options | traced))
        return oracle.with_gradients(attend, inputs, *more)

    compiled = jax.jit(everything).lower(inputs, traced, more).compile()
    return compiled(inputs, traced, more), compiled


def check(inputs, mesh, spec=BY_TOKEN, key_spec=None, implementation="xla", **options):
    """As `oracle.check`. The output must be sharded as the queries are. Returns what `run` does."""
    inputs = oracle.with_padding(inputs, np.nan, **options)
    results, compiled = run(inputs, mesh, spec, key_spec, implementation=implementation, **options)
    oracle.assert_accurate(results, inputs, **options)
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    return results, compiled


@dataclasses.dataclass(frozen=True)
class CountsTiles(Xla):
    """Its output and dQ hold each query's device, and its share of that kernel's tiles.

    A callback could not report them, as XLA's partitioning of Auto axes takes none.
    """

    mesh_axes: tuple[str, ...] = ()

    def forward(self, problem):
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), result_shapes(problem))
        return zeros._replace(out=self._report(problem, by_query))

    def backward(self, problem, result, d_result):
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), gradient_shapes(problem))
        return zeros | {"query": self._report(problem, by_key)}

    def _report(self, problem, schedule):
        tiles = schedule(problem, TileShape(128, 128)).walks.count.sum(2).mean() / problem.sizes.T
        report = jnp.array([jax.lax.axis_index(self.mesh_axes), tiles], jnp.float32)
        return jnp.broadcast_to(report, problem.query.shape)


def tiles_by_device(report):
    devices, tiles = np.asarray(report, np.float64).reshape(-1, 2).T
    return np.bincount(devices.astype(int), tiles)


def in_turn(kernel, types, shares):
    """In place of `on_shares`: one device runs the queries of four, one after the other."""
    if kernel.for_queries is None:
        return kernel.run
    size = kernel.size("t", types) // 4

    def axis_of(axes):
        return next((i - len(axes) for i, name in enumerate(axes) if name in ("t", "i")), None)

    def part(first, x, axes):
        axis = axis_of(axes)
        return x if axis is None else jax.lax.slice_in_dim(x, first, first + size, axis=axis)

    def joined(output, like, *parts):
        axis = axis_of(kernel.axes(output))
        return (sum(parts) if axis is None else jnp.concatenate(parts, axis)).astype(like.dtype)

    def run(*arrays):
        found = [
            kernel.for_queries(
                QueryRun(jnp.int32(first), size, size),
                *map(functools.partial(part, first), arrays, kernel.inputs),
            )
            for first in range(0, 4 * size, size)
        ]
        return list(map(joined, kernel.outputs, kernel.shapes, *found))

    return run
