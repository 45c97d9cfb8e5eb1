"""Checks of Triton's block-sparse operations against dense float64 matrices."""

import jax.numpy as jnp
import numpy as np

from jflash.compat import triton_ops
from tests.support.sparse import dense
from tests.support.sparse.dense import normal, wide

#: Triton's tolerances.
TOLERANCES = {jnp.float16: {"rtol": 1e-3, "atol": 1e-3}, jnp.float32: {"rtol": 1e-4, "atol": 1e-5}}


def random_layout(H, R, C):
    layout = np.random.default_rng(0).integers(0, 2, (H, R, C))
    layout[-1, R // 2] = layout[-1, :, 1] = 0
    return layout


def packed(x, layout, block):
    cuts = [
        (h, *(slice(i * block, i * block + block) for i in at)) for h, *at in np.argwhere(layout)
    ]
    return np.stack([x[:, h, rows, columns] for h, rows, columns in cuts], 1)


def unpacked(x, layout, block):
    grid = np.zeros((len(x), *layout.shape, block, block))
    grid[:, layout != 0] = wide(x)
    return grid.swapaxes(3, 4).reshape(*grid.shape[:2], -1, layout.shape[2] * block)


def check_matmul(mode, flags, block, dtype, Z=3, H=2, sizes=(512, 384, 256)):
    """`flags` are trans_a, trans_b and trans_c."""
    (M, N, K), sparse = sizes, "abc".index("cab"[mode.index("s")])

    def turned(x, i):
        return x.mT if flags[i] else x

    shapes = [
        x[::-1] if flag else x for x, flag in zip([(M, K), (K, N), (M, N)], flags, strict=True)
    ]
    layout = random_layout(H, *(side // block for side in shapes[sparse]))

    def stored(x, i):
        return packed(x, layout, block) if i == sparse else x

    def as_matrix(x, i):
        return turned(unpacked(x, layout, block) if i == sparse else wide(x), i)

    inputs = [stored(normal((Z, H, *shapes[i]), dtype, i, 0.1), i) for i in range(2)]
    got, d_out = dense.with_gradients(triton_ops.matmul(layout, block, mode, *flags), *inputs)
    a, b, d_c = map(as_matrix, (*inputs, d_out), range(3))
    want = [stored(turned(x, i), i) for x, i in [(a @ b, 2), (d_c @ b.mT, 0), (a.mT @ d_c, 1)]]
    dense.assert_near(got, want, dtype, **TOLERANCES.get(dtype, {}))


def check_softmax(layout, block, dtype, scale, is_causal, relative=None, is_dense=False, Z=2):
    """`relative` is the batch size, the heads and E of rel_logits. With it, `scale` is traced."""
    H, M, N = np.multiply(layout.shape, (1, block, block))
    a = normal((Z, layout.sum(), block, block), dtype)
    more = (
        [normal((*relative[:2], M, relative[2]), dtype, 1), np.float32(scale)] if relative else []
    )
    operation = triton_ops.softmax(layout, block, is_dense)

    def function(a, rel_logits=None, scale=scale):
        return operation(a, scale=scale, rel_logits=rel_logits, is_causal=is_causal)

    got, d_out = dense.with_gradients(function, a, *more)
    x, (m, n) = unpacked(a, layout, block), np.indices((M, N))
    logits = scale * x
    if relative:
        e = relative[2] - 1 - m + n
        has = (e >= 0) & (e < relative[2])
        logits[..., has] += more[0][..., m[has], e[has]]
    weights = dense.softmax(
        logits, dense.expand(layout != 0, (block, block)) & ((n <= m) | (not is_causal))
    )
    d_logits = dense.softmax_gradient(weights, unpacked(d_out, layout, block))
    want = [packed(y, layout, block) for y in (weights, scale * d_logits)]
    if relative:
        d_relative = np.zeros((Z, H, M, relative[2]))
        d_relative[..., m[has], e[has]] = d_logits[..., has]
        want.append(dense.summed(d_relative, more[0]))
        bound = 4 * float(jnp.finfo(dtype).eps) * np.abs(d_logits * x).sum()
        assert abs(got[3] - np.vdot(d_logits, x)) <= bound
    dense.assert_near(got[: len(want)], want, dtype, **TOLERANCES.get(dtype, {}))
