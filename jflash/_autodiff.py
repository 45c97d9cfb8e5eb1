"""Joins a back end's forward and backward kernels under `jax.custom_vjp`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jflash._backends.base import Backend, result_shapes
from jflash._problem import GRADIENT_AXES, Gradients, Problem, Result
from jflash._static import round_up
from jflash._transforms import call_kernel

#: The names of the output and of lse, for `jax.checkpoint_policies.save_only_these_names`.
#: A policy that saves both keeps the forward kernel from running again in the backward pass.
RESIDUAL_NAMES = ("jflash_out", "jflash_lse")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(backend: Backend, problem: Problem) -> Result:
    """Differentiable in query, key and value."""
    kernel = functools.partial(_forward, backend)
    return call_kernel(kernel, (problem,), (problem.axes(),), Result.axes(problem.wants_remainder))


def _attend_and_keep(backend: Backend, problem: Problem) -> tuple[Result, tuple[Problem, Result]]:
    asked = dataclasses.replace(problem, wants_remainder=problem.query.dtype.itemsize < 4)
    out, lse, remainder = attend.fun(backend, asked)
    out, remainder = checkpoint_name((out, remainder), RESIDUAL_NAMES[0])
    lse = checkpoint_name(lse, RESIDUAL_NAMES[1])
    return Result(out, lse), (problem, Result(out, lse, remainder))


def _pull_back(backend: Backend, kept: tuple[Problem, Result], d_result: Result) -> tuple[Problem]:
    problem, result = kept
    kernel = functools.partial(_backward, backend)
    axes = (problem.axes(), Result.axes(result.remainder is not None), Result.axes())
    gradients = call_kernel(kernel, (problem, result, d_result), axes, GRADIENT_AXES)
    return (dataclasses.replace(jax.tree.map(lambda _: None, problem), **gradients._asdict()),)


attend.defvjp(_attend_and_keep, _pull_back)


@functools.partial(jax.jit, static_argnums=0)
def _forward(backend: Backend, problem: Problem) -> Result:
    B, T, S, N, _, _, Hv = problem.sizes
    if 0 in (B, T, S, N):
        shapes = result_shapes(problem)
        zeros = jax.tree.map(lambda x: jnp.zeros_like(problem.query, x.dtype, x.shape), shapes)
        return zeros._replace(lse=zeros.lse - jnp.inf)
    return backend.forward(_with_columns(problem, backend)).map_outputs(lambda x: x[..., :Hv])


@functools.partial(jax.jit, static_argnums=0)
def _backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    B, T, S, N, _, H, Hv = problem.sizes
    if 0 in (B, T, S, N):
        return Gradients(*map(jnp.zeros_like, (problem.query, problem.key, problem.value)))
    results = (each.map_outputs(lambda x: _widen(x, backend)) for each in (result, d_result))
    d_query, d_key, d_value = backend.backward(_with_columns(problem, backend), *results)
    return Gradients(d_query[..., :H], d_key[..., :H], d_value[..., :Hv])


def _widen(x: jax.Array, backend: Backend) -> jax.Array:
    """Adds columns of zeros up to a head size that the back end takes. It takes no 0."""
    size = x.shape[-1]
    spare = round_up(max(size, 1), backend.head_multiple) - size
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, spare))) if spare else x


def _with_columns(problem: Problem, backend: Backend) -> Problem:
    query, key, value = (_widen(x, backend) for x in (problem.query, problem.key, problem.value))
    return dataclasses.replace(problem, query=query, key=key, value=value)
