"""Tangents of the block-sparse operations, and their dense float64 formulas in NumPy."""

import jax
import numpy as np

from tests.support.sparse import dense
from tests.support.sparse.dense import normal, wide


def directions(*arguments):
    """A tangent for each. It is NaN where its argument is, as in spare blocks."""
    arrays = enumerate(map(np.asarray, arguments))
    return [
        np.where(np.isnan(x), x, normal(x.shape or 1, x.dtype, 20 + i).reshape(x.shape))
        for i, x in arrays
    ]


def push(function, arguments, tangents):
    """Under jit: the result and its tangent. An argument whose tangent is None is held fixed."""

    @jax.jit
    def both(arguments, given):
        def of_some(some):
            return function(*(some.get(i, x) for i, x in enumerate(arguments)))

        return jax.jvp(of_some, [{i: arguments[i] for i in given}], [given])

    return both(arguments, {i: x for i, x in enumerate(tangents) if x is not None})


def attention(arrays, tangents, is_seen, scale, factors=1):
    """The output and its tangent. `factors` multiply the weights, as dropout does."""
    q, k, v, dq, dk, dv = map(wide, (*arrays, *tangents))
    weights = dense.softmax(scale * q @ k.mT, is_seen)
    d_weights = dense.softmax_gradient(weights, scale * (dq @ k.mT + q @ dk.mT))
    return (factors * weights) @ v, (factors * d_weights) @ v + (factors * weights) @ dv
