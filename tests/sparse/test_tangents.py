"""`jax.jvp` of each block-sparse function, against dense float64 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash.sparse import (
    BSR,
    bsr_dense_mm,
    bsr_softmax,
    sampled_addmm,
    scaled_dot_product_attention,
)
from tests.support import with_reference
from tests.support.sparse import dense, tangents
from tests.support.sparse.cases import CASES, also_interpreted
from tests.support.sparse.dense import draw, label, normal, wide
from tests.support.sparse.tangents import directions, push

shapes = pytest.mark.parametrize(
    ("name", "dtype"),
    [("spare_blocks", jnp.float32), ("crossed_batches", jnp.bfloat16), ("no_blocks", jnp.float16)],
    ids=label,
)


def case(name, dtype):
    """A matrix, and the sampled product's two dense operands."""
    shape, block, batch, free, options = CASES[name]
    a, b = normal((*batch, shape[-2], free), dtype), normal((free, shape[-1]), dtype, seed=1)
    return draw(shape, block, dtype, **options), a, b


@shapes
@also_interpreted
def test_the_product(name, dtype, sparse_kernels):
    drawn, a, b = case(name, dtype)
    x = normal((*a.shape[:-2], *b.T.shape), dtype)
    d_data, dx = given = directions(drawn.bsr.data, x)
    got = push(lambda data, x: bsr_dense_mm(drawn.with_data(data), x), (drawn.bsr.data, x), given)
    want = drawn.dense() @ wide(x), drawn.dense(d_data) @ wide(x) + drawn.dense() @ wide(dx)
    dense.assert_near(got, want, dtype)


def check_addmm(name, dtype, places):
    drawn, a, b = case(name, dtype)
    arguments = drawn.bsr.data, a, b, np.float32(-0.5), np.float32(1.5)
    given = [x if i in places else None for i, x in enumerate(directions(*arguments))]

    def function(data, a, b, alpha, beta):
        return sampled_addmm(drawn.with_data(data), a, b, alpha=alpha, beta=beta).data

    got = push(function, arguments, given)
    pairs = zip(arguments, given, strict=True)
    d_data, da, db, d_alpha, d_beta = (wide(np.zeros_like(x) if t is None else t) for x, t in pairs)
    _, a, b, alpha, beta = map(wide, arguments)
    tangent = alpha * (da @ b + a @ db) + d_alpha * a @ b
    tangent = tangent + beta * drawn.dense(d_data) + d_beta * drawn.dense()
    dense.assert_near(
        got, [*map(drawn.blocks, (alpha * a @ b + beta * drawn.dense(), tangent))], dtype
    )


@shapes
@also_interpreted
def test_the_sampled_product(name, dtype, sparse_kernels):
    check_addmm(name, dtype, range(5))


@pytest.mark.parametrize("place", [0, 3])
def test_one_tangent_that_lacks_a_batch_axis(place, sparse_kernels):
    check_addmm("crossed_batches", jnp.float32, [place])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("spare_blocks", jnp.float32), ("one_long_row", jnp.bfloat16), ("no_blocks", jnp.float16)],
    ids=label,
)
@also_interpreted
def test_the_softmax(name, dtype, sparse_kernels):
    drawn = case(name, dtype)[0]
    given = directions(drawn.bsr.data)
    got = push(lambda data: bsr_softmax(drawn.with_data(data)).data, [drawn.bsr.data], given)
    weights = dense.softmax(drawn.dense(), drawn.is_stored)
    want = weights, dense.softmax_gradient(weights, drawn.dense(*given))
    dense.assert_near(got, [*map(drawn.blocks, want)], dtype)


@also_interpreted
def test_hidden_logits_have_no_tangent(sparse_kernels):
    """Their own is infinite here. The first row has no other."""
    drawn, x = draw((16, 16), 16, "f4", share=1), normal((16, 16), "f4")
    is_seen = np.tri(16, k=-1, dtype=bool)
    input = drawn.with_data(np.where(is_seen, x, -np.inf)[None])

    def function(beta):
        return bsr_softmax(sampled_addmm(input, x, x, alpha=0, beta=beta)).data[0]

    weights = dense.softmax(2 * wide(x), is_seen)
    want = weights, dense.softmax_gradient(weights, wide(x))
    dense.assert_near(push(function, [2.0], [1.0]), want, jnp.float32)


def test_a_factor_of_zero_hides_nan_in_tangents(sparse_kernels):
    drawn, ones = draw((16, 16), 16, "f4", share=1), np.ones((16, 16), "f4")

    def function(data, a, alpha, beta):
        return sampled_addmm(drawn.with_data(data), a, ones, alpha=alpha, beta=beta).data

    for data, a, alpha, beta, want in [(np.nan, 1, 2.0, 0.0, 32), (1, np.nan, 0.0, 3.0, 3)]:
        arrays = data * ones[None], a * ones
        assert (np.array(push(function, (*arrays, alpha, beta), (*arrays, 0.0, 0.0))) == want).all()


def test_a_whole_bsr():
    drawn = draw((48, 48), 16, "f4")
    integers = (np.zeros(x.shape, jax.dtypes.float0) for x in jax.tree.leaves(drawn.bsr)[1:])
    d_data = directions(drawn.bsr.data)[0]
    tangent = jax.tree.unflatten(jax.tree.structure(drawn.bsr), [d_data, *integers])
    got = jax.jvp(bsr_softmax, [drawn.bsr], [tangent])[1]
    want = dense.softmax_gradient(
        dense.softmax(drawn.dense(), drawn.is_stored), drawn.dense(d_data)
    )
    assert isinstance(got, BSR)
    dense.assert_near([got.data], [drawn.blocks(want)], jnp.float32)


def test_attention(each_default):
    """With a traced pattern, shared keys and dropout."""
    dtype, key = jnp.float16 if each_default == "hopper" else jnp.float32, jax.random.PRNGKey(3)
    drawn, rate = draw((2, 1, 192, 160), 32, dtype, spare=2), 0.4
    arrays = [*map(normal, [(3, 192, 16), (160, 16), (2, 3, 160, 24)], [dtype] * 3, range(3))]

    def attend(q, k, v, mask):
        return scaled_dot_product_attention(q, k, v, mask, rate, scale=0.2, dropout_key=key)

    got = push(attend, [*arrays, drawn.bsr], given := directions(*arrays))
    kept = with_reference.kept(key, rate, 6, 1, 192, 160, 0).reshape(2, 3, 192, 160) / (1 - rate)
    dense.assert_near(got, tangents.attention(arrays, given, drawn.is_stored, 0.2, kept), dtype)
