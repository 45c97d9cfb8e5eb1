"""Traces and lowers a pass once a process for each shape.

Mosaic GPU puts a serial number in each lowering, so each would also be compiled anew. JAX alone
would lower a kernel again for each program, and on sharded arrays for each layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import export
from jax.sharding import AbstractMesh, use_abstract_mesh

from jflash._backends.base import Device
from jflash._backends.gpu.backend import Results, shapes_of


def lowered_once(kernel: Callable[..., Results], *arguments: Any) -> Results:
    """`kernel(*arguments)`. The last argument is the device."""
    arrays, structure = jax.tree.flatten(arguments[:-1])
    return _lowered(kernel, arguments[-1], structure, shapes_of(tuple(arrays))).call(*arrays)


@functools.lru_cache(maxsize=256)
def _lowered(
    kernel: Callable[..., Any], device: Device, structure: Any, shapes: Any
) -> export.Exported:
    def flat(*arrays: jax.Array) -> Any:
        return kernel(*jax.tree.unflatten(structure, arrays), device)

    # Pallas keeps a kernel's references in its jaxpr, which JAX's leak checker would report.
    with use_abstract_mesh(AbstractMesh((), ())), jax.check_tracer_leaks(False):
        return export.export(jax.jit(flat), platforms=["cuda"])(*shapes)
