"""The block-sparse operations and their gradients on dense float64 matrices, in NumPy."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash import sparse

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]
BATCHES = [(), (2,), (2, 2)]
#: PyTorch's relative tolerances.
RTOL = {jnp.float16: 1e-3, jnp.bfloat16: 1.6e-2, jnp.float32: 1.3e-6, jnp.float64: 1e-12}


def pairwise(*factors):
    """27 rows in which every two values of any two factors meet. A factor has up to three."""
    points = list(itertools.product(range(3), repeat=3))
    forms = [x for x in points if any(x) and next(filter(None, x)) == 1]
    columns = list(zip(factors, forms[: len(factors)], strict=True))
    return [tuple(x[np.dot(form, at) % 3 % len(x)] for x, form in columns) for at in points]


def label(x):
    return (
        f"({','.join(map(label, x))})" if isinstance(x, tuple) else getattr(x, "__name__", str(x))
    )


def wide(x):
    return np.asarray(x).astype(np.float64)


def normal(shape, dtype, seed=0, spread=1.0):
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def positive(shape, dtype, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(dtype)


class Drawn(NamedTuple):
    """A BSR, and which of its blocks are stored, [..., rows, columns]."""

    bsr: sparse.BSR
    layout: np.ndarray

    @property
    def is_stored(self):
        return expand(self.layout, self.bsr.blocksize)

    def dense(self, data=None):
        """Data in this pattern as float64 matrices. Spare blocks must be zeros in a result."""
        values = wide(self.bsr.data if data is None else data)
        batch = np.broadcast_shapes(values.shape[:-3], self.layout.shape[:-2])
        values = np.broadcast_to(values, batch + values.shape[-3:])
        layout = np.broadcast_to(self.layout, batch + self.layout.shape[-2:])
        grid = np.zeros(layout.shape + self.bsr.blocksize)
        for b in np.ndindex(batch):
            grid[b][layout[b]] = values[b][: layout[b].sum()]
        return grid.swapaxes(-2, -3).reshape(batch + self.bsr.shape[-2:])

    def blocks(self, dense):
        """The inverse of `dense`, with zeros in the spare blocks."""
        (height, width), (rows, columns) = self.bsr.blocksize, self.layout.shape[-2:]
        batch = np.broadcast_shapes(dense.shape[:-2], self.layout.shape[:-2])
        grid = np.broadcast_to(dense, batch + dense.shape[-2:])
        grid = grid.reshape(*batch, rows, height, columns, width).swapaxes(-2, -3)
        layout = np.broadcast_to(self.layout, (*batch, rows, columns))
        data = np.zeros((*batch, self.bsr.nnz, height, width))
        for b in np.ndindex(batch):
            data[b][: layout[b].sum()] = grid[b][layout[b]]
        return data

    def with_data(self, data):
        return sparse.BSR(data, self.bsr.indices, self.bsr.indptr, self.bsr.shape[-2:])


def expand(layout, blocksize):
    return layout.repeat(blocksize[0], -2).repeat(blocksize[1], -1)


def draw(shape, block, dtype, values=normal, share=0.4, spare=0, layout=None, data_batch=None):
    """Each matrix has its own pattern, with an empty row and column if there is room.

    Spare blocks hold NaN.
    """
    (*batch, M, N), rng = shape, np.random.default_rng(1)
    height, width = np.broadcast_to(block, 2).tolist()
    if layout is None:
        chances = rng.random((*batch, M // height, N // width))
        if min(chances.shape[-2:]) > 3:
            chances[..., 1, :] = chances[..., 0] = 2
        flat = chances.reshape(*batch, M // height * (N // width))
        layout = (flat.argsort().argsort() < share * flat.shape[-1]).reshape(chances.shape)
        layout &= chances < 2
    used = int(layout.sum((-2, -1)).max())
    indices = np.full((*layout.shape[:-2], used + spare), N // width)
    for b in np.ndindex(layout.shape[:-2]):
        indices[b][: layout[b].sum()] = layout[b].nonzero()[1]
    indptr = np.pad(layout.sum(-1).cumsum(-1), [(0, 0)] * (layout.ndim - 2) + [(1, 0)])
    data_batch = batch if data_batch is None else data_batch
    data = values((*data_batch, used + spare, height, width), dtype, seed=2)
    if spare:
        data[..., used:, :, :] = np.nan
    return Drawn(sparse.BSR(data, indices, indptr, (M, N)), layout)


def summed(gradient, like):
    """The gradient of `like`, from that of its broadcast."""
    gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
    return gradient.sum(tuple(i for i, size in enumerate(like.shape) if size == 1), keepdims=True)


def softmax(logits, is_seen):
    logits = np.where(is_seen, logits, -np.inf)
    most = logits.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(logits - np.where(most == -np.inf, 0, most))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def softmax_gradient(weights, d_weights):
    return weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))


def attention(q, k, v, d_out, is_seen, scale, factors=1):
    """The output, dQ, dK and dV. `factors` multiply the weights, as dropout does."""
    q, k, v, d_out = map(wide, (q, k, v, d_out))
    weights = softmax(scale * q @ k.mT, is_seen)
    d_scores = scale * softmax_gradient(weights, factors * (d_out @ v.mT))
    gradients = d_scores @ k, d_scores.mT @ q, (factors * weights).mT @ d_out
    return (factors * weights) @ v, *map(summed, gradients, (q, k, v))


def with_gradients(function, *arguments, values=normal):
    """Under jit: the result and the arguments' gradients, and then the cotangent that was used."""
    like = jax.eval_shape(function, *arguments)
    d_result = values(like.shape, like.dtype, seed=9)

    @jax.jit
    def both(arguments, d_result):
        result, pull_back = jax.vjp(function, *arguments)
        return result, *pull_back(d_result)

    return both(arguments, d_result), wide(d_result)


