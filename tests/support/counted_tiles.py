"""Prints how many tiles each device's schedules visit, for a causal call with default arguments.

`python -m tests.support.counted_tiles STRATEGY ...`
"""

import functools
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jflash
from jflash._api import serve
from jflash._backends.base import gradient_shapes, result_shapes
from jflash._backends.xla import Xla
from jflash._schedule import walks
from tests.support.ring import BY_TOKEN

TILE = walks.TileShape(128, 128)
VISITED = {name: np.zeros(jax.device_count(), int) for name in ("forward", "backward")}
_LOCK = threading.Lock()


class Counts(Xla):
    """Makes the schedules that a GPU's kernels would walk, and computes nothing."""

    def forward(self, problem):
        return _counted("forward", walks.by_query, problem, result_shapes(problem))

    def backward(self, problem, result, d_result):
        return _counted("backward", walks.by_key, problem, gradient_shapes(problem))


def _counted(name, schedule, problem, shapes):
    def add(device, tiles):
        with _LOCK:
            VISITED[name][device] += tiles

    B, _, _, N, *_ = problem.sizes
    counts = schedule(problem, TILE).walks.count
    tiles = jnp.broadcast_to(counts, (B, N, counts.shape[2])).sum()
    jax.debug.callback(add, lax.axis_index("ring"), tiles)
    return jax.tree.map(lambda x: jnp.zeros_like(problem.query, x.dtype, x.shape), shapes)


def main(*strategies):
    serve.backend_for = lambda request, device, is_exported: Counts(device)
    mesh = jax.sharding.Mesh(jax.devices(), "ring")
    x = np.zeros((1, 4096, 8, 1), np.float32)
    for strategy in strategies:
        attend = functools.partial(
            jflash.context_parallel_attention, axis_name="ring", strategy=strategy, is_causal=True
        )
        mapped = jax.shard_map(attend, mesh=mesh, in_specs=BY_TOKEN, out_specs=BY_TOKEN)
        both = jax.value_and_grad(lambda x, mapped=mapped: mapped(x, x, x).sum())
        jax.block_until_ready(jax.jit(both)(x))
        jax.effects_barrier()
        for name, tiles in VISITED.items():
            print(f"{strategy} {name}:", *tiles)
            tiles[:] = 0


if __name__ == "__main__":
    main(*sys.argv[1:])
