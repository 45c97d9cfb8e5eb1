"""Makes a pass of GPU kernels one JAX primitive, which the XLA back end replaces on a CPU.

Tracers do not say where they live: on a machine with a GPU they may still be on the CPU.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jflash._backends.base import Backend, Device, gradient_shapes, result_shapes
from jflash._backends.xla import Xla, warn_of_xla
from jflash._problem import Gradients, Problem, Result

_ON_CPU = Xla(Device("cpu", "cpu"))


@dataclasses.dataclass(frozen=True)
class GpuBackend:
    """Attributes:
    device: Decides the tiles and the machine code.
    is_required: Whether the user named it, so that nothing may replace it.
    for_export: What replaces it under `jax.export`, if that refuses its kernels.
    """

    device: Device
    is_required: bool
    for_export: Backend | None = None
    name: ClassVar[str]
    head_multiple = 8  # Each head must start on 16 bytes.

    def on_gpu(self, which: str) -> Callable[..., Any]:
        """What the method of this name runs. It takes the device after the usual arguments."""
        raise NotImplementedError

    def forward(self, problem: Problem) -> Result:
        return self._launch("forward", (problem,), result_shapes(problem))

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        return self._launch("backward", (problem, result, d_result), gradient_shapes(problem))

    def _launch(self, which: str, operands: tuple[Any, ...], results: Any) -> Any:
        """`results` has the shapes and dtypes of what the pass returns."""
        arrays, structure = jax.tree.flatten(operands)
        shapes = shapes_of(tuple(jax.tree.leaves(results)))
        outputs = _launch_p.bind(
            *arrays, backend=self, which=which, structure=structure, results=shapes
        )
        return jax.tree.unflatten(jax.tree.structure(results), outputs)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _on_gpu(*arrays: jax.Array, backend: GpuBackend, which: str, structure: Any, **_: Any) -> Any:
    operands = jax.tree.unflatten(structure, arrays)
    return jax.tree.leaves(backend.on_gpu(which)(*operands, backend.device))


def _lower_on_gpu(context: Any, *arrays: Any, backend: GpuBackend, **parameters: Any) -> Any:
    if backend.for_export is None or not context.module_context.lowering_parameters.for_export:
        return mlir.lower_fun(_on_gpu)(context, *arrays, backend=backend, **parameters)
    if backend.for_export.name == "xla":
        warn_of_xla(f"jax.export refuses the {backend.name} kernels")
    return mlir.lower_fun(_run)(context, *arrays, backend=backend.for_export, **parameters)


def _run(*arrays: jax.Array, backend: Backend, which: str, structure: Any, **_: Any) -> Any:
    return jax.tree.leaves(getattr(backend, which)(*jax.tree.unflatten(structure, arrays)))


def _elsewhere(*arrays: jax.Array, backend: GpuBackend, **parameters: Any) -> Any:
    if backend.is_required:
        raise ValueError(
            f"implementation={backend.name!r} needs its arrays on a GPU, and they are not"
        )
    return _run(*arrays, backend=_ON_CPU, **parameters)


def _types(*_: Any, results: Any, **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in results]


# It needs no eager rule: a back end only runs under `jax.jit`, even where that is disabled.
_launch_p = Primitive("jflash_gpu")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(_types)
mlir.register_lowering(_launch_p, _lower_on_gpu, platform="cuda")
mlir.register_lowering(_launch_p, mlir.lower_fun(_elsewhere))
