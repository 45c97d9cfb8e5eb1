"""One device's share of a call, brought into the form that a back end takes, and back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend, delta_of, result_shapes, sink_gradient, sum_like
from jflash._dispatch import scale_gradient
from jflash._jax.numbers import round_up
from jflash._jax.sharding import fold
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._problem.spoiling import with_nan
from jflash._sizes import Side


@functools.partial(jax.jit, static_argnums=0)
def forward(backend: Backend, problem: Problem) -> Result:
    batch = problem.batch_shape
    problem = problem.folded()
    B, T, S, N, _, _, Hv = problem.sizes
    sinks = problem.terms.sinks
    if 0 in (B, T, S, N):
        shapes = result_shapes(problem)
        result = jax.tree.map(lambda x: jnp.zeros_like(problem.query, x.dtype, x.shape), shapes)
        lse = -jnp.inf if sinks is None else sinks[..., None].astype(result.lse.dtype)
        lse += result.lse
        result = result._replace(lse=lse, normaliser=result.normaliser and Normaliser.of_small(lse))
    else:
        result = scale_gradient.forward(backend, _for(backend, problem))
        result = result.map_outputs(lambda x: x[..., :Hv])
    if sinks is not None and (padding := problem.visibility.padding(Side.QUERY, T)) is not None:
        result = result._replace(lse=jnp.where(padding[:, None], -jnp.inf, result.lse))
    if (spoiled := problem.spoiled) is not None:
        out = backend.spoil(result.out, spoiled.queries)
        result = result._replace(out=out, lse=with_nan(result.lse, spoiled.queries[:, None]))
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), result)


@functools.partial(jax.jit, static_argnums=0)
def backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    batch = problem.batch_shape
    arrays = problem.arrays()
    problem = problem.folded()
    results = jax.tree.map(lambda x: fold(x, batch), (result, d_result))
    B, T, S, N, _, H, Hv = problem.sizes
    if 0 in (B, T, S, N):
        found = jax.tree.map(jnp.zeros_like, problem.arrays())
        found |= sink_gradient(problem, results[0], delta_of(results[0], results[1], T))
    else:
        widened = (each.map_outputs(lambda x: _widen(x, backend)) for each in results)
        found = scale_gradient.backward(backend, _for(backend, problem), *widened)
        for name, size in (("query", H), ("key", H), ("value", Hv)):
            found[name] = found[name][..., :size]
    if (spoiled := problem.spoiled) is not None:
        found["query"] = backend.spoil(found["query"], spoiled.queries)
        found |= {name: backend.spoil(found[name], spoiled.keys) for name in ("key", "value")}

    def unfolded(gradient: jax.Array, like: jax.Array) -> jax.Array:
        if gradient.size == like.size:
            return gradient.reshape(like.shape)
        return sum_like(gradient.reshape(batch + gradient.shape[1:]), like)

    return jax.tree.map(unfolded, found, arrays)


def _widen(x: jax.Array, backend: Backend) -> jax.Array:
    """Adds columns of zeros up to a head size that the back end takes. It takes no 0."""
    size = x.shape[-1]
    spare = round_up(max(size, 1), backend.head_multiple) - size
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, spare))) if spare else x


def _for(backend: Backend, problem: Problem) -> Problem:
    query, key, value = (_widen(x, backend) for x in (problem.query, problem.key, problem.value))
    return dataclasses.replace(problem, query=query, key=key, value=value, spoiled=None)
