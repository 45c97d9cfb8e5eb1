"""Runs a block-sparse problem, on the back end that its device gets."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jflash._dispatch.choose import Deferred
from jflash._jax.debugging import checked, unchecked
from jflash._jax.sharding import vary_alike, with_batch_axes
from jflash.sparse._backends import choose_sparse
from jflash.sparse._problem import SparseProduct, SparseSoftmax
from jflash.sparse._product import product
from jflash.sparse._softmax import softmax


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
        return product(select, problem)
    # The backward pass keeps only the result, which must therefore have the shape of the blocks.
    blocks = jnp.broadcast_to(problem.blocks, problem.result.shape)
    return softmax(select, dataclasses.replace(problem, blocks=blocks))
