"""One device's share of a call, brought into the form that a back end takes, and back."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Backend, delta_of, result_shapes, sink_gradient, sum_like
from jflash._dispatch import scale_gradient
from jflash._jax.numbers import round_up
from jflash._jax.sharding import fold
from jflash._problem import spoiling
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._problem.spoiling import with_nan
from jflash._schedule import negligible, sequence_keys
from jflash._schedule.in_boxes import movable_axes
from jflash._sizes import Side


@functools.partial(jax.jit, static_argnums=0)
def forward(backend: Backend, problem: Problem) -> Result:
    return forward_in_line(backend, problem)


@functools.partial(jax.jit, static_argnums=0)
def backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    return backward_in_line(backend, problem, result, d_result)


def forward_in_line(backend: Backend, problem: Problem) -> Result:
    """Under `jax.jvp`, a `jax.jit` would trace the pass itself before its rule."""
    batch = problem.batch_shape
    if problem.kv.is_paged and problem.sizes.B > 1:
        result = _row_by_row(backend, problem)
    else:
        result = _forward(backend, problem.folded())
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), result)


def _forward(backend: Backend, problem: Problem) -> Result:
    """For a problem with one batch axis."""
    B, T, S, N, _, _, Hv = problem.sizes
    sinks = problem.terms.sinks
    spoiled = problem.spoiled
    is_empty = 0 in (B, T, S, N, problem.visibility.sequences)
    if problem.kv.is_paged and not is_empty:
        missing = sequence_keys.with_missing_pages(problem)
        spoiled = spoiling.union(
            spoiled, spoiling.of_sequences(missing, problem.visibility, (T, S))
        )
        is_empty = not problem.kv.pages
    spoils_itself = not is_empty and backend.spoils_in_forward(problem)
    if is_empty:
        shapes = result_shapes(problem)
        result = jax.tree.map(lambda x: jnp.zeros_like(problem.query, x.dtype, x.shape), shapes)
        lse = -jnp.inf if sinks is None else sinks[..., None].astype(result.lse.dtype)
        lse += result.lse
        result = result._replace(
            lse=lse,
            normaliser=result.normaliser and Normaliser.of_small(lse),
            max_logits=jax.tree.map(lambda x: x - jnp.inf, result.max_logits),
        )
    else:
        given = widened_for(backend, _skipping(backend, problem))
        given = dataclasses.replace(given, spoiled=spoiled if spoils_itself else None)
        result = scale_gradient.forward(backend, given).map_outputs(lambda x: x[..., :Hv])
    if sinks is not None and (padding := problem.visibility.padding(Side.QUERY, T)) is not None:
        result = result._replace(lse=jnp.where(padding[:, None], -jnp.inf, result.lse))
    if spoiled is not None:
        out = result.out if spoils_itself else backend.spoil(result.out, spoiled.queries)
        result = result._replace(out=out, lse=with_nan(result.lse, spoiled.queries[:, None]))
    return result


def _row_by_row(backend: Backend, problem: Problem) -> Result:
    """With pages, only `jax.vmap` makes batch rows. A back end takes one at a time.

    A row is cut out before the batch axes are folded, which would repeat a pool that rows share.
    """

    def one(row: jax.Array) -> Result:
        place = jnp.unravel_index(row, problem.batch_shape)

        def own(x: jax.Array) -> jax.Array:
            for axis, at in enumerate(place):
                x = x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, at, 1, axis)
            return x

        return jax.tree.map(lambda x: x[0], _forward(backend, jax.tree.map(own, problem).folded()))

    return lax.map(one, jnp.arange(problem.sizes.B, dtype=jnp.int32))


def backward_in_line(
    backend: Backend, problem: Problem, result: Result, d_result: Result
) -> Gradients:
    batch = problem.batch_shape
    arrays = problem.arrays()
    problem = dataclasses.replace(problem, wants_max_logits=False).folded()
    read = [each._replace(max_logits=None) for each in (result, d_result)]
    results = jax.tree.map(lambda x: fold(x, batch), read)
    B, T, S, N, _, H, Hv = problem.sizes
    if 0 in (B, T, S, N):
        found = jax.tree.map(jnp.zeros_like, problem.arrays())
        found |= sink_gradient(problem, results[0], delta_of(results[0], results[1], T))
    else:
        multiple = backend.head_multiple_for(problem)
        widened = (each.map_outputs(lambda x: _widen(x, multiple)) for each in results)
        given = widened_for(backend, _skipping(backend, problem))
        found = scale_gradient.backward(backend, given, *widened)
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


def _skipping(backend: Backend, problem: Problem) -> Problem:
    """With a mask that skips what the bias leaves no weight.

    JAX need not differentiate that, and a neighbourhood gains more from its boxes.
    """
    if backend.is_differentiable or movable_axes(problem):
        return problem
    found = negligible.skipping(lax.stop_gradient(problem), is_cpu=backend.device.platform == "cpu")
    return dataclasses.replace(problem, visibility=found.visibility)


def _widen(x: jax.Array, multiple: int) -> jax.Array:
    """Adds columns of zeros up to a multiple of this head size. No back end takes 0."""
    size = x.shape[-1]
    spare = round_up(max(size, 1), multiple) - size
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) if spare else x


def widened_for(backend: Backend, problem: Problem) -> Problem:
    """The problem that a back end gets, with head sizes that it takes and nothing spoiled."""
    multiple = backend.head_multiple_for(problem)
    query, kv = _widen(problem.query, multiple), problem.kv
    if kv.value_size is not None:
        value_size = round_up(max(kv.value_size, 1), multiple)
        kv = dataclasses.replace(kv, key=_widen(kv.key, multiple), value_size=value_size)
    elif not kv.is_joint or query.shape != problem.query.shape:
        kv = kv.apart()
        kv = dataclasses.replace(kv, key=_widen(kv.key, multiple), value=_widen(kv.value, multiple))
    return dataclasses.replace(problem, query=query, kv=kv, spoiled=None)
