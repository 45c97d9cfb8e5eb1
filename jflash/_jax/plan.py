"""Decides each device's share of a kernel's work, from the names of its axes alone.

Batch rows and heads are independent, so a device works on those that it holds. Mesh axes that shard
the tokens go to the first of these that they divide:

1. The key/value heads, with their query heads.
2. A batch axis.
3. The queries, if the kernel can run on some of them. The keys are gathered.
4. The query heads, if each shard then needs one key/value head. The keys are gathered.

If there is none, all tokens are gathered.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jflash._jax import token_shares
from jflash._jax.named import Arrays, Axes, NamedKernel

#: The mesh axes that shard each named axis. A batch axis is named by its number.
_Layout = dict[str, Axes]


class OperandSharding(NamedTuple):
    """How a kernel's operands are sharded.

    Attributes:
      mesh: Gives the sizes of its axes.
      offered: The mesh axes that shard each of the first operand's axes.
      keys: Those that shard the axis "s".
    """

    mesh: Any
    offered: list[Axes]
    keys: Axes = ()

    def count(self, mesh_axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in mesh_axes)


class Plan(NamedTuple):
    """What each device runs, and the specs of its inputs and outputs."""

    run: Callable[..., Arrays]
    inputs: tuple[PartitionSpec, ...]
    outputs: tuple[PartitionSpec, ...]


def plan(kernel: NamedKernel, arrays: Arrays, shares: OperandSharding) -> Plan:
    batch = kernel.batch_shape(arrays)
    offered = dict(zip(_names(kernel.inputs[0], batch), shares.offered, strict=True))
    rows = {name: x for name, x in offered.items() if name.isdigit()}
    N, K = (kernel.size(name, arrays) for name in "nk")

    def by_head(heads: Axes) -> _Layout:
        """Without "k" if shards share a key/value head, and empty if the heads do not divide."""
        shards = shares.count(heads)
        if K % shards == 0:
            return {"n": heads, "k": heads}
        return {"n": heads} if N % shards == 0 and shards % K == 0 else {}

    held = rows | by_head(offered.get("n", ()))
    queries = tuple(x for x in offered.get("t", ()) if shares.mesh.shape[x] > 1)
    tokens = queries or tuple(x for x in shares.keys if x not in jax.tree.leaves(held))
    shards = shares.count(tokens)
    sides = {"t": tokens} if queries else {}
    if shares.count(shares.keys) > 1 and kernel.size("s", arrays) % shards == 0:
        sides["s"] = tokens
    inputs = list(map(_names, kernel.inputs, (x.shape[: len(batch)] for x in arrays)))
    outputs = [inputs[x] if isinstance(x, int) else _names(x, batch) for x in kernel.outputs]

    def planned(run: Callable[..., Arrays], layout_of: Callable[[Axes], _Layout]) -> Plan:
        specs = ([PartitionSpec(*map(layout_of(x).get, x)) for x in xs] for xs in (inputs, outputs))
        of_inputs, of_outputs = map(tuple, specs)
        run = functools.partial(_summed, kernel, run, of_inputs[0], of_outputs)
        return Plan(run, of_inputs, of_outputs)

    def on_heads(run: Callable[..., Arrays], layout: _Layout) -> Callable[..., Arrays]:
        if "k" in layout or "n" not in layout:
            return run
        sharers = shares.count(layout["n"]) // K
        return functools.partial(_with_one_key_head, kernel._replace(run=run), layout["n"], sharers)

    def exchanged(changes: _Layout) -> Plan:
        """Arrays that have the axes to exchange come as they are held. XLA moves the others."""
        layout = {name: x for name, x in held.items() if name != "k" or "n" not in changes}
        layout |= changes

        def axes(names: Axes) -> tuple[int, int] | None:
            side, target = _place(names, sides), _place(names, changes)
            return None if side is None or target is None else (side, target)

        moves = list(map(axes, inputs)), list(map(axes, outputs))
        run = functools.partial(
            token_shares.exchanged, on_heads(kernel.run, layout), tokens, *moves
        )
        return planned(run, lambda names: layout if axes(names) is None else held | sides)

    # Without "s", the keys lie in a pool, and a share of its heads would be a copy of all pages.
    if shards > 1 and kernel.find("s") and all(0 not in x.shape for x in arrays):
        heads = by_head(held.get("n", ()) + tokens)
        if "k" in heads:
            return exchanged(heads)
        for name, own in rows.items():
            if batch[int(name)] % (shares.count(own) * shards) == 0:
                return exchanged({name: own + tokens})
        if queries and kernel.for_queries is not None:
            run = functools.partial(
                token_shares.in_halves, kernel, shares.mesh, tokens, "s" in sides
            )
            return planned(on_heads(run, held), lambda _: held | sides | {"i": tokens})
        if heads:
            return exchanged(heads)
    return planned(on_heads(kernel.run, held), lambda _: held)


def _names(axes: Axes, batch: Sequence[int]) -> Axes:
    """Those of all of an array's axes, given its own sizes along the batch."""
    return *("_" if size == 1 else str(i) for i, size in enumerate(batch)), *axes


def _place(names: Axes, among: _Layout) -> int | None:
    return next((axis for axis, name in enumerate(names) if name in among), None)


def _summed(
    kernel: NamedKernel,
    run: Callable[..., Arrays],
    first: PartitionSpec,
    outputs: Sequence[PartitionSpec],
    *arrays: jax.Array,
) -> Arrays:
    """Adds up each result over the shards of the first operand that share it, and rounds it."""

    def summed(y: jax.Array, spec: PartitionSpec, like: jax.ShapeDtypeStruct) -> jax.Array:
        own = jax.tree.leaves(tuple(spec))
        sharers = tuple(x for x in jax.tree.leaves(tuple(first)) if x not in own)
        return (lax.psum(y, sharers) if sharers else y).astype(like.dtype)

    return tuple(map(summed, run(*arrays), outputs, kernel.shapes))


def _with_one_key_head(
    kernel: NamedKernel, mesh_axes: Any, sharers: int, *arrays: jax.Array
) -> Arrays:
    """Runs a shard of query heads that shares its key/value head with other shards.

    Keys and values are replicated, so their gradients are left for a sum over the shards.
    """
    head = lax.axis_index(mesh_axes) // sharers
    K = kernel.size("k", arrays)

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
