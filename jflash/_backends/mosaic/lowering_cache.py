"""Traces and lowers a pass once a process for each shape.

Mosaic GPU puts a serial number in each lowering, so each would also be compiled anew. JAX alone
would lower a kernel again for each program, and on sharded arrays for each layer.
"""

import functools
from collections.abc import Callable

import jax
from jax import export
from jax.sharding import AbstractMesh, use_abstract_mesh
from jax.tree_util import PyTreeDef

from jflash._backends.base import Device
from jflash._backends.gpu.backend import Results, shapes_of


def lowered_once(kernel: Callable[..., Results], *operands: object, device: Device) -> Results:
    """`kernel(*operands, device)`, for operands that are pytrees of arrays."""
    arrays, structure = jax.tree.flatten(operands)
    return _lowered(kernel, device, structure, shapes_of(tuple(arrays))).call(*arrays)


@functools.lru_cache(maxsize=256)
def _lowered(
    kernel: Callable[..., object],
    device: Device,
    structure: PyTreeDef,
    shapes: tuple[jax.ShapeDtypeStruct, ...],
) -> export.Exported:
    def flat(*arrays: jax.Array) -> object:
        return kernel(*jax.tree.unflatten(structure, arrays), device)

    # Pallas keeps a kernel's references in its jaxpr, which JAX's leak checker would report.
    with use_abstract_mesh(AbstractMesh((), ())), jax.check_tracer_leaks(False):
        return export.export(jax.jit(flat), platforms=["cuda"])(*shapes)
