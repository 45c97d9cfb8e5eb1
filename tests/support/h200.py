"""Lowers a program for an H200, on a machine without one."""

import pathlib

import jax
from jax.experimental import topologies

from jflash._backends.mosaic import lowering_cache
from tests.support.embedded.programs import spare_donations


def lower(function, arguments):
    jax.devices()  # This loads the CUDA plugin.
    target = pathlib.Path(__file__).with_name("h200.txtpb").read_text()
    found = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(found.devices, "gpu"), jax.P())
    shapes = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(lambda: arguments))
    with spare_donations():
        return function.lower(*shapes)


def forget_kernels():
    """For a test that changes how they are traced."""
    lowering_cache._lowered.cache_clear()
    jax.clear_caches()
