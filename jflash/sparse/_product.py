"""The block-sparse products and their derivatives, which are products again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.base import sum_like
from jflash._dispatch.choose import Deferred
from jflash._jax.internals import nonzero, zero_from_primal
from jflash._jax.numbers import accumulator_dtype
from jflash._problem.spoiling import with_nan
from jflash.sparse._backends import SparseBackend
from jflash.sparse._binding import call, factor_gradient, summed_like
from jflash.sparse._problem import ONE, OPERANDS, ByName, SparseProduct
from jflash.sparse._xla import checked_by, scaled


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def product(select: Deferred, problem: SparseProduct) -> jax.Array:
    """Differentiable in all of `problem.arrays()`, in either mode and to any order."""
    return _call_product(select, problem)


def _call_product(select: Deferred, problem: SparseProduct) -> jax.Array:
    return call(_local_product, select, _output, problem.result, problem)


def _output(places: SparseProduct) -> str | int:
    like = places.operands[places.wanted]
    return places.axes_of(places.wanted) if like is None else like


@functools.partial(jax.jit, static_argnums=0)
def _local_product(backend: SparseBackend, problem: SparseProduct) -> jax.Array:
    like = problem.result
    pattern = problem.pattern
    if pattern.needs_check:
        problem = dataclasses.replace(problem, scale=_checked_scale(problem))
    if 0 not in (*problem.batch_shape, *pattern.layout, pattern.entries, problem.free):
        return backend.product(problem)
    zeros = jnp.zeros_like(problem.any_operand, shape=like.shape)
    if pattern.needs_check:
        zeros = with_nan(zeros, jnp.isnan(problem.scale))
    if problem.addend is None:
        return zeros
    addend = jnp.where(pattern.is_used(), problem.addend, 0)
    return zeros + scaled(addend, problem.weight).astype(like.dtype)


def _checked_scale(problem: SparseProduct) -> jax.Array:
    """NaN for each batch row of the result that a malformed matrix adds to.

    A back end scales all of the result as it writes it, empty rows and spare blocks too.
    """
    like = problem.result
    is_bad = problem.pattern.is_malformed()
    shared = tuple(i for i in range(is_bad.ndim) if like.shape[i] == 1)
    is_bad = is_bad.any(shared, keepdims=True)
    scale = jnp.asarray(problem.scale, accumulator_dtype(like.dtype))
    return with_nan(scale.reshape(scale.shape or (1,) * is_bad.ndim), is_bad)


@functools.partial(product.defjvp, symbolic_zeros=True)
def _push_forward(select: Deferred, primals: Any, marked: Any) -> tuple[jax.Array, Any]:
    (problem,) = primals
    result = product(select, problem)
    if tangents := nonzero(marked[0].arrays()):
        return result, _tangent(select, problem, tangents)
    return result, zero_from_primal(result, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tangent(select: Deferred, problem: SparseProduct, tangents: ByName) -> jax.Array:
    like = problem.result
    return call(
        _local_tangent, select, _output, like, problem, tangents=tangents, pull_back=_pull_back
    )


@functools.partial(jax.jit, static_argnums=0)
def _local_tangent(backend: SparseBackend, problem: SparseProduct, tangents: ByName) -> jax.Array:
    zeros = jnp.zeros_like(problem.any_operand, shape=problem.result.shape)
    return _sum_of_terms(functools.partial(_local_product, backend), zeros, problem, tangents)


def _sum_of_terms(
    multiply: Callable[[SparseProduct], jax.Array],
    zeros: jax.Array,
    problem: SparseProduct,
    tangents: ByName,
) -> jax.Array:
    """The tangent. Each term is the product, or the addend, with one array's tangent in its place.

    A term may lack batch axes of the result, which `zeros` has.
    """
    pattern = problem.pattern
    total = zeros.astype(accumulator_dtype(zeros.dtype))
    for name, x in tangents.items():
        term = problem.with_arrays({name: x})
        if name in ("addend", "weight"):
            addend = jnp.where(pattern.is_used(), term.arrays()["addend"], 0)
            total += checked_by(pattern, scaled(addend, term.weight))
        else:
            total += multiply(term.without_addend()).astype(total.dtype)
    return total.astype(zeros.dtype)


@functools.partial(_tangent.defjvp, symbolic_zeros=True)
def _push_tangent_forward(select: Deferred, primals: Any, marked: Any) -> tuple[jax.Array, Any]:
    """JAX differentiates the terms one by one, so that they stay in the kernels."""
    problem, tangents = primals
    result = _tangent(select, problem, tangents)

    def terms(arrays: ByName, changing: ByName) -> jax.Array:
        multiply, zeros = functools.partial(product, select), jnp.zeros_like(result)
        return _sum_of_terms(multiply, zeros, problem.with_arrays(arrays), tangents | changing)

    steps = nonzero(marked[0].arrays()), nonzero(marked[1])
    start = {x: problem.arrays()[x] for x in steps[0]}, {x: tangents[x] for x in steps[1]}
    return result, jax.jvp(terms, start, steps)[1]


def _pull_back(
    select: Deferred, problem: SparseProduct, tangents: ByName, d_result: jax.Array
) -> ByName:
    """Each operand's gradient is the product that wants it, with the cotangent as an operand."""
    pattern = problem.pattern
    plain = problem.without_addend()
    wanted = OPERANDS[problem.wanted]
    every = plain.with_arrays({wanted: d_result})
    found = {x: _operand_gradient(select, every, x, tangents[x]) for x in OPERANDS if x in tangents}
    if "scale" in tangents:
        # Without its scale, the product may overflow the operands' dtype. A kernel could not take
        # so wide a cotangent, so this one leaves its derivatives to XLA.
        wide = d_result.astype(accumulator_dtype(d_result.dtype))
        unscaled = _call_product(select, plain.with_arrays({wanted: wide, "scale": ONE}))
        found["scale"] = factor_gradient(tangents["scale"], unscaled, d_result)
    if problem.addend is None:
        return found
    d_result = jnp.where(pattern.is_used(), d_result, 0)
    if "addend" in tangents:
        d_addend = checked_by(pattern, scaled(d_result, problem.weight))
        found["addend"] = sum_like(d_addend, tangents["addend"])
    if "weight" in tangents:
        d_result = checked_by(pattern, d_result)
        found["weight"] = factor_gradient(tangents["weight"], problem.addend, d_result)
    return found


def _operand_gradient(
    select: Deferred, problem: SparseProduct, name: str, like: jax.Array
) -> jax.Array:
    # A kernel scales its finished sum, so it cannot sum over batch rows whose scales differ.
    apart = like
    if not isinstance(scale := problem.scale, float):
        apart, _ = jnp.broadcast_arrays(like, jnp.expand_dims(scale, range(scale.ndim, like.ndim)))
    problem = dataclasses.replace(problem.with_arrays({name: apart}), wanted=OPERANDS.index(name))
    return summed_like(product(select, problem), like)
