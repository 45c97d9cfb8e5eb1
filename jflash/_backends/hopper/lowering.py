"""Makes a kernel one JAX primitive, which is traced and lowered once a process for each shape.

Mosaic GPU puts a serial number in each lowering, so each would also be compiled anew. JAX alone
would lower a kernel again for each program, and on sharded arrays for each layer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import export
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, use_abstract_mesh


class Launch(NamedTuple):
    """`kernel(*operands, multiprocessors)` on a GPU, and `fallback(*operands)` anywhere else.

    Tracers do not say where they live: on a machine with a GPU they may still be on the CPU.
    """

    kernel: Callable[..., Any]
    multiprocessors: int
    fallback: Callable[..., Any] | None

    def __call__(self, operands: tuple[Any, ...], results: Any) -> Any:
        """Runs it. `results` has the shapes and dtypes of what it returns."""
        arrays, structure = jax.tree.flatten(operands)
        shapes = _shapes(jax.tree.leaves(results))
        outputs = _launch_p.bind(*arrays, launch=self, structure=structure, results=shapes)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _shapes(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


@functools.lru_cache(maxsize=256)
def _lowered(
    kernel: Callable[..., Any], multiprocessors: int, structure: Any, shapes: Any
) -> export.Exported:
    def flat(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(kernel(*jax.tree.unflatten(structure, arrays), multiprocessors))

    # Pallas keeps a kernel's references in its jaxpr, which JAX's leak checker would report.
    with use_abstract_mesh(AbstractMesh((), ())), jax.check_tracer_leaks(False):
        return export.export(jax.jit(flat), platforms=["cuda"])(*shapes)


def _on_gpu(*arrays: jax.Array, launch: Launch, structure: Any, **_: Any) -> list[jax.Array]:
    return _lowered(launch.kernel, launch.multiprocessors, structure, _shapes(arrays)).call(*arrays)


def _elsewhere(*arrays: jax.Array, launch: Launch, structure: Any, **_: Any) -> list[jax.Array]:
    if launch.fallback is None:
        raise ValueError("implementation='hopper' needs its arrays on a GPU, and they are not")
    return jax.tree.leaves(launch.fallback(*jax.tree.unflatten(structure, arrays)))


def _types(*_: Any, results: Any, **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in results]


# It needs no eager rule: a back end only runs under `jax.jit`, even where that is disabled.
_launch_p = Primitive("jflash_hopper")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_types)
mlir.register_lowering(_launch_p, mlir.lower_fun(_on_gpu), platform="cuda")
mlir.register_lowering(_launch_p, mlir.lower_fun(_elsewhere))
