"""`scaled_dot_product_attention` under a BSR mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash.sparse import BSR, scaled_dot_product_attention
from tests.support import with_reference
from tests.support.sparse import dense
from tests.support.sparse.dense import (
    BATCHES,
    DTYPES,
    RTOL,
    draw,
    label,
    normal,
    pairwise,
    positive,
)

pytestmark = pytest.mark.usefixtures("each_default")


def test_a_worked_example():
    for block, want in [([True, False], 10), ([True, True], 15), (np.array([1, 9], "f2"), 15)]:
        mask = BSR(np.array([[block]]), [0], [0, 1, 1], (2, 4))
        q, k, v = (
            np.zeros((2, 1), "f2"),
            np.ones((4, 1), "f2"),
            np.array([[10, 20, 30, 40]], "f2").T,
        )
        assert scaled_dot_product_attention(q, k, v, mask).tolist() == [[want], [0]]


@pytest.mark.parametrize(
    "row",
    pairwise(DTYPES, *[BATCHES] * 4, [16, 32, 64], *[[0, 128, 256]] * 3, [None, 1 / 16]),
    ids=label,
)
def test_grid(row, each_default):
    dtype, *batches, block, L, S, E, scale = row
    if (each_default, dtype) == ("hopper", jnp.float32):
        pytest.skip("the Hopper back end takes no float32")
    layout = np.broadcast_to(
        np.tri(L // block, S // block, dtype=bool), (*batches[3], L // block, S // block)
    )
    drawn, scale = draw((*batches[3], L, S), block, dtype, layout=layout), scale if E else 1 / 16
    shapes = [(*batches[0], L, E), (*batches[1], S, E), (*batches[2], S, 128)]
    q, k, v = map(positive, shapes, [dtype] * 3, range(3))
    got = scaled_dot_product_attention(q, k, v, drawn.bsr, scale=scale)
    want = dense.softmax(dense.wide(q) @ k.mT * (scale or E**-0.5), drawn.is_stored) @ v
    atol = 1e-3 if dtype == jnp.float16 else 1e-5
    dense.assert_near([got], [want], dtype, atol=atol, rtol=RTOL[dtype])


@pytest.mark.parametrize(
    ("block", "scale", "rate"), [(16, None, 0), ((3, 5), -0.3, 0), (32, 0.2, 0.4)], ids=label
)
def test_gradients_with_a_traced_pattern(block, scale, rate, each_default):
    dtype, key = jnp.float16 if each_default == "hopper" else jnp.float32, jax.random.PRNGKey(3)
    drawn = draw((2, 1, 192, 160), block, dtype, spare=2)
    q, k, v = map(normal, [(3, 192, 16), (160, 16), (2, 3, 160, 24)], [dtype] * 3, range(3))
    attend = functools.partial(
        scaled_dot_product_attention, dropout_p=rate, scale=scale, dropout_key=key
    )
    got, d_out = dense.with_gradients(lambda *x: jax.jit(attend)(*x, drawn.bsr), q, k, v)
    kept = with_reference.kept(key, rate, 6, 1, 192, 160, 0).reshape(2, 3, 192, 160) if rate else 1
    want = dense.attention(q, k, v, d_out, drawn.is_stored, scale or 0.25, kept / (1 - rate))
    dense.assert_near(got, want, dtype)


@pytest.mark.parametrize("mask_batch", [(), (2, 1), (3,)], ids=label)
@pytest.mark.parametrize("shared", [(2, 1), (3,), ()], ids=label)
def test_shared_keys_and_values(shared, mask_batch, each_default):
    dtype = jnp.float16 if each_default == "hopper" else jnp.float32
    drawn = draw((*mask_batch, 96, 160), 16, dtype)
    shapes = (2, 3, 96, 16), (*shared, 160, 16), (*shared, 160, 24)
    arrays = [*map(normal, shapes, [dtype] * 3, range(3))]
    attend = functools.partial(scaled_dot_product_attention, attn_mask=drawn.bsr)
    got, d_out = dense.with_gradients(attend, *arrays)
    dense.assert_near(got, dense.attention(*arrays, d_out, drawn.is_stored, 0.25, 1), dtype)


def test_shared_keys_and_values_are_not_copied():
    q, k = jnp.ones((64, 128, 16), "f2"), jnp.ones((2**20, 16), "f2")
    mask = BSR(np.ones((1, 128, 128), bool), [0], [0, 1], (128, 2**20))
    attend = jax.jit(lambda q, k, mask: scaled_dot_product_attention(q, k, k, mask))
    memory = attend.lower(q, k, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < len(q) * k.nbytes / 2


def test_dropping_everything_gives_zeros():
    x, mask = normal((32, 8), "f2"), draw((32, 32), 16, "f2").bsr
    attend = functools.partial(scaled_dot_product_attention, dropout_key=jax.random.key(0))
    got, _ = dense.with_gradients(lambda x: attend(x, x, x, mask, 1.0), x)
    assert not np.any(got)


def test_no_score_is_stored():
    x, mask = jnp.ones((8192, 16), "f2"), draw((8192, 8192), 128, bool, share=0.5).bsr
    gradient = jax.grad(lambda x: scaled_dot_product_attention(x, x, x, mask).sum())
    memory = jax.jit(gradient).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < mask.data.size
