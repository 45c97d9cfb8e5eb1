"""The ways to differentiate a function that returns out and lse, with no loss around it.

Each takes `(f, arrays, cotangents, tangents)`. `f` takes a dict like `arrays`, and `tangents` has
some of its names, and perhaps "d_out" and "d_lse". What it leaves out is a symbolic zero to JAX.
"""

from typing import Any, NamedTuple

import jax
from jax import lax

COTANGENTS = "d_out", "d_lse"


class Derivatives(NamedTuple):
    """With J for the Jacobian, c for the cotangents, and a dot for a tangent. Some are None."""

    results: Any
    tangents: Any  # J ẋ
    gradients: Any = None  # Jᵀ c, by name
    curvature: Any = None  # The tangent of the gradients, J̇ᵀ c + Jᵀ ċ, by name


def _among(names, x):
    return {name: x[name] for name in names if name in x}


def _named(cotangents):
    return dict(zip(COTANGENTS, cotangents, strict=True))


def push_forward(f, arrays, tangents):
    moving = _among(arrays, tangents)
    return jax.jvp(lambda x: f(arrays | x), [_among(moving, arrays)], [moving])


def _pulled(f, arrays, cotangents):
    results, pull_back = jax.vjp(f, arrays)
    return results, *pull_back(tuple(cotangents))


def jvp(f, arrays, cotangents, tangents):
    return Derivatives(*push_forward(f, arrays, tangents))


def meanflow(f, arrays, cotangents, tangents, push=push_forward):
    """The gradient of a function of the results and of their tangents, which are held fixed."""

    def step(arrays):
        results, pushed = push(f, arrays, tangents)
        return results, lax.stop_gradient(pushed)

    results, pull_back, pushed = jax.vjp(step, arrays, has_aux=True)
    return Derivatives(results, pushed, *pull_back(tuple(cotangents)))


def forward_over_reverse(f, arrays, cotangents, tangents):
    def both_passes(x):
        return _pulled(f, _among(arrays, x), (x[name] for name in COTANGENTS))

    (results, gradients), (pushed, curvature) = push_forward(
        both_passes, arrays | _named(cotangents), tangents
    )
    return Derivatives(results, pushed, gradients, curvature)


def reverse_over_reverse(f, arrays, cotangents, tangents):
    """As for a loss with a penalty on its gradients. Their cotangents are the `tangents`."""

    def both_passes(arrays, cotangents):
        results, gradients = _pulled(f, arrays, cotangents)
        return _among(tangents, gradients | _named(results)), (results, gradients)

    _, pull_back, (results, gradients) = jax.vjp(both_passes, arrays, cotangents, has_aux=True)
    curvature, pushed = pull_back(tangents)
    return Derivatives(results, pushed, gradients, curvature)


def reverse_over_forward(f, arrays, cotangents, tangents, push=push_forward):
    """The gradient of a tangent. That by the arrays' tangents is the usual one."""

    def pushing(arrays, moving):
        results, pushed = push(f, arrays, moving)
        return (pushed, _among(tangents, _named(results))), results

    moving = _among(arrays, tangents)
    (pushed, _), pull_back, results = jax.vjp(pushing, arrays, moving, has_aux=True)
    curvature, gradients = pull_back((tuple(cotangents), _among(COTANGENTS, tangents)))
    return Derivatives(results, pushed, gradients, curvature)


FIRST_ORDER = jvp, meanflow
SECOND_ORDER = forward_over_reverse, reverse_over_reverse, reverse_over_forward
WAYS = {way.__name__: way for way in (*FIRST_ORDER, *SECOND_ORDER)}
#: These need `forward_mode=True`.
IN_FORWARD_MODE = jvp, meanflow, reverse_over_forward