def assert_near(got, want, dtype, **tolerances):
    """By default within one rounding of the largest value, or 32 in float32, as for attention."""
    for index, (x, y) in enumerate(zip(got, want, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, dtype), index
        epsilon = float(jnp.finfo(dtype).eps) * (32 if x.dtype.itemsize > 2 else 1)
        limits = tolerances or {"rtol": 0, "atol": epsilon * np.abs(y).max(initial=0)}
        np.testing.assert_allclose(wide(x), y, **limits, equal_nan=False, err_msg=str(index))


def check_mm(drawn, x, values=normal, **tolerances):
    def function(data, x):
        return sparse.bsr_dense_mm(drawn.with_data(data), x)

    got, d_out = with_gradients(function, drawn.bsr.data, x, values=values)
    matrix, d_data = drawn.dense(), drawn.blocks(d_out @ wide(x).mT)
    want = matrix @ wide(x), summed(d_data, drawn.bsr.data), summed(matrix.mT @ d_out, x)
    assert_near(got, want, x.dtype, **tolerances)


def check_addmm(drawn, a, b, alpha=1.0, beta=1.0, values=normal, **tolerances):
    def function(data, a, b):
        return sparse.sampled_addmm(drawn.with_data(data), a, b, alpha=alpha, beta=beta).data

    got, d_data = with_gradients(function, drawn.bsr.data, a, b, values=values)
    d_out = drawn.dense(d_data)
    want = (
        drawn.blocks(alpha * wide(a) @ wide(b) + beta * drawn.dense()),
        summed(drawn.blocks(beta * d_out), drawn.bsr.data),
        summed(alpha * d_out @ wide(b).mT, a),
        summed(alpha * wide(a).mT @ d_out, b),
    )
    assert_near(got, want, a.dtype, **tolerances)


def check_softmax(drawn, for_gradient=(), **tolerances):
    def function(data):
        return sparse.bsr_softmax(drawn.with_data(data)).data

    got, d_data = with_gradients(function, drawn.bsr.data)
    weights = softmax(drawn.dense(), drawn.is_stored)
    d_logits = summed(drawn.blocks(softmax_gradient(weights, drawn.dense(d_data))), drawn.bsr.data)
    assert_near(got[:1], [drawn.blocks(weights)], drawn.bsr.dtype, **tolerances)
    assert_near(got[1:], [d_logits], drawn.bsr.dtype, **dict(for_gradient))
