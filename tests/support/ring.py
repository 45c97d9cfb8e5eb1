"""Runs `ring_attention` as `oracle.run` runs `attention`: on whole arrays in their own order.

With a `strategy` among the options, None too, it runs `context_parallel_attention` instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jflash
from tests.support import oracle, with_reference

BY_TOKEN = P(None, "ring")
STRATEGIES = "all_to_all", "all_gather", "ring"


def attend(query, key, value, ids=None, arrays=(), axis_name="ring", **options):
    options |= {name: arrays[name] for name in options if name in arrays}
    if "score_mod" in options:
        options["score_mod"] = with_reference.closure(options["score_mod"], arrays)
    if "mask" in options:
        options["mask"] = options["mask"].mask
    options |= {"segment_ids": ids, "return_residual": True}
    function = jflash.context_parallel_attention if "strategy" in options else jflash.ring_attention
    return function(query, key, value, axis_name=axis_name, **options)


def on_devices(shards, inputs, ids, more, options):
    mesh = Mesh(jax.devices("cpu")[:shards], ("ring",))
    mapped = jax.shard_map(
        lambda tokens, *arrays: attend(*tokens, *arrays, **options),
        mesh=mesh,
        in_specs=(BY_TOKEN, *[P()] * len(more)),
        out_specs=BY_TOKEN,
    )
    return oracle.with_gradients(
        lambda q, k, v, *arrays: mapped((q, k, v, ids), *arrays), inputs, *more
    )


def on_one_device(shards, inputs, ids, more, options):
    """A named `jax.vmap` stands in for the devices, so that one GPU runs every step of a ring."""

    def one(inputs, ids, *more):
        def function(q, k, v, *arrays):
            return attend(q, k, v, ids, *arrays, **options)

        return oracle.with_gradients(function, inputs, *more)

    def split(x):
        return x.reshape(len(x), shards, -1, *x.shape[2:])

    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (shards, *x.shape)), more)
    mapped = jax.vmap(one, (1, 1, *[0] * len(more)), (1,) * 5 + (0,) * len(more), "ring")
    results = mapped(*jax.tree.map(split, (inputs, ids)), *copies)
    joined = (x.reshape(len(x), -1, *x.shape[3:]) for x in results[:5])
    return *joined, *jax.tree.map(lambda x: x.sum(0), results[5:])


def run(inputs, shards=4, order="contiguous", segment_ids=None, **options):
    """out, lse and the gradients. CPU devices make the ring, unless there is a GPU."""
    how = on_devices if jax.default_backend() == "cpu" else on_one_device
    tokens = inputs, segment_ids
    if order == "zigzag":
        tokens = jax.tree.map(lambda x: jflash.to_zigzag(x, shards), tokens)
    function = functools.partial(how, shards, options=options | {"order": order})
    results = jax.jit(function)(*tokens, oracle.learned(options))
    if order == "zigzag":
        return *(jflash.from_zigzag(np.asarray(x), shards) for x in results[:5]), *results[5:]
    return results


def check(inputs, implementation, order="contiguous", shards=4, **options):
    """Runs it with NaN in all padding, and holds it to the contract."""
    how = {"strategy": options.pop("strategy")} if "strategy" in options else {}
    inputs = oracle.with_padding(inputs, np.nan, **options)
    results = run(inputs, shards, order, implementation=implementation, **how, **options)
    oracle.assert_accurate(results, inputs, **options)
