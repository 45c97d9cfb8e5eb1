"""What the GPU back ends share: a pass is a function of its operands and the device."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jflash._backends.base import Device, gradient_shapes, result_shapes
from jflash._problem import Gradients, Problem, Result
from jflash._spoiled import with_nan
from jflash._static import INT32_MAX

#: XLA rewrites an array of up to this many elements in about the time of a kernel's launch.
FEW_ELEMENTS = 2**21


@dataclasses.dataclass(frozen=True)
class GpuBackend:
    """Attributes:
    device: Decides the tiles and the machine code.
    """

    device: Device
    name: ClassVar[str]
    head_multiple = 8  # Each head must start on 16 bytes.
    is_differentiable = False

    def on_gpu(self, which: str) -> Callable[..., Any]:
        """What the method of this name runs. It takes the device after the usual arguments."""
        raise NotImplementedError

    def forward(self, problem: Problem) -> Result:
        return self._launch("forward", (problem,), result_shapes(problem))

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        return self._launch("backward", (problem, result, d_result), gradient_shapes(problem))

    def spoil(self, x: jax.Array, flags: jax.Array) -> jax.Array:
        """XLA would rewrite all of `x`, though as a rule no flag is set. A kernel skips that."""
        B, tokens, heads, size = x.shape
        if x.size <= FEW_ELEMENTS or size % self.head_multiple or B * tokens >= INT32_MAX - 64:
            return with_nan(x, flags)
        flat = x.reshape(B * tokens, heads * size), jnp.broadcast_to(flags, (B, tokens)).ravel()
        return self._launch("spoil", flat, flat[0]).reshape(x.shape)

    def _launch(self, which: str, operands: tuple[Any, ...], results: Any) -> Any:
        """`results` has the structure of what the pass returns."""
        outputs = jax.tree.leaves(self.on_gpu(which)(*operands, self.device))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
