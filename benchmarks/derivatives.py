"""Tangents and second derivatives of any attention in JAX, by the query, the key and the value.

None of them computes anything outside attention's own rules, so their times are attention's.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax

Attend: TypeAlias = Callable[..., jax.Array]
#: One array for each of the query, the key and the value.
Triple: TypeAlias = tuple[jax.Array, ...]


def jvp(attend: Attend, qkv: Triple, tangents: Triple) -> Sequence[jax.Array]:
    """The output and its tangent."""
    return jax.jvp(attend, qkv, tangents)


def meanflow(
    attend: Attend, qkv: Triple, tangents: Triple, d_out: jax.Array
) -> Sequence[jax.Array]:
    """The output, its tangent, and the gradients of a loss that holds the tangent fixed."""

    def forward(*qkv: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, tangent = jvp(attend, qkv, tangents)
        return out, jax.lax.stop_gradient(tangent)

    out, pull_back, tangent = jax.vjp(forward, *qkv, has_aux=True)
    return out, tangent, *pull_back(d_out)


def forward_over_reverse(attend: Attend, qkv: Triple, vector: Triple) -> Triple:
    """A Hessian-vector product, as the gradient's tangent."""
    return jax.jvp(_gradient(attend), qkv, vector)[1]


def reverse_over_reverse(attend: Attend, qkv: Triple, vector: Triple) -> Triple:
    """The same, as the gradient of the gradient's dot product with the vector."""
    return jax.vjp(_gradient(attend), *qkv)[1](vector)


def _gradient(attend: Attend) -> Callable[..., Triple]:
    """Of half the output's squared norm, whose gradient by the output is the output."""

    def gradient(*qkv: jax.Array) -> Triple:
        out, pull_back = jax.vjp(attend, *qkv)
        return pull_back(out)

    return gradient
