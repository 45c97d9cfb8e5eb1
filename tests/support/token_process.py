"""Programs with tokens sharded under plain `jax.jit`, for devices that pytest's process lacks.

python -m tests.support.token_process {results,tiles,crossed}     on eight devices
python -m tests.support.token_process ADDRESS INDEX               as one of two processes
"""

import sys
from unittest import mock

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType

from jflash._api import serve
from jflash._backends.base import Device
from tests.support import by_token, oracle, with_reference
from tests.support.meshes import collectives, mesh_of


def with_heads(N):
    ids, sinks = with_reference.runs((0, 50, 1, 25, -1, 5)), with_reference.normal(N)
    dropout = {"dropout_rate": 0.2, "dropout_key": np.array([3, 5], np.uint32)}
    return dropout | {"is_causal": True, "segment_ids": ids, "sinks": sinks}


def results():
    for N, K, wanted in [(8, 8, by_token.EXCHANGE), (12, 4, by_token.HALVES)]:
        inputs, options = oracle.draw(np.float32, T=80, N=N, K=K, H=8), with_heads(N)
        want = oracle.run(inputs, **options)
        for kind in by_token.KINDS:
            got, compiled = by_token.check(inputs, mesh_of(kind, (2, 4)), **options)
            oracle.assert_close(got, want, np.float32)
            assert collectives(compiled) >= wanted
            print(f"{N} heads on {jax.device_count()} devices: accurate")


def tiles():
    """Prints each device's share of the tiles that one device would visit, for both passes."""
    for kind, T, N in [
        (AxisType.Auto, 16384, 8),
        (AxisType.Auto, 16384, 4),
        (AxisType.Explicit, 30008, 12),
    ]:
        names = ("part0", "part1", "part2") if kind == AxisType.Auto else ("data", "model")
        backend = by_token.CountsTiles(Device("cpu", "cpu"), mesh_axes=names)
        with mock.patch.object(serve, "backend_for", lambda *_, backend=backend: backend):
            inputs = oracle.draw(np.float32, T=T, N=N, H=2)
            (out, _, d_query, *_), _ = by_token.run(inputs, mesh_of(kind, (2, 4)), is_causal=True)
        rows = -(-T // 128)
        for report in (out, d_query):
            print(*by_token.tiles_by_device(report) / (N * rows * (rows + 1) / 2))


def crossed():
    """XLA aborts on some moves between shardings, if the mesh's sizes do not divide each other."""
    mesh = mesh_of(AxisType.Explicit, (3, 2), jax.devices("cpu")[:6])
    inputs = oracle.draw(np.float32, B=6, T=24, S=10, N=2, K=1, H=8)
    for spec in (jax.P("data", "model"), jax.P(None, "model")):
        by_token.check(inputs, mesh, jax.P("model", "data"), spec)
        print("crossed: accurate")


def one_of_two(address, index):
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    for kind, N in zip(by_token.KINDS, (2, 4), strict=True):
        inputs, options = oracle.draw(np.float32, T=80, N=N, H=8), with_heads(N)
        shares, _ = by_token.run(inputs, mesh_of(kind), **options)
        whole = jax.tree.map(lambda x: process_allgather(x, tiled=True), shares)
        oracle.assert_accurate(whole, inputs, **options)
        print(f"{len(shares[0].addressable_shards)} of {jax.device_count()} devices: accurate")


if __name__ == "__main__":
    programs = {"results": results, "tiles": tiles, "crossed": crossed}
    programs[sys.argv[1]]() if sys.argv[1] in programs else one_of_two(*sys.argv[1:])
