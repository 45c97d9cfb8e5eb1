"""The Hopper back end: warp-specialised, persistent kernels in Pallas Mosaic GPU."""

import dataclasses
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.base import Device, result_shapes
from jflash._backends.hopper import score_mod, tuning
from jflash._backends.hopper.lowering import Launch
from jflash._backends.xla import Xla
from jflash._problem import Gradients, Problem, Result, Sizes
from jflash._schedule import TileShape
from jflash._terms import Terms

_OLDEST_JAX = (0, 11, 2)
_ON_CPU = Xla(Device("cpu", "cpu"))


@dataclasses.dataclass(frozen=True)
class Hopper:
    device: Device
    is_required: bool
    name = "hopper"
    head_multiple = 8  # TMA needs each head to start on 16 bytes.

    def unsupported(self, sizes: Sizes, dtype: Any, terms: Terms) -> str | None:
        if not self.device.is_hopper:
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
        if max(sizes.H, sizes.Hv) > 256:
            return f"it takes head sizes up to 256, and query has {sizes.H} and value {sizes.Hv}"
        if terms.slopes is not None and sizes.S > 2**24:
            return f"it takes ALiBi on up to 2**24 keys, and key has {sizes.S}"
        try:
            if terms.score_mod is not None:
                score_mod.split(terms.score_mod.program)
        except score_mod.Unsupported as reason:
            return str(reason)
        return None

    def tile(self, problem: Problem) -> TileShape:
        return tuning.forward(problem).tile

    def forward(self, problem: Problem) -> Result:
        # Imported here, so that `import jflash` does not load Pallas.
        from jflash._backends.hopper.forward import forward

        return self._launch(forward, _ON_CPU.forward)((problem,), result_shapes(problem))

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        from jflash._backends.hopper.backward import backward

        like = problem.arrays()
        return self._launch(backward, _ON_CPU.backward)((problem, result, d_result), like)

    def _launch(self, kernel: Any, fallback: Any) -> Launch:
        return Launch(kernel, self.device.cores, None if self.is_required else fallback)
