"""The Triton back end: kernels for every NVIDIA GPU from Ampere on, called through jax-triton."""

import functools
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.gpu import rules
from jflash._backends.gpu.lowering import GpuBackend
from jflash._backends.triton import tuning
from jflash._problem import Problem, Sizes
from jflash._schedule import TileShape
from jflash._sparse_problem import Product, Softmax
from jflash._static import INT32_MAX, ceil_div
from jflash._terms import Terms

#: Its later releases fail with Triton 3.6 or with the newest JAX.
_JAX_TRITON = "0.3.1"
_OLDEST_TRITON = (3, 6)


class Triton(GpuBackend):
    name = "triton"

    def unsupported(self, sizes: Sizes, dtype: Any, terms: Terms) -> str | None:
        if reason := self.cannot_compile(dtype, "query"):
            return reason
        if terms.score_mod is not None:
            return "it takes no score_mod"
        if sizes.B * sizes.N * ceil_div(max(sizes.T, sizes.S), tuning.FEWEST_ROWS) > INT32_MAX:
            return f"a GPU's grid cannot hold {sizes.B} batch rows of {sizes.N} such heads"
        return rules.too_large(sizes, terms) or missing_package()

    def cannot_compile(self, dtype: Any, name: str) -> str | None:
        """Why no kernel runs on this device in this dtype, which is that of the argument `name`."""
        if self.device.capability < 80:
            wanted = "an NVIDIA GPU of compute capability 8.0 or later"
            return f"it needs {wanted}, not {self.device.kind}"
        if self.device.capability not in tuning.TABLES:
            return f"Triton cannot compile for compute capability {self.device.capability / 10}"
        if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"it takes bfloat16, float16 and float32, and {name} is {dtype}"
        return None

    def product(self, problem: Product) -> jax.Array:
        return self._launch("product", (problem,), problem.result)

    def softmax(self, problem: Softmax) -> jax.Array:
        return self._launch("softmax", (problem,), problem.result)

    def softmax_backward(self, problem: Softmax, d_result: jax.Array) -> tuple[jax.Array, Any]:
        results = problem.blocks, problem.relative
        return self._launch("softmax_backward", (problem, d_result), results)

    def tile(self, problem: Problem) -> TileShape:
        return tuning.of(problem, self.device).forward.tile(0)

    def on_gpu(self, which: str) -> Callable[..., Any]:
        # Imported here, so that `import jflash` does not load Triton.
        from jflash._backends.triton.backward import Backward
        from jflash._backends.triton.forward import forward
        from jflash._backends.triton.sparse.products import product
        from jflash._backends.triton.sparse.softmax import softmax, softmax_backward
        from jflash._backends.triton.spoil import spoil

        passes: dict[str, Callable[..., Any]] = {
            "forward": forward,
            "backward": Backward.run,
            "spoil": spoil,
            "product": product,
            "softmax": softmax,
            "softmax_backward": softmax_backward,
        }
        return passes[which]


@functools.cache
def missing_package() -> str | None:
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
