"""Lowers a program for an H200, on a machine without one."""

import pathlib

import jax
from jax.experimental import topologies

from jflash._backends.mosaic import lowering_cache
from tests.support.embedded.programs import spare_donations

DESCRIPTION = pathlib.Path(__file__).with_name("h200.txtpb").read_text()


def cards(count=1, description=DESCRIPTION):
    """Devices that JAX can compile for, and that run nothing."""
    jax.devices()  # This loads the CUDA plugin.
    options = {"target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(platform="cuda", **options).devices


def lower(function, arguments):
    sharding = jax.NamedSharding(jax.sharding.Mesh(cards(), "gpu"), jax.P())
    shapes = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(lambda: arguments))
    with spare_donations():
        return function.lower(*shapes)


def forget_kernels():
    """For a test that changes how they are traced."""
    lowering_cache._lowered.cache_clear()
    jax.clear_caches()
