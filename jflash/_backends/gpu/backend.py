"""What the GPU back ends share: each kernel is a function of its operands and the device."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends import gathered
from jflash._backends.base import Backend, Device, ForwardLaunch, Pass
from jflash._backends.gathered import Route
from jflash._backends.gpu import limits
from jflash._jax.numbers import INT32_MAX
from jflash._problem.problem import Direction, Gradients, Problem, Result

#: XLA rewrites an array of up to this many elements in about the time of a kernel's launch.
FEW_ELEMENTS = 2**21

Results = TypeVar("Results")


class GpuKernels(NamedTuple):
    """What `Backend`'s methods of the same names run. `spoil` takes [rows, size] and [rows]."""

    forward: Callable[[Problem, Device], Result]
    backward: Callable[[Problem, Result, Result, Device], Gradients]
    tangent: Callable[[Problem, Gradients, Device], tuple[Result, Result]]
    curvature: Callable[[Problem, Result, Result, Direction, Device], Gradients]
    spoil: Callable[[jax.Array, jax.Array, Device], jax.Array]


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    """A back end whose passes are kernels for NVIDIA's GPUs."""

    head_multiple = 8  # Wide loads need each head to start on 16 bytes.

    @abc.abstractmethod
    def cannot_run(self, problem: Problem) -> str | None:
        """Why neither the forward nor the backward kernel can, or None if both can."""

    @abc.abstractmethod
    def widest_for_derivatives(self, problem: Problem) -> int:
        """The largest head size of `tangent` and `curvature`, whose blocks hold twice as much."""

    @abc.abstractmethod
    def kernels(self) -> GpuKernels:
        """They are imported here, so that `import jflash` loads no compiler."""

    def unsupported(self, problem: Problem, which: Pass) -> str | None:
        if (reason := self.cannot_run(problem)) or which in (Pass.FORWARD, Pass.BACKWARD):
            return reason
        if which is Pass.HIGHER:
            return "it has no kernel for this higher derivative"
        widest = self.widest_for_derivatives(problem)
        if (size := max(problem.sizes.H, problem.sizes.Hv)) > widest:
            return f"its tangents and second derivatives take head sizes up to {widest}, not {size}"
        return (limits.no_tangent if which is Pass.TANGENT else limits.no_curvature)(problem)

    def head_multiple_for(self, problem: Problem) -> int:
        """As many bytes in 8 bits. A joint pool's keys must end where a product's step does."""
        return 16 if problem.is_quantised or problem.kv.is_joint else self.head_multiple

    @abc.abstractmethod
    def spoils_in_kernel(self, problem: Problem) -> bool:
        """`spoils_in_forward`, for a problem that goes by tiles."""

    def spoils_in_forward(self, problem: Problem) -> bool:
        is_tiled = self.route(problem, problem.is_for_backward) is Route.TILES
        return is_tiled and self.spoils_in_kernel(problem)

    def route(self, problem: Problem, is_training: bool) -> Route:
        return gathered.route(problem, self.device, is_training)

    def tiled_launch(self, problem: Problem) -> ForwardLaunch:
        """`forward_launch`, for a problem that goes by tiles."""
        return super().forward_launch(problem)

    def forward_launch(self, problem: Problem) -> ForwardLaunch:
        with jax.numpy_dtype_promotion("standard"):
            if (route := self.route(problem, problem.is_for_backward)) is Route.TILES:
                return self.tiled_launch(problem)
            return gathered.launch_of(problem, route)

    def forward(self, problem: Problem) -> Result:
        with jax.numpy_dtype_promotion("standard"):  # Schedules mix flags, counts and shares.
            if self.route(problem, problem.is_for_backward) is Route.TILES:
                return self.launch(self.kernels().forward, problem)
            return self.gathered_forward(problem)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        with jax.numpy_dtype_promotion("standard"):
            if self.route(problem, is_training=True) is Route.TILES:
                return self.launch(self.kernels().backward, problem, result, d_result)
            return self.gathered_backward(problem, result, d_result)

    def tangent(self, problem: Problem, tangents: Gradients) -> tuple[Result, Result]:
        if "sinks" in tangents:  # Without keys, the kernels would give a sink of -inf all weight.
            of_sinks = jnp.where(problem.terms.sinks == -jnp.inf, 0, tangents["sinks"])
            tangents = tangents | {"sinks": of_sinks}
        with jax.numpy_dtype_promotion("standard"):
            return self.launch(self.kernels().tangent, problem, tangents)

    def curvature(
        self, problem: Problem, result: Result, d_result: Result, direction: Direction
    ) -> Gradients:
        with jax.numpy_dtype_promotion("standard"):
            return self.launch(self.kernels().curvature, problem, result, d_result, direction)

    def gathered_forward(self, problem: Problem) -> Result:
        """`forward`, for a problem that does not go by tiles."""
        if gathered.can_read_in_place(problem):
            return gathered.forward_in_place(self, problem)
        return gathered.forward_on_copies(self, problem)

    def gathered_backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        return gathered.backward_on_copies(self, problem, result, d_result)

    def spoil(self, x: jax.Array, flags: jax.Array) -> jax.Array:
        """XLA would rewrite all of `x`, though as a rule no flag is set. A kernel skips that."""
        B, tokens, heads, size = x.shape
        if x.size <= FEW_ELEMENTS or size % self.head_multiple or B * tokens >= INT32_MAX - 64:
            return super().spoil(x, flags)
        rows = x.reshape(B * tokens, heads * size)
        row_flags = jnp.broadcast_to(flags, (B, tokens)).ravel()
        return self.launch(self.kernels().spoil, rows, row_flags).reshape(x.shape)

    def launch(self, kernel: Callable[..., Results], *operands: object) -> Results:
        """Traces one of its `kernels` into the program."""
        return kernel(*operands, self.device)


def shapes_of(tree: Any) -> Any:
    """A pytree with each array replaced by its type."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
