"""The Triton back end: kernels for every NVIDIA GPU from Ampere on, called through jax-triton."""

import functools
from importlib.metadata import PackageNotFoundError, version

import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash._backends import gathered
from jflash._backends.base import Device, ForwardLaunch
from jflash._backends.gathered import Route
from jflash._backends.gpu import limits
from jflash._backends.gpu.backend import GpuBackend, GpuKernels
from jflash._backends.triton import derivative_tuning, tuning
from jflash._backends.triton.tiling import Tiling, has_row_tiles
from jflash._jax.numbers import INT32_MAX, ceil_div
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: Later releases of jax-triton fail with Triton 3.6 or with the newest JAX.
_JAX_TRITON = "0.3.1"
_OLDEST_TRITON = (3, 6)


class Triton(GpuBackend):
    name = "triton"
    score_terms = frozenset({"soft_cap", "bias", "slopes", "score_mod", "sinks", "dropout"})
    is_exportable = False

    def cannot_run(self, problem: Problem) -> str | None:
        sizes = problem.sizes
        if reason := cannot_compile(self.device, problem.query.dtype, "query"):
            return reason
        if sizes.B * sizes.N * ceil_div(max(sizes.lengths), tuning.FEWEST_ROWS) > INT32_MAX:
            return f"a GPU's grid cannot hold {sizes.B} batch rows of {sizes.N} such heads"
        terms = problem.terms
        reason = limits.unfit_score_mod(terms) or limits.too_large(sizes, terms)
        return reason if reason or self.device.is_hypothetical else missing_package()

    def widest_for_derivatives(self, problem: Problem) -> int:
        return derivative_tuning.widest(problem)

    def tile(self, problem: Problem) -> TileShape:
        return Tiling.of(problem, self.device).config.tile(Side.QUERY)

    def tiled_launch(self, problem: Problem) -> ForwardLaunch:
        return Tiling.of(problem, self.device).launch(problem, self.device)

    def spoils_in_kernel(self, problem: Problem) -> bool:
        return has_row_tiles(problem)

    def kernels(self) -> GpuKernels:
        from jflash._backends.triton.backward import TritonBackward
        from jflash._backends.triton.curvature import TritonCurvature
        from jflash._backends.triton.forward import forward
        from jflash._backends.triton.spoil import spoil
        from jflash._backends.triton.tangent import tangent

        return GpuKernels(forward, TritonBackward.run, tangent, TritonCurvature.run, spoil)

    def route(self, problem: Problem, is_training: bool) -> Route:
        return gathered.route(problem, self.device, is_training, may_go_by_key=True)

    def gathered_forward(self, problem: Problem) -> Result:
        from jflash._backends.triton import gather_by_key

        if self.route(problem, problem.is_for_backward) is Route.BY_KEY:
            return gather_by_key.forward(problem, self.device)
        return super().gathered_forward(problem)

    def gathered_backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        from jflash._backends.triton import gather_by_key, gather_by_query

        if self.route(problem, is_training=True) is Route.BY_KEY:
            return gather_by_key.backward(problem, result, d_result, self.device)
        if tuning.products(problem) == "16 bits" and gathered.has_few_slots(problem):
            return gather_by_query.backward(problem, result, d_result, self.device)
        return super().gathered_backward(problem, result, d_result)


def cannot_compile(device: Device, dtype: DTypeLike, name: str) -> str | None:
    """Why no kernel runs on this device in this dtype, which is that of the argument `name`."""
    if device.capability < 80:
        wanted = "an NVIDIA GPU of compute capability 8.0 or later"
        return f"it needs {wanted}, not {device.kind}"
    if device.capability not in tuning.TABLES:
        return f"Triton cannot compile for compute capability {device.capability / 10}"
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it takes bfloat16, float16 and float32, and {name} is {dtype}"
    return None


@functools.cache
def missing_package() -> str | None:
    """Why the installed packages cannot compile the kernels, or None if they can."""
    advice = "Install jflash with its triton extra, which its cuda extras include"
    try:
        bridge, compiler = map(version, ("jax-triton", "triton"))
    except PackageNotFoundError as error:
        return f"it needs the {error.name} package. {advice}"
    if bridge != _JAX_TRITON:
        return f"it needs jax-triton {_JAX_TRITON}, not {bridge}. {advice}"
    if tuple(map(int, compiler.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6, not {compiler}. {advice}"
    return None
