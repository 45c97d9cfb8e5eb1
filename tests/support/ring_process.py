"""One of two processes that share a sequence.

`python -m tests.support.ring_process ADDRESS INDEX [STRATEGY ...]` runs `ring_attention` in zigzag
order, or else `context_parallel_attention` on contiguous tokens, by each of these strategies.
"""

import functools
import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import jflash
from tests.support import oracle, ring, with_reference

INPUTS = oracle.draw(np.float32, T=256, N=4, K=2)
IDS = with_reference.runs((0, 200, 1, 40, -1, 16))


def main(address, index, *strategies):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    for strategy in strategies:
        check(order="contiguous", strategy=strategy)
    if not strategies:
        check(order="zigzag")


def check(order, **how):
    mesh = jax.make_mesh((4,), ("ring",))
    sharding = jax.NamedSharding(mesh, ring.BY_TOKEN)

    def place(x):
        ordered = jflash.to_zigzag(x, 4) if order == "zigzag" else x
        return jax.make_array_from_callback(x.shape, sharding, lambda share: ordered[share])

    def collect(x):
        whole = process_allgather(x, tiled=True)
        return jflash.from_zigzag(whole, 4) if order == "zigzag" else whole

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, out_specs=ring.BY_TOKEN)
    def everything(inputs, ids):
        attend = functools.partial(ring.attend, ids=ids, order=order, is_causal=True, **how)
        return oracle.with_gradients(attend, inputs)

    shares = everything(*jax.tree.map(place, (INPUTS, IDS)))
    oracle.assert_accurate(list(map(collect, shares)), INPUTS, is_causal=True, segment_ids=IDS)
    print(f"{len(shares[0].addressable_shards)} of {mesh.size} devices are here: accurate")


if __name__ == "__main__":
    main(*sys.argv[1:])
