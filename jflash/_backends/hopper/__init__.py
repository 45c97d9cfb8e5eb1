"""The Hopper back end: warp-specialised, persistent kernels in Pallas Mosaic GPU."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.gpu import rules, score_mod
from jflash._backends.gpu.lowering import GpuBackend
from jflash._backends.hopper import tuning
from jflash._backends.hopper.lowering import lowered_once
from jflash._problem import Problem, Sizes
from jflash._schedule import TileShape
from jflash._terms import Terms

_OLDEST_JAX = (0, 11, 2)


class Hopper(GpuBackend):
    name = "hopper"

    def unsupported(self, sizes: Sizes, dtype: Any, terms: Terms) -> str | None:
        if self.device.capability != 90:
            return f"it needs a GPU of compute capability 9.0 (H100, H200), not {self.device.kind}"
        if jax.__version_info__ < _OLDEST_JAX:
            oldest = ".".join(map(str, _OLDEST_JAX))
            return (
                f"it needs JAX {oldest} or later (on Python 3.12 or later), not {jax.__version__}"
            )
        if importlib.util.find_spec("absl") is None:
            return "Mosaic GPU needs the absl-py package, which jflash's cuda extra installs"
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"it takes bfloat16 and float16, and query is {dtype}"
        try:
            if terms.score_mod is not None:
                score_mod.split(terms.score_mod.program)
        except score_mod.Unsupported as reason:
            return str(reason)
        return rules.too_large(sizes, terms)

    def tile(self, problem: Problem) -> TileShape:
        return tuning.forward(problem).tile

    def on_gpu(self, which: str) -> Callable[..., Any]:
        # Imported here, so that `import jflash` does not load Pallas.
        from jflash._backends.hopper.backward import Backward
        from jflash._backends.hopper.forward import forward
        from jflash._backends.hopper.spoil import spoil

        passes: dict[str, Callable[..., Any]] = {
            "forward": forward,
            "backward": Backward.run,
            "spoil": spoil,
        }
        return functools.partial(lowered_once, passes[which])
