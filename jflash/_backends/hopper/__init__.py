"""The Hopper back end: warp-specialised, persistent kernels in Pallas Mosaic GPU."""

import dataclasses
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Device
from jflash._backends.hopper import tuning
from jflash._backends.xla import Xla
from jflash._masks import Visibility
from jflash._problem import Gradients, Problem, Result, Sizes
from jflash._schedule import Schedule, by_query
from jflash._sharding import vary_alike

_OLDEST_JAX = (0, 11, 2)
_ON_CPU = Xla(Device("cpu", "cpu"))


@dataclasses.dataclass(frozen=True)
class Hopper:
    device: Device
    is_required: bool
    name = "hopper"
    head_multiple = 8  # TMA needs each head to start on 16 bytes.

    def unsupported(self, sizes: Sizes, dtype: Any) -> str | None:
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
        return None

    def schedule(self, sizes: Sizes, visibility: Visibility) -> Schedule:
        return by_query(visibility, sizes.T, sizes.S, tuning.forward(sizes).tile)

    def forward(self, problem: Problem) -> Result:
        # Imported here, so that `import jflash` does not load Pallas.
        from jflash._backends.hopper.forward import forward

        return self._where_it_runs(forward, _ON_CPU.forward, problem)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        from jflash._backends.hopper.backward import backward

        return self._where_it_runs(backward, _ON_CPU.backward, problem, result, d_result)

    def _where_it_runs(self, kernel: Any, fallback: Any, *operands: Any) -> Any:
        def on_gpu(*operands: Any) -> Any:
            # Under shard_map both branches must vary alike, and a kernel's results do not say.
            return vary_alike((kernel(*operands, self.device.cores), operands))[0]

        if self.is_required:
            return on_gpu(*operands)
        # Tracers do not say where they live: on a machine with a GPU they may be on the CPU.
        return lax.platform_dependent(*operands, cuda=on_gpu, default=fallback)
