"""Joins a back end's forward and backward kernels under JAX's differentiation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jflash._backends.base import Backend, Pass, gradient_shapes, result_shapes
from jflash._backends.xla import Xla
from jflash._dispatch import per_device
from jflash._dispatch.choose import Deferred, Request, abstract
from jflash._dispatch.evaluation import with_tables
from jflash._dispatch.reverse_only import NO_FORWARD_MODE, in_reverse_only
from jflash._jax.internals import SymbolicZero, zero_from_primal
from jflash._jax.kernel_call import call_kernel, numbered
from jflash._problem.problem import Gradients, Problem, Result

RESIDUAL_NAMES = ("jflash_out", "jflash_lse")
"""The names of the output and of lse, for `jax.checkpoint_policies.save_only_these_names`.

A policy that saves both keeps the forward kernel from running again in the backward pass.
"""

_TRAINING = Pass.FORWARD, Pass.BACKWARD


@dataclasses.dataclass(frozen=True)
class Passes:
    """The passes of one call, each as one kernel, for any batch axes and sharding.

    Attributes:
      choice: Its request is that for a forward pass alone.
    """

    choice: Deferred

    def select(self, *passes: Pass) -> Deferred:
        """The choice of a back end that runs all of these."""
        request = self.choice.request
        assert isinstance(request, Request)
        request = request._replace(passes=passes)
        if Pass.JVP in passes:
            # `forward_mode` works with any `implementation`, though only XLA makes tangents.
            request = request._replace(implementation=None)
        return dataclasses.replace(self.choice, request=request)

    def prepared(self, problem: Problem) -> Problem:
        """With the work done that all passes share."""
        return with_tables(problem)

    def forward(self, problem: Problem) -> Result:
        select = self.select(*_TRAINING) if problem.is_for_backward else self.choice
        shapes = result_shapes(problem)
        return _call(per_device.forward, select, (problem,), shapes.axes(), shapes)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        """`result` is as `_for_backward` returns it, without -inf."""
        outputs = numbered(problem).arrays(), gradient_shapes(problem)
        return _call(backward, self.select(*_TRAINING), (problem, result, d_result), *outputs)


def _call(
    kernel: Callable[..., Any],
    select: Deferred,
    arguments: tuple[Problem | Result, ...],
    outputs: Any,
    shapes: Any,
) -> Any:
    axes = tuple(x.axes() for x in arguments)
    return call_kernel(kernel, _differentiable(kernel), select, arguments, axes, outputs, shapes)


def _differentiable(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` on the XLA back end, whichever it is given. Higher derivatives come from that."""

    def on_xla(backend: Backend, *arguments: Any) -> Any:
        return kernel(Xla(backend.device, is_differentiable=True), *arguments)

    return on_xla


def backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    return per_device.backward(backend, problem, result.map_rows(_restored), d_result)


def _finite(x: jax.Array) -> jax.Array:
    """Without -inf, as `jax.debug_infs` checks the residuals that leave a `jax.jit`.

    Halving is exact, and frees the least number to stand for it.
    """
    return jnp.where(x == -jnp.inf, jnp.finfo(x.dtype).min, x / 2)


def _restored(x: jax.Array) -> jax.Array:
    return jnp.where(x == jnp.finfo(x.dtype).min, -jnp.inf, 2 * x)


def attend(passes: Passes, problem: Problem, forward_mode: bool) -> Result:
    """Differentiable in query, key, value and the terms' arrays, to any order."""
    if problem.kv.is_paged:
        return _without_derivative(passes, problem)
    if problem.is_quantised or problem.kv.is_latent:
        return _read_in_place(passes, forward_mode, problem)
    # `custom_vjp` cannot serve the terms. Calls of one shape share its record of which arrays are
    # learned, and under the gradient of a vmap it makes a shared one's once for each element.
    if forward_mode or problem.terms.arrays():
        return _with_tangent(passes, forward_mode, problem)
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
    given = dict(enumerate(jax.tree.leaves(tangents)))
    given = {i: x for i, x in given.items() if not isinstance(x, SymbolicZero)}

    def on_a_copy(changing: dict[int, jax.Array]) -> Result:
        (problem,) = jax.tree.unflatten(structure, (dict(enumerate(arrays)) | changing).values())
        problem = dataclasses.replace(problem, kv=problem.kv.dequantised(problem.query.dtype))
        choice = passes.choice
        assert isinstance(choice.request, Request)
        request = choice.request._replace(problem=abstract(problem))
        return attend(Passes(dataclasses.replace(choice, request=request)), problem, forward_mode)

    return jax.jvp(on_a_copy, [{i: arrays[i] for i in given}], [given])


