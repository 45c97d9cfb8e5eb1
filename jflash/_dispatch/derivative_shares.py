"""What one device runs for a tangent or a second derivative.

JAX differentiates all that `per_device` does around a pass. Where that reaches a GPU back end, it
finds the back end's own kernel as the pass's rule.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend
from jflash._backends.xla import Xla
from jflash._dispatch import per_device
from jflash._dispatch.choose import Pairing
from jflash._dispatch.passes import alike, filled
from jflash._dispatch.residuals import restore
from jflash._dispatch.stand_in import StandIn
from jflash._jax.internals import SymbolicZero, zero_from_primal
from jflash._problem.problem import Direction, Gradients, Problem, Result
from jflash._schedule.gather import Selection


def tangent(
    pairing: Pairing, problem: Problem, kept: Result | None, tangents: Gradients
) -> tuple[Result, Result]:
    result, found = _tangent(_with_rules(pairing.backend), problem, tangents)
    if _replaces_forward(pairing, problem):
        return result, found
    if kept is None:
        return per_device.forward(pairing.usual, problem), found
    return trimmed(restore(kept), problem), found


def differentiable_tangent(
    backend: Backend, problem: Problem, _: Result | None, tangents: Gradients
) -> tuple[Result, Result]:
    return _tangent(backend, problem, tangents)


def curvature(
    pairing: Pairing, problem: Problem, kept: Result, d_result: Result, direction: Direction
) -> Gradients:
    backend = _with_rules(pairing.backend)
    result = restore(kept)
    if not _shares_logits(pairing, problem):
        for_backward = dataclasses.replace(problem, is_for_backward=True)
        result = _tangent(backend, for_backward, direction.arrays)[0]
    return _curvature(backend, problem, result, d_result, direction)


def differentiable_curvature(
    backend: Backend, problem: Problem, kept: Result, d_result: Result, direction: Direction
) -> Gradients:
    return _curvature(backend, problem, restore(kept), d_result, direction)


def second(
    backend: Backend, problem: Problem, _: Result, first: Direction, tangents: Gradients
) -> Result:
    start, step = alike(problem, tangents)

    def moved(arrays: Gradients) -> Result:
        return _tangent(backend, problem.with_arrays(arrays), first.arrays)[1]

    return jax.jvp(moved, [start], [step])[1]


def trimmed(result: Result, problem: Problem) -> Result:
    """Without what only a backward pass reads, unless the problem is for one."""
    return result if problem.is_for_backward else result.for_user()


def _replaces_forward(pairing: Pairing, problem: Problem) -> bool:
    """Whether the results that come with the tangents keep the forward pass's promises.

    Their tiles would give a batch-invariant call other bits, and span packed sequences. They have
    no largest logits.
    """
    if problem.wants_max_logits:
        return False
    is_packed = problem.visibility.boundaries is not None
    if isinstance(pairing.backend, Xla) or problem.batch_invariant or is_packed:
        return False
    return _shares_logits(pairing, problem) or not problem.is_for_backward


def _shares_logits(pairing: Pairing, problem: Problem) -> bool:
    """Whether all kernels make each alike to the last bit, so that one normaliser serves them.

    Those that gather apply a soft cap in another way.
    """
    may_differ = problem.terms.soft_cap is not None and Selection.of(problem) is not None
    return pairing.backend == pairing.usual and not may_differ


@functools.partial(jax.jit, static_argnums=0)
def _tangent(backend: Backend, problem: Problem, tangents: Gradients) -> tuple[Result, Result]:
    def forward(arrays: Gradients) -> Result:
        return per_device.forward_in_line(backend, problem.with_arrays(arrays))

    start, step = alike(problem, tangents)
    result, found = jax.jvp(forward, [start], [step])
    return result, Result(found.out, found.lse)


@functools.partial(jax.jit, static_argnums=0)
def _curvature(
    backend: Backend, problem: Problem, result: Result, d_result: Result, direction: Direction
) -> Gradients:
    def backward(arrays: Gradients, moved: Result, turned: Result) -> Gradients:
        own = result._replace(out=moved.out, lse=moved.lse)
        pairs = zip(turned[:2], d_result[:2], strict=True)
        cotangents = Result(*(fixed if x is None else x for x, fixed in pairs))
        return per_device.backward_in_line(backend, problem.with_arrays(arrays), own, cotangents)

    start, step = alike(problem, direction.arrays)
    pairs = zip(d_result[:2], direction.d_result[:2], strict=True)
    turning = Result(*(None if dx is None else x for x, dx in pairs))
    primals = start, Result(result.out, result.lse), turning
    return jax.jvp(backward, primals, (step, direction.result, direction.d_result))[1]


def _with_rules(backend: Backend) -> Backend:
    """A back end whose passes `jax.jvp` can go through."""
    if isinstance(backend, Xla):
        return dataclasses.replace(backend, is_differentiable=True)
    return _WithRules(backend.device, inner=backend)


@dataclasses.dataclass(frozen=True)
class _WithRules(StandIn):
    """It runs nowhere but under `jax.jvp`, and only the tangent of `backward` has a meaning."""

    def forward(self, problem: Problem) -> Result:
        def rule(primals: Any, tangents: Any) -> Any:
            result, found = self.inner.tangent(primals[0], _without_zeros(*tangents).every_array())
            zeros = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), result[2:])
            return result, Result(found.out, found.lse, *zeros)

        forward = jax.custom_jvp(self.inner.forward)
        forward.defjvp(rule, symbolic_zeros=True)
        return forward(dataclasses.replace(problem, wants_max_logits=False))

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        def rule(primals: Any, tangents: Any) -> Any:
            marked, moved, turned = _without_zeros(tangents)
            problem, result, d_result = primals
            direction = Direction(marked.every_array(), filled(moved, result), turned)
            found = self.inner.curvature(problem, result, d_result, direction)
            return jax.tree.map(jnp.zeros_like, found), found

        backward = jax.custom_jvp(self.inner.backward)
        backward.defjvp(rule, symbolic_zeros=True)
        return backward(problem, result, d_result)


def _without_zeros(tangents: Any) -> Any:
    return jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents)
