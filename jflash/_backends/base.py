"""What a back end is, and the steps before and after the backward kernel, which all share."""

import abc
import dataclasses
import enum
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jflash._jax.numbers import Numeric, accumulator_dtype, column
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Direction, Gradients, Problem, Result
from jflash._problem.spoiling import with_nan
from jflash._schedule.walks import TileShape


@dataclasses.dataclass(frozen=True)
class Device:
    """The kind of device that a call will run on.

    Attributes:
      platform: JAX's name for it: "cpu", "gpu" or "tpu".
      kind: Its model.
      capability: An NVIDIA GPU's compute capability, as 86 for 8.6. 0 for any other device.
      cores: A GPU's multiprocessors.
      is_hypothetical: Whether it is only asked about. Its machine then counts as having the
        packages that the kernels need.
    """

    platform: str
    kind: str
    capability: int = 0
    cores: int = 1
    is_hypothetical: bool = False


#: How several blocks come to share the keys of one row of tiles.
Splitting: TypeAlias = Literal["stream-K", "long rows"]


class ForwardLaunch(NamedTuple):
    """What `explain` reports of a forward pass. `Explanation` describes the fields."""

    tile_shape: tuple[int, int] | None
    packed_heads: int = 1
    splitting: Splitting | None = None
    gathering: str | None = None


class Pass(enum.Enum):
    """What a program may ask of a back end."""

    FORWARD = "forward"
    #: It reads what the same back end's forward pass stored. Both must make each logit alike to
    #: the last bit, so a call that is differentiated gets one back end for the two.
    BACKWARD = "backward"
    #: The forward pass with its tangents.
    TANGENT = "tangent"
    #: The tangent of the backward pass.
    CURVATURE = "curvature"
    #: Any other derivative. JAX makes it of a back end that `is_differentiable`.
    HIGHER = "higher"


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """The kernels for one kind of device.

    The problems that it runs have one batch axis, one device's share of the batch rows and heads,
    a positive scale, and no size that is zero.

    Attributes:
      device: Decides the tiles and the machine code.
      is_differentiable: Whether JAX will differentiate its passes. It then needs neither `tangent`
        nor `curvature`.
    """

    device: Device
    is_differentiable: bool = False

    #: What users give as `implementation`.
    name: ClassVar[str]
    #: The fields of `Terms` that its kernels apply. A call with any other passes it by.
    score_terms: ClassVar[frozenset[str]] = frozenset()
    #: Head sizes are padded to a multiple of this before it sees them.
    head_multiple: ClassVar[int] = 1
    #: Whether `jax.export` takes its kernels.
    is_exportable: ClassVar[bool] = True

    @abc.abstractmethod
    def unsupported(self, problem: Problem, which: Pass) -> str | None:
        """Why it cannot run this pass, in words for the user, or None if it can.

        `problem` is the whole call, before sharding and folding. It holds only shapes and dtypes,
        and a symbolic size stands there as 1. Its `wanted` names the terms' arrays that the passes
        after `Pass.BACKWARD` differentiate by.
        """

    def slower(self, problem: Problem, is_training: bool) -> str | None:
        """Why a later back end, other than XLA, should have this problem if it can serve."""
        return None

    def with_partner(self, later: "Backend") -> "Backend":
        """The same back end, told of a later one, other than XLA, that can serve the call too."""
        return self

    @abc.abstractmethod
    def tile(self, problem: Problem) -> TileShape:
        """The tiles of `forward`."""

    def forward_launch(self, problem: Problem) -> ForwardLaunch:
        """What `forward` would launch. It gets the same problem, and must load no compiler."""
        return ForwardLaunch(self.tile(problem)[:2])

    @abc.abstractmethod
    def forward(self, problem: Problem) -> Result:
        """The results, in the types of `result_shapes`."""

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        """The gradients, in the types of `gradient_shapes`. Only for `Pass.BACKWARD`."""
        raise NotImplementedError(f"the {self.name} back end has no backward pass")

    def tangent(self, problem: Problem, tangents: Gradients) -> tuple[Result, Result]:
        """`forward`, and the tangents of its output and lse. Only for `Pass.TANGENT`.

        `tangents` has those of the problem's arrays that are not zeros.
        """
        raise NotImplementedError(f"the {self.name} back end has no kernel for tangents")

    def curvature(
        self, problem: Problem, result: Result, d_result: Result, direction: Direction
    ) -> Gradients:
        """The tangents of what `backward` returns. Only for `Pass.CURVATURE`."""
        raise NotImplementedError(f"the {self.name} back end has no kernel for second derivatives")

    def head_multiple_for(self, problem: Problem) -> int:
        """`head_multiple`, for a problem that may have 8-bit keys or a joint pool."""
        return self.head_multiple

    def spoils_in_forward(self, problem: Problem) -> bool:
        """Whether `forward` puts NaN into the output of `problem.spoiled`, which saves a launch."""
        return False

    def spoil(self, x: jax.Array, flags: jax.Array) -> jax.Array:
        """[B, tokens, heads, size] with NaN in the tokens flagged in [B or 1, tokens or 1]."""
        return with_nan(x, flags)


