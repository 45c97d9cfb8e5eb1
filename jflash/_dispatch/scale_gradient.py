"""The derivative by a traced scale, in float16.

It is the sum of Q * dQ, over the scale. But dQ is proportional to the scale, so float16 may hold
nothing of it. `Terms.stretch` carries that sum from the unrounded dQ. Back ends never see it.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend, gradient_shapes, sum_like
from jflash._dispatch import reordering
from jflash._problem.problem import Gradients, Problem, Result


def forward(backend: Backend, problem: Problem) -> Result:
    """`backend.forward`, with or without a stretch."""
    result = reordering.forward(backend, _for(backend, problem))
    if result.out.dtype == (dtype := problem.query.dtype):
        return result
    out = result.out.astype(dtype)
    lost = (result.out - out.astype(result.out.dtype)).astype(dtype)
    return result._replace(out=out, out_correction=lost if problem.wants_out_correction else None)


def backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    """`backend.backward`, with or without a stretch."""
    plain = _for(backend, problem)
    stretch = problem.terms.stretch
    d_result = d_result._replace(out=d_result.out.astype(plain.query.dtype))
    found = reordering.backward(backend, plain, result, d_result)
    if stretch is None:
        return found
    d_query = found["query"].astype(jnp.float32)
    found["query"] = d_query * _per_row(stretch)
    found["stretch"] = sum_like((_finite(problem.query) * d_query).sum((1, 2, 3)), stretch)
    return {name: found[name].astype(x.dtype) for name, x in gradient_shapes(problem).items()}


def _for(backend: Backend, problem: Problem) -> Problem:
    """The same problem without its stretch. Only a back end that JAX differentiates applies it."""
    if (stretch := problem.terms.stretch) is None:
        return problem
    plain = dataclasses.replace(
        problem,
        terms=dataclasses.replace(problem.terms, stretch=None),
        wanted=tuple(name for name in problem.wanted if name != "stretch"),
        is_unrounded=problem.is_unrounded or "stretch" in problem.wanted,
    )
    if not backend.is_differentiable:
        return plain
    tensors = {"query": problem.query, "key": problem.key, "value": problem.value}
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), tensors)  # The value may be None.
    wide["query"] += _finite(problem.query) * (_per_row(stretch) - 1)
    return plain.with_arrays(wide)


def _finite(query: jax.Array) -> jax.Array:
    """NaN in an idle query must not reach a sum over all queries."""
    return jnp.where(jnp.isfinite(query), query, 0).astype(jnp.float32)


def _per_row(x: jax.Array) -> jax.Array:
    return x[:, None, None, None]
