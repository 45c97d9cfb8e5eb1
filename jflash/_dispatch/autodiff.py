"""Joins a back end's forward and backward kernels under JAX's differentiation."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend
from jflash._dispatch.choose import Request, abstract
from jflash._dispatch.passes import Passes, axes_of
from jflash._dispatch.residuals import restore
from jflash._dispatch.reverse_only import NO_FORWARD_MODE, in_reverse_only
from jflash._jax.internals import nonzero, zero_from_primal
from jflash._jax.kernel_call import DerivativeRules, call_kernel
from jflash._problem.problem import Gradients, Problem, Result


def attend(passes: Passes, problem: Problem, forward_mode: bool) -> Result:
    """Differentiable in query, key, value and the terms' arrays, to any order."""
    if problem.kv.is_paged:
        return _without_derivative(passes, problem)
    if problem.is_quantised or problem.kv.is_latent:
        return _read_in_place(passes, forward_mode, problem)
    if forward_mode:
        return passes.forward(problem)
    # `custom_vjp` cannot serve the terms. Calls of one shape share its record of which arrays are
    # learned, and under the gradient of a vmap it makes a shared one's once for each element.
    if problem.terms.arrays():
        return _with_transpose(passes, problem)
    return _with_cotangent(passes, problem.with_arrays(in_reverse_only(problem.arrays())))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(passes: Passes, problem: Problem) -> Result:
    return passes.forward(problem)


@_without_derivative.defjvp
def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "jflash.paged_attention has no derivative. Train with attention or attention_varlen, or "
        "pass its arguments through jax.lax.stop_gradient"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read_in_place(passes: Passes, forward_mode: bool, problem: Problem) -> Result:
    """For 8 bits and for a latent, which only the forward kernels of inference can read."""
    return passes.forward(problem)


@functools.partial(_read_in_place.defjvp, symbolic_zeros=True)
def _through_a_copy(passes: Passes, forward_mode: bool, primals: Any, tangents: Any) -> Any:
    """Derivatives are those of a call on keys and values that are apart, in the queries' dtype."""
    arrays, structure = jax.tree.flatten(primals)
    given = nonzero(dict(enumerate(jax.tree.leaves(tangents))))

    def on_a_copy(changing: dict[int, jax.Array]) -> Result:
        (problem,) = jax.tree.unflatten(structure, (dict(enumerate(arrays)) | changing).values())
        problem = dataclasses.replace(problem, kv=problem.kv.dequantised(problem.query.dtype))
        choice = passes.choice
        assert isinstance(choice.request, Request)
        request = choice.request._replace(problem=abstract(problem))
        passes_on_it = dataclasses.replace(
            passes, choice=dataclasses.replace(choice, request=request)
        )
        return attend(passes_on_it, problem, forward_mode)

    return jax.jvp(on_a_copy, [{i: arrays[i] for i in given}], [given])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_cotangent(passes: Passes, problem: Problem) -> Result:
    return passes.forward(problem)


def _attend_and_keep(passes: Passes, problem: Problem) -> tuple[Result, tuple[Problem, Result]]:
    kept = passes.forward_to_keep(problem)
    return restore(kept.for_user()), (problem, kept._replace(max_logits=None))


def _pull_back(passes: Passes, kept: tuple[Problem, Result], d_result: Result) -> tuple[Problem]:
    nothing = jax.tree.map(lambda _: None, kept[0])
    return (nothing.with_arrays(passes.backward(*kept, Result(d_result.out, d_result.lse))),)


_with_cotangent.defvjp(_attend_and_keep, _pull_back)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_transpose(passes: Passes, problem: Problem) -> Result:
    return passes.forward(problem)


@functools.partial(_with_transpose.defjvp, symbolic_zeros=True)
def _push_forward(passes: Passes, primals: Any, tangents: Any) -> Any:
    """The tangent never runs. Its transpose is the backward kernel."""
    (problem,), (marked,) = primals, tangents
    given = nonzero(marked.every_array())
    kept = passes.forward_to_keep(problem)
    result = restore(kept.for_user())
    kept = kept._replace(max_logits=None)
    moving = Result(result.out, result.lse)
    no_tangent = functools.partial(zero_from_primal, symbolic_zeros=True)

    def tangent(backend: Backend, problem: Problem, kept: Result, given: Gradients) -> Result:
        return Result(jnp.zeros_like(kept.out), jnp.zeros_like(kept.lse))

    axes = problem.axes(), kept.axes(), axes_of(problem, given)
    rules = DerivativeRules(transpose=passes.pull_back, refusal=NO_FORWARD_MODE)
    arguments = problem, kept, given
    found = call_kernel(
        tangent, tangent, passes.choice, arguments, axes, moving.axes(), moving, rules
    )
    return result, found._replace(max_logits=jax.tree.map(no_tangent, result.max_logits))
