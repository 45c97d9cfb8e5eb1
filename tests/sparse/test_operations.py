"""`bsr_dense_mm`, `sampled_addmm` and `bsr_softmax`: values and gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special

from jflash.sparse import BSR, bsr_dense_mm, bsr_softmax, sampled_addmm
from tests.support.sparse import cases, dense
from tests.support.sparse.cases import also_interpreted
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

pytestmark = pytest.mark.usefixtures("sparse_kernels")
BLOCKS, SIZES = [16, 32, 64], [0, 128, 256]


def example(block=(1.0, 0.0)):
    """2 x 4, with one block at the top left."""
    return BSR(np.array([[block]], np.float32), [0], [0, 1, 1], (2, 4))


def test_worked_examples():
    mat1, mat2 = jnp.array([[1.0], [2.0]]), jnp.array([[1.0, 2, 3, 4]])
    assert sampled_addmm(example(), mat1, mat2, alpha=2, beta=10).data.tolist() == [[[12, 4]]]
    np.testing.assert_allclose(bsr_softmax(example()).data, [[[0.7311, 0.2689]]], atol=5e-5)
    assert bsr_dense_mm(example(), 10 * mat2.T).tolist() == [[10], [0]]


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_case(operation, name, sparse_kernels):
    for dtype in [jnp.float32] + [jnp.bfloat16] * (sparse_kernels == "triton"):
        cases.check(operation, name, dtype)


@pytest.mark.parametrize(
    "row", pairwise(DTYPES, BATCHES, BATCHES, BLOCKS, SIZES, SIZES, SIZES), ids=label
)
def test_grid_of_bsr_dense_mm(row):
    dtype, sparse_batch, batch, block, M, K, N = row
    drawn = draw((*sparse_batch, M, K), block, dtype, positive)
    dense.check_mm(drawn, positive((*batch, K, N), dtype), positive, atol=1e-5, rtol=RTOL[dtype])


@pytest.mark.parametrize(
    "row",
    pairwise(DTYPES, *[BATCHES] * 3, BLOCKS, SIZES, SIZES, [0, 125, 253], [2, 0], [2, 0]),
    ids=label,
)
def test_grid_of_sampled_addmm(row):
    dtype, batch, batch1, batch2, block, M, N, K, alpha, beta = row
    drawn = draw((*batch, M, N), block, dtype, positive)
    a, b = positive((*batch1, M, K), dtype), positive((*batch2, K, N), dtype, seed=1)
    dense.check_addmm(drawn, a, b, alpha, beta, positive, atol=1e-5, rtol=RTOL[dtype])


@pytest.mark.parametrize(
    "row", pairwise(DTYPES, BATCHES, [2, 3], [2, 3], [0, 6, 12], [0, 6, 12]), ids=label
)
def test_grid_of_bsr_softmax(row):
    dtype, batch, height, width, M, N = row
    drawn = draw((*batch, M, N), (height, width), dtype, positive)
    dense.check_softmax(drawn, atol=1e-5, rtol=RTOL[dtype])


@pytest.mark.parametrize("block", [(1, 1), (1, 150_000)], ids=label)
@pytest.mark.parametrize("dtype", DTYPES)
@also_interpreted
def test_a_row_of_150000(dtype, block):
    drawn = draw((1, 150_000), block, dtype, positive, share=1)
    # PyTorch's atol exceeds every weight. Use float16's least step, and a float32 sum's error.
    atol, rtol = 2**-24 * (dtype == jnp.float16), max(RTOL[dtype], 150_000**0.5 * 2**-24)
    # The gradient is a weight, which is about 1e-5, times a difference of cotangents below 5.
    for_gradient = {"atol": 5 * (atol + rtol * 1e-5), "rtol": 0}
    dense.check_softmax(drawn, for_gradient, atol=atol, rtol=rtol)


@pytest.mark.needs("triton")
@pytest.mark.parametrize(
    ("block", "blocks_in_a_row"),
    [*itertools.product([4, 16, 32, 128], [1, 3, 20, 150]), (4, 5000), (16, 1200), (64, 300)],
)
@pytest.mark.parametrize("sparse_kernels", ["triton"], indirect=True)
def test_each_shape_of_the_softmax_kernel(block, blocks_in_a_row, sparse_kernels):
    """Each spreads a row over other lanes and warps."""
    for dtype in (jnp.bfloat16, jnp.float32):
        drawn = draw((2 * block, 2 * blocks_in_a_row * block), block, dtype, share=0.5)
        dense.check_softmax(drawn, atol=0, rtol=max(RTOL[dtype], 1e-5))


def test_scipy_agrees():
    matrix = scipy.sparse.random_array((96, 64), density=0.01, rng=0, dtype="f4").tobsr((8, 4))
    bsr, a, b = BSR.from_scipy(matrix), normal((96, 7), "f4"), normal((64, 7), "f4")
    ones = scipy.sparse.bsr_array(
        (np.ones_like(matrix.data), matrix.indices, matrix.indptr), (96, 64)
    )
    got = bsr_dense_mm(bsr, b), jax.grad(lambda b: jnp.vdot(bsr_dense_mm(bsr, b), a))(b)
    dense.assert_near(got, (matrix @ b, matrix.T @ a), jnp.float32)
    sampled = sampled_addmm(bsr, a, b.T, beta=3).to_scipy()
    assert abs(sampled - ones.multiply(a @ b.T) - 3 * matrix).max() < 1e-5
    rows, weights = matrix.tocsr().sorted_indices(), bsr_softmax(bsr).to_scipy().tocsr()
    want = [scipy.special.softmax(x) for x in np.split(rows.data, rows.indptr[1:-1]) if len(x)]
    np.testing.assert_allclose(weights.data, np.concatenate(want), rtol=1e-5)


@pytest.mark.parametrize("form", [float, jnp.float32])
@pytest.mark.parametrize(
    ("alpha", "beta", "K", "want"),
    [(2, 0, 1, [2, 2]), (0, 3, 1, [3, 0]), (2, 3, 0, [3, 0]), (0, 0, 1, [0, 0]), (2, 0, 0, [0, 0])],
)
@also_interpreted
def test_a_factor_of_zero_hides_nan(alpha, beta, K, want, form):
    input = example() if beta else example((np.nan, np.inf))
    a, b = (jnp.full(shape, 1.0 if alpha else np.nan) for shape in [(2, K), (K, 4)])
    assert sampled_addmm(input, a, b, alpha=form(alpha), beta=form(beta)).data.tolist() == [[want]]


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, -2.0), (0.0, 0.0)])
def test_gradients_of_the_factors(alpha, beta):
    drawn, a = draw((2, 48, 48), 16, "f4", spare=1), normal((48, 9), "f4")

    def function(alpha, beta):
        return sampled_addmm(drawn.bsr, a, a.T, alpha=alpha, beta=beta).data

    got, d_data = dense.with_gradients(function, alpha, beta)
    terms = drawn.blocks(dense.wide(a) @ a.T), drawn.blocks(drawn.dense())
    want = alpha * terms[0] + beta * terms[1], *(np.vdot(x, d_data) for x in terms)
    dense.assert_near(got, want, jnp.float32)


def test_the_sum_is_scaled_before_it_is_rounded():
    input, a = BSR.fromdense(np.ones((16, 16), "f2"), 16), np.full((16, 64), 64, "f2")
    assert (sampled_addmm(input, a, a.T, alpha=2**-10).data == 257).all()

    def mean(alpha):
        return sampled_addmm(input, a, a.T, alpha=alpha).data.astype("f4").mean()

    assert jax.grad(mean)(2.0**-10) == 64**3


def test_a_boolean_input_gives_only_its_pattern():
    mask = BSR.fromdense(np.eye(4, dtype=bool)[None].repeat(3, 0), 2)
    result = sampled_addmm(mask, jnp.ones((4, 5), "bfloat16"), jnp.ones((5, 4), "bfloat16"), beta=0)
    assert (result.shape, result.dtype) == ((3, 4, 4), jnp.bfloat16)
    assert (result.todense() == 5 * np.kron(np.eye(2), np.ones((2, 2)))).all()


def test_the_result_has_the_whole_batch():
    drawn = draw((32, 32), 16, "f4")
    result = sampled_addmm(drawn.bsr, jnp.ones((2, 1, 32, 4)), jnp.ones((3, 4, 32)))
    assert [x.shape[:2] for x in (result, *jax.tree.leaves(result))] == [(2, 3)] * 4
    assert (result.indices == drawn.bsr.indices[None, None]).all()


def test_a_shared_pattern_stays_shared_in_a_loop():
    bsr, x = draw((32, 32), 16, "f4", data_batch=(3,)).bsr, jnp.ones((32, 4))
    result = jax.lax.fori_loop(0, 2, lambda _, bsr: sampled_addmm(bsr, x, x.T), bsr)
    np.testing.assert_allclose(result.data, bsr.data + 8, rtol=1e-6)


@also_interpreted
def test_empty_rows_are_zeros_and_untouched_rows_are_not_read():
    drawn, x = draw((64, 64), 16, "f4", spare=2), normal((64, 8), "f4")
    want, x[:16] = drawn.dense() @ x, np.nan
    got, _ = dense.with_gradients(
        lambda *a: bsr_dense_mm(drawn.with_data(a[0]), a[1]), drawn.bsr.data, x
    )
    dense.assert_near(got[:1], [want], jnp.float32)
    assert not got[0][16:32].any()
    assert not got[2][:16].any()
    assert np.isfinite(got[1]).all()


def test_too_small_a_bound_changes_nothing():
    row = BSR.fromdense(np.array([[1, 1, 3, 4]], "f4"), (1, 2))
    want = scipy.special.softmax([[1, 1, 3, 4]])
    np.testing.assert_allclose(bsr_softmax(row, max_row_nnz=2).todense(), want, rtol=1e-6)


@also_interpreted
def test_extreme_logits():
    least = np.finfo("f4").min
    logits = np.array([[-np.inf] * 2, [-np.inf, 0], [1e4, 1e4 + 1], [least] * 2], "f4")
    drawn = draw((4, 2), (4, 1), "f4", share=1)
    drawn = drawn._replace(bsr=drawn.with_data(logits.T[..., None]))
    dense.check_softmax(drawn)
    assert not bsr_softmax(drawn.bsr).todense()[0].any()


def test_nan_stays_in_its_row():
    x = np.ones((4, 4), "f4")
    x[1, 3] = np.nan
    assert np.isnan(bsr_softmax(BSR.fromdense(x, 2)).todense()).sum(1).tolist() == [0, 4, 0, 0]


def test_float32_avoids_tf32():
    with jax.default_matmul_precision("default"):
        cases.check("mm", "blocks_64_by_32", jnp.float32)


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_64_bit_mode(operation):
    with jax.enable_x64():
        for dtype in (jnp.float64, jnp.float32):
            cases.check(operation, "spare_blocks", dtype)
