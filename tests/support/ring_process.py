"""One of two processes that make a ring: `python -m tests.support.ring_process ADDRESS INDEX`."""

import functools
import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import jflash
from tests.support import oracle, ring, with_reference


def main(address, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("ring",))
    sharding = jax.NamedSharding(mesh, ring.BY_TOKEN)
    inputs, ids = (
        oracle.draw(np.float32, T=256, N=4, K=2),
        with_reference.runs((0, 200, 1, 40, -1, 16)),
    )

    def place(x):
        ordered = jflash.to_zigzag(x, 4)
        return jax.make_array_from_callback(x.shape, sharding, lambda share: ordered[share])

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, out_specs=ring.BY_TOKEN)
    def everything(inputs, ids):
        attend = functools.partial(ring.attend, ids=ids, order="zigzag", is_causal=True)
        return oracle.with_gradients(attend, inputs)

    shares = everything(*jax.tree.map(place, (inputs, ids)))
    results = [jflash.from_zigzag(process_allgather(x, tiled=True), 4) for x in shares]
    oracle.assert_accurate(results, inputs, is_causal=True, segment_ids=ids)
    print(f"{len(shares[0].addressable_shards)} of {mesh.size} devices are here: accurate")


if __name__ == "__main__":
    main(*sys.argv[1:])
