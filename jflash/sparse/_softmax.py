"""The block-sparse softmax and its derivatives.

Its Jacobian by the logits is symmetric, so one kernel serves gradients and tangents.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jflash._dispatch.choose import Deferred
from jflash._jax.internals import nonzero, zero_from_primal
from jflash.sparse._backends import SparseBackend
from jflash.sparse._binding import call, factor_gradient, summed_like
from jflash.sparse._problem import (
    BLOCK_AXES,
    ONE,
    ByName,
    SoftmaxGradients,
    SparseSoftmax,
    batch_shape,
)
from jflash.sparse._xla import checked_by, logits_tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def softmax(select: Deferred, problem: SparseSoftmax) -> jax.Array:
    """Differentiable in all of `problem.arrays()`. The blocks must have the result's shape."""
    return call(_local_softmax, select, lambda _: BLOCK_AXES, problem.result, problem)


@functools.partial(softmax.defjvp, symbolic_zeros=True)
def _push_forward(select: Deferred, primals: Any, marked: Any) -> tuple[jax.Array, Any]:
    (problem,) = primals
    result = softmax(select, problem)
    if not (tangents := nonzero(marked[0].arrays())):
        return result, zero_from_primal(result, symbolic_zeros=True)
    return result, call(
        _local_softmax_tangent,
        select,
        lambda _: BLOCK_AXES,
        problem.result,
        dataclasses.replace(problem, blocks=result),
        problem.blocks if "scale" in tangents else None,
        tangents=tangents,
        pull_back=_pull_back,
    )


def _pull_back(
    select: Deferred,
    problem: SparseSoftmax,
    unscaled: jax.Array,
    tangents: ByName,
    d_result: jax.Array,
) -> ByName:
    def backward(problem: SparseSoftmax) -> SoftmaxGradients:
        outputs = operator.attrgetter("blocks", "relative")
        return call(_local_softmax_backward, select, outputs, outputs(problem), problem, d_result)

    weights, _ = jnp.broadcast_arrays(problem.blocks, d_result)
    problem = dataclasses.replace(problem, blocks=weights, relative=tangents.get("relative"))
    found: ByName = dict(zip(("blocks", "relative"), backward(problem), strict=True))
    if "scale" in tangents:
        d_logits, _ = backward(dataclasses.replace(problem, scale=ONE, relative=None))
        found["scale"] = factor_gradient(tangents["scale"], unscaled, d_logits)
    return {name: summed_like(found[name], like) for name, like in tangents.items()}


@functools.partial(jax.jit, static_argnums=0)
def _local_softmax(backend: SparseBackend, problem: SparseSoftmax) -> jax.Array:
    if 0 in (*problem.result.shape, *problem.pattern.layout):
        zeros = jnp.zeros_like(problem.blocks, shape=problem.result.shape)
        return checked_by(problem.pattern, zeros)
    return backend.softmax(problem)


@functools.partial(jax.jit, static_argnums=0)
def _local_softmax_backward(
    backend: SparseBackend, problem: SparseSoftmax, d_result: jax.Array
) -> SoftmaxGradients:
    if 0 in (*problem.result.shape, *problem.pattern.layout):
        d_blocks, d_relative = jax.tree.map(jnp.zeros_like, (problem.blocks, problem.relative))
        return checked_by(problem.pattern, d_blocks), d_relative
    return backend.softmax_backward(problem, d_result)


@functools.partial(jax.jit, static_argnums=0)
def _local_softmax_tangent(
    backend: SparseBackend, problem: SparseSoftmax, unscaled: jax.Array | None, tangents: ByName
) -> jax.Array:
    """`problem.blocks` is the result. `unscaled` has the blocks, if the scale has a tangent."""
    batch = batch_shape((problem, unscaled, tangents), problem.pattern.batch_rank)
    shape = batch + problem.blocks.shape[-3:]
    if 0 in (*shape, *problem.pattern.layout):
        return checked_by(problem.pattern, jnp.zeros_like(problem.blocks, shape=shape))
    problem = dataclasses.replace(problem, relative=None)
    if tangents.keys() == {"blocks"}:
        return backend.softmax_tangent(problem, tangents["blocks"])
    d_logits = logits_tangent(problem, unscaled, tangents, batch)
    return backend.softmax_tangent(dataclasses.replace(problem, scale=ONE), d_logits)
