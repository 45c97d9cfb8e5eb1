"""Serves a symbolic batch size, as `jax.export` has them, with kernels that need static shapes.

A loop takes a few rows at a time, and the last ones one by one. JAX cannot resolve symbolic sizes
inside a `jax.shard_map`, so the loop goes around that, and each step takes rows from every shard.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from jflash._jax.named import Arrays, NamedKernel
from jflash._jax.numbers import is_symbolic
from jflash._jax.plan import OperandSharding
from jflash._jax.sharding import left_to_xla, on_shares, shares_of

#: A step takes several small rows, to fill a GPU. It copies them, so it has bounds.
_MOST_ROWS = 16
_MOST_ELEMENTS = 2**25


def in_steps(kernel: NamedKernel, types: Any, mesh: Any) -> Callable[..., Arrays]:
    """`kernel.run` for operands with a symbolic size, on the program's mesh."""
    rank = len(batch := kernel.batch_shape(types))
    if math.prod(mesh.shape[name] for name in mesh.manual_axes) > 1:
        shape = next(x.shape for x in types if is_symbolic(*x.shape))
        raise ValueError(
            f"jflash got an argument of the symbolic shape {shape} inside jax.shard_map, where JAX "
            "cannot run one: export fixed sizes, or call jflash outside jax.shard_map"
        )
    shares = shares_of(kernel, types, mesh)
    # An array such as a mask function's table may have a symbolic size that no step takes away.
    if shares is None or any(is_symbolic(*x.shape[rank:]) for x in types):
        run = functools.partial(_loop, kernel, (1,) * rank) if is_symbolic(*batch) else kernel.run
        return left_to_xla(kernel, types, mesh, run)
    whole, offered, keys = shares
    whole = whole.update_axis_types(dict.fromkeys(whole.explicit_axes, AxisType.Auto))
    shards = tuple(math.prod(whole.shape[name] for name in names) for names in offered[:rank])

    def step(*arrays: jax.Array) -> Arrays:
        shares = OperandSharding(whole, [*offered[:rank], (), *offered[rank:]], keys)
        return on_shares(kernel, list(map(jax.typeof, arrays)), shares)(*arrays)

    run = functools.partial(_loop, kernel._replace(run=step), shards)
    return left_to_xla(kernel, types, mesh, run)


def _loop(kernel: NamedKernel, shards: tuple[int, ...], *arrays: jax.Array) -> Arrays:
    """`shards` says how many each batch axis has. A step's batch is those, and then its rows."""
    batch = kernel.batch_shape(arrays)
    results = kernel.results(arrays)
    rank = len(shards)
    own = [size // count for size, count in zip(batch, shards, strict=True)]
    total = math.prod(own)
    operands = [_by_shard(x, shards) for x in arrays]

    def start(like: jax.ShapeDtypeStruct) -> jax.Array:
        is_sum = like.shape[:rank] != batch and like.dtype.itemsize < 4
        dtype = jnp.float32 if is_sum else like.dtype
        return _by_shard(jnp.zeros_like(arrays[0], dtype, like.shape), shards)

    def step(first: Any, count: int, index: jax.Array, found: Arrays) -> Arrays:
        rows = first + count * index + jnp.arange(count, dtype=index.dtype)

        def at(x: jax.Array) -> Any:
            sizes = x.shape[rank : 2 * rank]
            used = jnp.zeros(1, rows.dtype) if math.prod(sizes) == 1 else rows
            places = (used // math.prod(own[i + 1 :]) % size for i, size in enumerate(sizes))
            return x.at[*[slice(None)] * rank, *places]

        parts = kernel.run(*(at(x).get(mode="clip") for x in operands))
        return [
            at(x).set(part) if like.shape[:rank] == batch else at(x).add(part.astype(x.dtype))
            for x, part, like in zip(found, parts, results, strict=True)
        ]

    found: Arrays = list(map(start, results))
    if 0 not in batch:
        count = _rows_in_a_step(arrays, rank)
        found = lax.fori_loop(0, total // count, functools.partial(step, 0, count), found)
        if count > 1:
            rest = functools.partial(step, total - total % count, 1)
            found = lax.fori_loop(0, total % count, rest, found)
    return [_joined(x, like, rank) for x, like in zip(found, results, strict=True)]


def _by_shard(x: jax.Array, shards: tuple[int, ...]) -> jax.Array:
    """With two axes for each batch axis: first all those of the shards, then those within one."""
    rank = len(shards)
    pairs = ((1, 1) if x.shape[i] == 1 else (n, x.shape[i] // n) for i, n in enumerate(shards))
    x = x.reshape(sum(pairs, ()) + x.shape[rank:])
    return jnp.moveaxis(x, range(0, 2 * rank, 2), range(rank))


def _joined(x: jax.Array, like: jax.ShapeDtypeStruct, rank: int) -> jax.Array:
    """Undoes `_by_shard`."""
    x = jnp.moveaxis(x, range(rank), range(0, 2 * rank, 2))
    return x.reshape(like.shape).astype(like.dtype)


def _rows_in_a_step(arrays: Arrays, rank: int) -> int:
    sizes = [math.prod(x.shape[rank:]) for x in arrays if math.prod(x.shape[:rank]) != 1]
    elements = sum(size for size in sizes if not is_symbolic(size))
    return min(max(_MOST_ELEMENTS // max(elements, 1), 1), _MOST_ROWS)