def _for_backward(run: Callable[..., Any], problem: Problem) -> Result:
    """Runs the forward pass, and returns all that the backward pass needs, with `_finite` rows."""
    result = run(dataclasses.replace(problem, is_for_backward=True))
    result = result.map_outputs(lambda x: checkpoint_name(x, RESIDUAL_NAMES[0]))
    return result.map_rows(lambda x: checkpoint_name(_finite(x), RESIDUAL_NAMES[1]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_cotangent(passes: Passes, problem: Problem) -> Result:
    return passes.forward(problem)


def _attend_and_keep(passes: Passes, problem: Problem) -> tuple[Result, tuple[Problem, Result]]:
    result = _for_backward(passes.forward, problem)
    return Result(result.out, _restored(result.lse)), (problem, result)


def _pull_back(passes: Passes, kept: tuple[Problem, Result], d_result: Result) -> tuple[Problem]:
    nothing = jax.tree.map(lambda _: None, kept[0])
    return (nothing.with_arrays(passes.backward(*kept, d_result)),)


_with_cotangent.defvjp(_attend_and_keep, _pull_back)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_tangent(passes: Passes, forward_mode: bool, problem: Problem) -> Result:
    return passes.forward(problem)


@functools.partial(_with_tangent.defjvp, symbolic_zeros=True)
def _push_forward(passes: Passes, forward_mode: bool, primals: Any, tangents: Any) -> Any:
    """The tangent comes from a back end for `Pass.JVP`. Its transpose is the backward kernel."""
    (problem,), (marked,) = primals, tangents
    every = dataclasses.replace(marked, wanted=tuple(problem.terms.arrays())).arrays()
    given = {name: x for name, x in every.items() if not isinstance(x, SymbolicZero)}
    run = functools.partial(_with_tangent, passes, True) if forward_mode else passes.forward
    is_for_backward = problem.is_for_backward
    result = _for_backward(run, problem)
    wanted = tuple(sorted(given.keys() & problem.terms.arrays()))
    problem = dataclasses.replace(problem, is_for_backward=False, wanted=wanted)

    def tangent(backend: Backend, problem: Problem, result: Result, given: Gradients) -> Result:
        if not forward_mode:
            return Result(jnp.zeros_like(result.out), jnp.zeros_like(result.lse))
        start, step = _alike(problem, given)
        return jax.jvp(
            lambda x: per_device.forward(backend, problem.with_arrays(x)), [start], [step]
        )[1]

    def transpose(problem: Problem, result: Result, given: Gradients, d_result: Result) -> Any:
        gradients = passes.backward(
            problem.with_arrays(_alike(problem, given)[0]), result, d_result
        )
        _, narrow = jax.vjp(lambda given: _alike(problem, given)[1], given)
        return narrow({name: gradients[name] for name in given})[0]

    names = problem.axes()
    plain = Result(result.out, _restored(result.lse))
    axes = names, result.axes(), {x: names.arrays()[x] for x in given}
    d_result = call_kernel(
        tangent,
        _differentiable(tangent),
        passes.select(Pass.JVP),
        (problem, result, given),
        axes,
        plain.axes(),
        plain,
        transpose,
        None if forward_mode else NO_FORWARD_MODE,
    )
    if not is_for_backward:
        return plain, d_result
    # The rest only undo roundings in the output and in lse, whose tangents are the exact values'.
    zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), result[2:])
    return result.map_rows(_restored), Result(*d_result[:2], *zeros)


def _alike(problem: Problem, tangents: Gradients) -> tuple[Gradients, Gradients]:
    """Some arrays and their tangents in the same shapes: a vmap may have widened one alone."""
    pairs = {name: jnp.broadcast_arrays(problem.arrays()[name], x) for name, x in tangents.items()}
    return {name: x for name, (x, _) in pairs.items()}, {name: x for name, (_, x) in pairs.items()}
