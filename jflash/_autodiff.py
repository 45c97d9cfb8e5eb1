"""Joins a back end's forward and backward kernels under JAX's differentiation."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jflash import _local
from jflash._backends.base import Backend
from jflash._backends.xla import Xla
from jflash._problem import Gradients, Problem, Result
from jflash._transforms import call_kernel, numbered

#: The names of the output and of lse, for `jax.checkpoint_policies.save_only_these_names`.
#: A policy that saves both keeps the forward kernel from running again in the backward pass.
RESIDUAL_NAMES = ("jflash_out", "jflash_lse")

_NO_FORWARD_MODE = "jflash.attention needs forward_mode=True for forward-mode autodiff (jvp)"


def attend(backend: Backend, problem: Problem, forward_mode: bool) -> Result:
    """Differentiable in query, key, value and the terms' arrays, to any order."""
    # Under the gradient of a vmap, `custom_vjp` would make a shared bias's once for each element.
    if forward_mode or problem.terms.has_matrix_bias:
        return _with_tangent(backend, forward_mode, problem)
    return _with_cotangent(backend, problem)


def _twin(backend: Backend) -> Backend:
    return Xla(backend.device, is_differentiable=True)


def _forward(backend: Backend, problem: Problem) -> Result:
    kernel, twin = (functools.partial(_local.forward, each) for each in (backend, _twin(backend)))
    axes = Result.axes(problem.wants_remainder)
    return call_kernel(kernel, twin, (problem,), (problem.axes(),), axes)


def _backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    kernel, twin = (functools.partial(_local.backward, each) for each in (backend, _twin(backend)))
    axes = (problem.axes(), Result.axes(result.remainder is not None), Result.axes())
    return call_kernel(kernel, twin, (problem, result, d_result), axes, numbered(problem).arrays())


def _for_backward(run: Any, problem: Problem, perturbed: Iterable[str]) -> tuple[Problem, Result]:
    """Runs the forward pass, and returns all that the backward pass needs."""
    wants_remainder = problem.query.dtype.itemsize < 4
    out, lse, remainder = run(dataclasses.replace(problem, wants_remainder=wants_remainder))
    out, remainder = checkpoint_name((out, remainder), RESIDUAL_NAMES[0])
    lse = checkpoint_name(lse, RESIDUAL_NAMES[1])
    return dataclasses.replace(problem, wanted=tuple(sorted(perturbed))), Result(
        out, lse, remainder
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_cotangent(backend: Backend, problem: Problem) -> Result:
    return _forward(backend, problem)


def _attend_and_keep(backend: Backend, marked: Problem) -> tuple[Result, tuple[Problem, Result]]:
    perturbed = (name for name, x in marked.terms.arrays().items() if x.perturbed)
    run = functools.partial(_forward, backend)
    problem, result = _for_backward(run, custom_vjp_primal_tree_values(marked), perturbed)
    return Result(result.out, result.lse), (problem, result)


def _pull_back(backend: Backend, kept: tuple[Problem, Result], d_result: Result) -> tuple[Problem]:
    problem, result = kept
    gradients = _backward(backend, problem, result, jax.tree.map(_instantiated, d_result))
    nothing = jax.tree.map(lambda _: None, dataclasses.replace(problem, wanted=()))
    return (nothing.with_arrays(gradients),)


def _instantiated(x: Any) -> jax.Array:
    return ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x


_with_cotangent.defvjp(_attend_and_keep, _pull_back, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_tangent(backend: Backend, forward_mode: bool, problem: Problem) -> Result:
    return _forward(backend, problem)


@functools.partial(_with_tangent.defjvp, symbolic_zeros=True)
def _push_forward(backend: Backend, forward_mode: bool, primals: Any, tangents: Any) -> Any:
    """The tangent comes from the twin, and its transpose is the backward kernel."""
    (problem,), (marked,) = primals, tangents
    every = dataclasses.replace(marked, wanted=tuple(problem.terms.arrays())).arrays()
    given = {name: x for name, x in every.items() if not isinstance(x, SymbolicZero)}
    run = functools.partial(_with_tangent, backend, True)
    run = run if forward_mode else functools.partial(_forward, backend)
    has_remainder = problem.wants_remainder
    problem, result = _for_backward(run, problem, given.keys() & problem.terms.arrays())
    problem = dataclasses.replace(problem, wants_remainder=False)

    def tangent(problem: Problem, result: Result, given: Gradients) -> Result:
        if not forward_mode:
            return Result(jnp.zeros_like(result.out), jnp.zeros_like(result.lse))
        start, step = _alike(problem, given)
        twin = _twin(backend)
        return jax.jvp(lambda x: _local.forward(twin, problem.with_arrays(x)), [start], [step])[1]

    def transpose(problem: Problem, result: Result, given: Gradients, d_result: Result) -> Any:
        gradients = _backward(
            backend, problem.with_arrays(_alike(problem, given)[0]), result, d_result
        )
        _, narrow = jax.vjp(lambda given: _alike(problem, given)[1], given)
        return narrow({name: gradients[name] for name in given})[0]

    names = problem.axes()
    axes = names, Result.axes(result.remainder is not None), {x: names.arrays()[x] for x in given}
    d_result = call_kernel(
        tangent,
        tangent,
        (problem, result, given),
        axes,
        Result.axes(),
        transpose,
        None if forward_mode else _NO_FORWARD_MODE,
    )
    if has_remainder:  # Only delta reads it, in a sum with the output, whose tangent is the sum's.
        zero = jax.custom_derivatives.zero_from_primal(result.remainder, symbolic_zeros=True)
        return result, d_result._replace(remainder=zero)
    return result._replace(remainder=None), d_result


def _alike(problem: Problem, tangents: Gradients) -> tuple[Gradients, Gradients]:
    """Some arrays and their tangents in the same shapes: a vmap may have widened one alone."""
    pairs = {name: jnp.broadcast_arrays(problem.arrays()[name], x) for name, x in tangents.items()}
    return {name: x for name, (x, _) in pairs.items()}, {name: x for name, (_, x) in pairs.items()}
