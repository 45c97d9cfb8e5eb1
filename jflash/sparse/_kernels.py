"""The block-sparse kernels under JAX's transformations: gradients, vmap and sharding."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends.base import sum_like
from jflash._dispatch.choose import Deferred
from jflash._jax.debugging import checked, unchecked
from jflash._jax.kernel_call import call_kernel, numbered
from jflash._jax.numbers import Numeric, accumulator_dtype
from jflash._jax.sharding import vary_alike, with_batch_axes
from jflash._problem.spoiling import with_nan
from jflash._static import StaticFloat
from jflash.sparse._backends import SparseBackend, SparseXla, choose_sparse
from jflash.sparse._problem import BLOCK_AXES, SoftmaxGradients, SparseProduct, SparseSoftmax
from jflash.sparse._xla import checked_by, scaled

ONE = StaticFloat(1)

_Problem = TypeVar("_Problem", SparseProduct, SparseSoftmax)
#: For the backward pass: the problem with its result as `blocks`, and the blocks if the scale is
#: learned.
_SoftmaxResiduals = tuple[SparseSoftmax, jax.Array | None]


def run(problem: SparseProduct | SparseSoftmax, refusal: str | None) -> jax.Array:
    """The result of a problem whose arrays may lack leading batch axes.

    With a `refusal`, it has only a type, and lowering it is an error with that message.
    """
    if isinstance(problem, SparseProduct):
        name = "product"
        values = problem.operands
    else:
        name = "softmax"
        values = (problem.blocks,)
    dtype = jax.dtypes.canonicalize_dtype(next(x.dtype for x in values if x is not None))
    with unchecked():
        result = _run(Deferred(choose_sparse, dtype, refusal), problem)
    return checked(result, f"jflash's block-sparse {name}")


@functools.partial(jax.jit, static_argnums=0)
def _run(select: Deferred, problem: SparseProduct | SparseSoftmax) -> jax.Array:
    ranks = jax.tree.map(lambda x, axes: x.ndim - len(axes.split()), problem, problem.axes())
    problem = vary_alike(with_batch_axes(problem, max(jax.tree.leaves(ranks))))
    if isinstance(problem, SparseProduct):
        return _product(select, problem)
    # The backward pass keeps only the result, which must therefore have the shape of the blocks.
    blocks = jnp.broadcast_to(problem.blocks, problem.result.shape)
    return _softmax(select, dataclasses.replace(problem, blocks=blocks))


def _call(
    step: Callable[..., Any],
    select: Deferred,
    outputs: Callable[[_Problem], object],
    shapes: object,
    problem: _Problem,
    *more_blocks: jax.Array,
) -> Any:
    """`step(backend, problem, *more_blocks)` on each device's share of the batch.

    `outputs` makes `call_kernel`'s argument of that name from the problem with its arrays numbered.
    `shapes` is a pytree of the results' types.
    """
    rank = problem.pattern.batch_rank
    # `call_kernel` reads the batch from its first argument, and no operand need have the whole
    # batch. This array has its shape and sharding. Nothing reads it, so it is never computed.
    each = (jnp.any(x, range(rank, x.ndim)) for x in jax.tree.leaves((problem, more_blocks)))
    arguments = functools.reduce(operator.or_, each), problem, *more_blocks

    def on(backend: SparseBackend, _: jax.Array, *rest: object) -> Any:
        return step(backend, *rest)

    def differentiable(backend: SparseBackend, batch: jax.Array, *rest: object) -> Any:
        return on(SparseXla(backend.device), batch, *rest)

    axes = "", problem.axes(), *[BLOCK_AXES] * len(more_blocks)
    kernel = functools.wraps(step)(on)
    results = outputs(numbered(arguments)[1])
    return call_kernel(kernel, differentiable, select, arguments, axes, results, shapes)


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


def _call_product(select: Deferred, problem: SparseProduct) -> jax.Array:
    def output(places: SparseProduct) -> str | int:
        like = places.operands[problem.wanted]
        return problem.axes_of(problem.wanted) if like is None else like

    return _call(_local_product, select, output, problem.result, problem)


def _product_and_problem(
    select: Deferred, problem: SparseProduct
) -> tuple[jax.Array, SparseProduct]:
    return _call_product(select, problem), problem


def _pull_product_back(
    select: Deferred, problem: SparseProduct, d_result: jax.Array
) -> tuple[SparseProduct]:
    """Each operand's gradient is the product that wants it, with the cotangent as an operand."""
    given = problem.operands
    addend = problem.addend
    plain = dataclasses.replace(problem, addend=None, weight=None)
    every = dataclasses.replace(plain, operands=tuple(d_result if x is None else x for x in given))
    d_operands = tuple(
        None if x is None else _call_product(select, dataclasses.replace(every, wanted=i))
        for i, x in enumerate(given)
    )
    found: dict[str, object] = {"operands": d_operands}
    if not isinstance(problem.scale, float):
        # Without its scale, the product may overflow the operands' dtype.
        wide = d_result.astype(accumulator_dtype(d_result.dtype))
        operands = tuple(wide if x is None else x for x in given)
        unscaled = _call_product(select, dataclasses.replace(plain, operands=operands, scale=ONE))
        found["scale"] = _factor_gradient(problem.scale, unscaled, d_result)
    if addend is not None:
        d_result = jnp.where(problem.pattern.is_used(), d_result, 0)
        d_addend = checked_by(problem.pattern, scaled(d_result, problem.weight))
        found["addend"] = sum_like(d_addend, addend)
        if not isinstance(problem.weight, float):
            d_result = checked_by(problem.pattern, d_result)
            found["weight"] = _factor_gradient(problem.weight, addend, d_result)
    return (_with_gradients(problem, found),)


