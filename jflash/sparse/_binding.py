"""Makes a block-sparse kernel work under `jax.vmap`, sharding and differentiation."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends.base import sum_like
from jflash._dispatch.choose import Deferred
from jflash._jax.kernel_call import DerivativeRules, call_kernel, numbered
from jflash._jax.numbers import accumulator_dtype
from jflash.sparse._backends import SparseBackend, SparseXla
from jflash.sparse._problem import BLOCK_AXES, ByName, SparseProduct, SparseSoftmax

_Problem = TypeVar("_Problem", SparseProduct, SparseSoftmax)


def call(
    step: Callable[..., Any],
    select: Deferred,
    outputs: Callable[[_Problem], object],
    shapes: object,
    problem: _Problem,
    *more_blocks: jax.Array | None,
    tangents: ByName | None = None,
    pull_back: Callable[..., ByName] | None = None,
) -> Any:
    """`step(backend, problem, *more_blocks)` on each device's share of the batch.

    `outputs` makes `call_kernel`'s argument of that name from the problem with its arrays numbered.
    `shapes` is a pytree of the results' types.

    With `tangents` of some of the problem's arrays, `step` takes those last, and is linear in them.
    Its transpose is `pull_back(select, problem, *more_blocks, tangents, d_result)`. There the
    tangents only tell their gradients' shapes: a vmap may have widened them or the arrays alone.
    """
    arguments: tuple[Any, ...] = _batch(problem, more_blocks), problem, *more_blocks
    axes: tuple[Any, ...] = "", problem.axes(), *jax.tree.map(lambda _: BLOCK_AXES, more_blocks)
    if tangents is not None:
        arguments += (tangents,)
        axes += ({name: problem.axes().arrays()[name] for name in tangents},)

    def on(backend: SparseBackend, _: jax.Array, *rest: object) -> Any:
        return step(backend, *rest)

    def differentiable(backend: SparseBackend, batch: jax.Array, *rest: object) -> Any:
        return on(SparseXla(backend.device), batch, *rest)

    kernel = functools.wraps(step)(on)
    results = outputs(numbered(arguments)[1])
    rules = DerivativeRules(transpose=pull_back and (lambda _, *rest: pull_back(select, *rest)))
    return call_kernel(kernel, differentiable, select, arguments, axes, results, shapes, rules)


def _batch(problem: SparseProduct | SparseSoftmax, more: object) -> jax.Array:
    """`call_kernel` reads the batch from its first argument, and no operand need have all of it.

    This array has its shape and sharding. It is all False, so XLA reads no operand to make it, even
    where it is kept for a backward pass.
    """
    rank = problem.pattern.batch_rank
    each = (jnp.any(x, range(rank, x.ndim)) for x in jax.tree.leaves((problem, more)))
    return functools.reduce(operator.or_, each) & False


def summed_like(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """`sum_like`, which adds no step if there is nothing to sum."""
    return gradient if gradient.shape == like.shape else sum_like(gradient, like)


def factor_gradient(factor: jax.Array, x: jax.Array, d_product: jax.Array) -> jax.Array:
    """The gradient of `factor` in `factor * x`. Hidden or spare parts of `x` may not be finite."""
    wide = accumulator_dtype(x.dtype)
    terms = jnp.where((d_product == 0) & ~jnp.isfinite(x), 0, x).astype(wide)
    return sum_like((terms * d_product.astype(wide)).sum(range(factor.ndim, x.ndim)), factor)
