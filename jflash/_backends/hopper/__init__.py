"""The Hopper back end: warp-specialised, persistent kernels in Pallas Mosaic GPU.

`forward` and `backward` launch the kernels, which are built from the parts in `mosaic`. `import
jflash` loads this module, `division` and `tuning`, so none may load Pallas.
"""

import dataclasses
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jflash._backends import gathered
from jflash._backends.base import Backend, ForwardLaunch
from jflash._backends.gathered import Route
from jflash._backends.gpu import limits
from jflash._backends.gpu.backend import GpuBackend, GpuKernels, Results
from jflash._backends.hopper import derivative_tuning, tuning
from jflash._backends.hopper.division import Division
from jflash._backends.mosaic.lowering_cache import lowered_once
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import TileShape

_OLDEST_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Hopper(GpuBackend):
    """It has no backward kernel for lists, and leaves that pass to its `partner` if it has one."""

    partner: GpuBackend | None = None

    name = "hopper"
    score_terms = frozenset({"soft_cap", "bias", "slopes", "score_mod", "sinks", "dropout"})

    def cannot_run(self, problem: Problem) -> str | None:
        dtype = problem.query.dtype
        terms = problem.terms
        if self.device.capability != 90:
            return f"it needs a GPU of compute capability 9.0 (H100, H200), not {self.device.kind}"
        if jax.__version_info__ < _OLDEST_JAX:
            oldest = ".".join(map(str, _OLDEST_JAX))
            return (
                f"it needs JAX {oldest} or later (on Python 3.12 or later), not {jax.__version__}"
            )
        if not self.device.is_hypothetical and importlib.util.find_spec("absl") is None:
            return "Mosaic GPU needs the absl-py package, which jflash's cuda extra installs"
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 and float16, and query is {dtype}"
        if problem.is_quantised and {x.itemsize for x in problem.kv.dtypes} != {1}:
            return "it takes keys and values of 8 bits only if both are"
        return limits.unfit_score_mod(terms) or limits.too_large(problem.sizes, terms)

    def widest_for_derivatives(self, problem: Problem) -> int:
        return derivative_tuning.WIDEST

    def tile(self, problem: Problem) -> TileShape:
        return (tuning.narrow(problem) or tuning.forward(problem, self.device.cores)).tile

    def tiled_launch(self, problem: Problem) -> ForwardLaunch:
        return Division.of(problem, self.device.cores).launch

    def slower(self, problem: Problem, is_training: bool) -> str | None:
        sizes = problem.sizes
        if problem.batch_invariant:  # Another back end would give other bits.
            return None
        route = gathered.route(problem, self.device, is_training, may_go_by_key=True)
        # Only without a soft cap do both back ends make a logit alike to the last bit.
        trains_alone = is_training and problem.terms.soft_cap is not None
        if route is Route.BY_KEY or (route is Route.BY_QUERY and trains_alone):
            return "Triton has kernels of its own for so fine a selection"
        # Most of each of its larger tiles would be empty.
        is_short = max(sizes.lengths) <= 64 and max(sizes.H, sizes.Hv) <= 32
        return "Triton is faster on sequences this short" if is_short else None

    def with_partner(self, later: Backend) -> "Hopper":
        assert isinstance(later, GpuBackend)
        return dataclasses.replace(self, partner=later)

    def gathered_backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        if self.partner is None:
            return super().gathered_backward(problem, result, d_result)
        return self.partner.gathered_backward(problem, result, d_result)

    def spoils_in_kernel(self, problem: Problem) -> bool:
        return problem.visibility.boundaries is not None or tuning.pack(problem) is not None

    def kernels(self) -> GpuKernels:
        from jflash._backends.hopper.backward import run as backward
        from jflash._backends.hopper.curvature import HopperCurvature
        from jflash._backends.hopper.forward import forward
        from jflash._backends.hopper.tangent import tangent
        from jflash._backends.mosaic.spoil import spoil

        return GpuKernels(forward, backward, tangent, HopperCurvature.run, spoil)

    def launch(self, kernel: Callable[..., Results], *operands: object) -> Results:
        return lowered_once(kernel, *operands, device=self.device)