_product = jax.custom_vjp(_call_product, nondiff_argnums=(0,))
_product.defvjp(_product_and_problem, _pull_product_back)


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


def _call_softmax(select: Deferred, problem: SparseSoftmax) -> jax.Array:
    return _call(_local_softmax, select, lambda _: BLOCK_AXES, problem.result, problem)


def _softmax_and_problem(
    select: Deferred, problem: SparseSoftmax
) -> tuple[jax.Array, _SoftmaxResiduals]:
    result = _call_softmax(select, problem)
    logits = None if isinstance(problem.scale, float) else problem.blocks
    return result, (dataclasses.replace(problem, blocks=result), logits)


def _pull_softmax_back(
    select: Deferred, residuals: _SoftmaxResiduals, d_result: jax.Array
) -> tuple[SparseSoftmax]:
    def backward(problem: SparseSoftmax) -> SoftmaxGradients:
        outputs = operator.attrgetter("blocks", "relative")
        return _call(_local_softmax_backward, select, outputs, outputs(problem), problem, d_result)

    problem, logits = residuals
    found = dict(zip(("blocks", "relative"), backward(problem), strict=True))
    if logits is not None:
        d_logits, _ = backward(dataclasses.replace(problem, scale=ONE, relative=None))
        found["scale"] = _factor_gradient(problem.scale, logits, d_logits)
    return (_with_gradients(problem, found),)


_softmax = jax.custom_vjp(_call_softmax, nondiff_argnums=(0,))
_softmax.defvjp(_softmax_and_problem, _pull_softmax_back)


def _factor_gradient(factor: Numeric, x: jax.Array, d_product: jax.Array) -> jax.Array:
    """The gradient of `factor` in `factor * x`. Hidden or spare parts of `x` may not be finite."""
    wide = accumulator_dtype(x.dtype)
    terms = jnp.where((d_product == 0) & ~jnp.isfinite(x), 0, x).astype(wide)
    return sum_like((terms * d_product.astype(wide)).sum((-3, -2, -1)), factor)


def _with_gradients(problem: _Problem, found: Mapping[str, object]) -> _Problem:
    """The problem's cotangent: these fields, and None for all other arrays."""
    return dataclasses.replace(jax.tree.map(lambda _: None, problem), **found)