def result_shapes(problem: Problem) -> Result:
    """The shapes and dtypes of what `Backend.forward` returns."""
    B, T, _, N, _, _, Hv = problem.sizes
    out = jax.ShapeDtypeStruct((B, T, N, Hv), problem.query.dtype)
    lse = jax.ShapeDtypeStruct((B, N, T), accumulator_dtype(out.dtype))
    return Result(
        out,
        lse,
        out if problem.wants_out_correction else None,
        Normaliser(lse, lse) if problem.wants_normaliser else None,
        lse if problem.wants_max_logits else None,
    )


def safe_normaliser(result: Result, rows: int) -> Normaliser:
    """As [B, N, rows], with `rows` at least T. Its `log_sum` has the derivative of lse.

    Rows that see no key, or lie past T, get a `log_sum` of +inf. Their weights are then 0, not NaN.
    """
    peak, log_sum = lax.stop_gradient(result.normaliser)
    is_empty = result.lse == -jnp.inf
    lse = jnp.where(is_empty, 0, result.lse)
    log_sum = jnp.where(is_empty, jnp.inf, log_sum + (lse - lax.stop_gradient(lse)))
    spare = (0, 0), (0, 0), (0, rows - peak.shape[2])
    return Normaliser(jnp.pad(peak, spare), jnp.pad(log_sum, spare, constant_values=jnp.inf))


def delta_of(
    result: Result, d_result: Result, rows: int, row_sums: jax.Array | None = None
) -> jax.Array:
    """rowsum(O * dO) - dlse as [B, N, rows], and 0 for rows that see no key or lie past T.

    `row_sums`, if given, stands for rowsum(O * dO).
    """
    lse = result.lse
    if row_sums is None:
        out = result.out.astype(lse.dtype)
        if result.out_correction is not None:
            out += result.out_correction.astype(lse.dtype)
        row_sums = (out * d_result.out.astype(lse.dtype)).sum(-1).swapaxes(1, 2)
    delta = jnp.where(lse == -jnp.inf, 0, row_sums - d_result.lse)
    return jnp.pad(delta, ((0, 0), (0, 0), (0, rows - lse.shape[2])))


def sink_weights(problem: Problem, result: Result, rows: int) -> jax.Array:
    """The share of each query's softmax that its sink takes, [B, N, rows]."""
    peak, log_sum = safe_normaliser(result, rows)
    logit = lax.stop_gradient(jnp.where(log_sum == jnp.inf, 0, peak * problem.logit_factor))
    return jnp.exp((problem.terms.sinks[..., None].astype(logit.dtype) - logit) - log_sum)


def sink_gradient(problem: Problem, result: Result, delta: jax.Array) -> Gradients:
    """The sinks' entry in the gradients, if it is wanted."""
    if "sinks" not in problem.wanted:
        return {}
    per_row = -(sink_weights(problem, result, delta.shape[2]) * delta).sum(2)
    return {"sinks": sum_like(per_row, problem.terms.sinks)}


def sum_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """The gradient of `like`, from that of its broadcast to `x`'s shape."""
    axes = [axis for axis, size in enumerate(like.shape) if size != x.shape[axis]]
    return x.sum(axes, keepdims=True).astype(like.dtype)


def gradient_shapes(problem: Problem) -> dict[str, Any]:
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in problem.arrays().items()}
    if problem.is_unrounded:
        for name in ("query", "key", "value"):
            shapes[name] = shapes[name].update(dtype=accumulator_dtype(problem.query.dtype))
    return shapes


def sum_heads(gradient: jax.Array, K: int) -> jax.Array:
    """Adds up the unrounded parts of each key/value head's gradient, which lie side by side."""
    B, S, heads, size = gradient.shape
    return gradient if heads == K else gradient.reshape(B, S, K, -1, size).sum(3)


def finish_gradient(accumulated: jax.Array, like: Any, scale: Numeric) -> jax.Array:
    """The post-process: drops what lies past the shape of `like`, scales, and rounds once."""
    kept = lax.slice(accumulated, (0,) * like.ndim, like.shape)
    return (kept * column(scale, kept.dtype)[..., None, None]).astype(like.dtype)
