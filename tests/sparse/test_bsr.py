"""The BSR pytree: its checks and its conversions."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCSR

from jflash.sparse import BSR
from tests.support.sparse.dense import draw, label, normal

VALID = {"data": np.ones((3, 2, 2)), "indices": [0, 2, 1], "indptr": [0, 2, 3], "shape": (4, 6)}


def assert_same(got, want):
    assert got.shape == want.shape
    assert got.indices.dtype == got.indptr.dtype == jnp.int32
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, want)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([(), (2,), (2, 3)]),
    *[st.integers(0, 5)] * 2,
    *[st.integers(1, 3)] * 2,
    st.sampled_from([0, 0.4, 1]),
)
def test_round_trips(batch, rows, columns, height, width, share):
    drawn = draw((*batch, rows * height, columns * width), (height, width), "f4", share=share)
    bsr, matrix = drawn.bsr, drawn.dense().astype("f4")
    np.testing.assert_array_equal(bsr.todense(), matrix, strict=True)
    assert_same(BSR.fromdense(matrix, (height, width)), bsr)
    assert_same(BSR.from_bcsr(bsr.to_bcsr(), (height, width)), bsr)
    if matrix.size:
        np.testing.assert_array_equal(bsr.to_bcsr().todense(), matrix)
    if not batch:
        np.testing.assert_array_equal(bsr.to_scipy().toarray(), matrix)
        assert_same(BSR.from_scipy(bsr.to_scipy()), bsr)


def test_its_attributes():
    bsr = BSR(**VALID | {"data": np.ones((5, 3, 2, 2), "f2")})
    assert (bsr.shape, bsr.ndim, bsr.blocksize, bsr.nnz, bsr.dtype) == (
        (5, 4, 6),
        3,
        (2, 2),
        3,
        "f2",
    )
    assert (
        repr(bsr)
        == "BSR(data=float16[5,3,2,2], indices=int32[3], indptr=int32[3], shape=(5, 4, 6))"
    )
    assert_same(pickle.loads(pickle.dumps(bsr)), bsr)
    assert dataclasses.replace(bsr, data=2 * bsr.data).todense().max() == 2
    assert jax.eval_shape(lambda x: x, bsr).shape == (5, 4, 6)


@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.bfloat16, jnp.complex64], ids=label)
def test_fromdense_keeps_blocks_with_any_nonzero(dtype):
    x = np.array([[1, 0, 0, 0], [0, 0, 0, 0]], dtype)
    bsr = BSR.fromdense(x, (1, 2))
    assert_same(bsr, BSR(np.array([[[1, 0]]], dtype), [0], [0, 1, 1], (2, 4)))
    np.testing.assert_array_equal(bsr.todense(), x, strict=True)
    assert bsr.to_bcsr().nse == bsr.to_scipy().nnz == 2


def test_fromdense_under_jit_and_grad():
    drawn = draw((2, 8, 12), 2, "f4")
    x, nnz, weights = drawn.dense().astype("f4"), drawn.bsr.nnz, normal((2, 8, 12), "f4")
    convert = jax.jit(BSR.fromdense, static_argnums=(1, 2))
    assert_same(convert(x, 2, nnz), drawn.bsr)
    assert_same(jax.jit(lambda: BSR.fromdense(x, 2))(), drawn.bsr)
    gradient = jax.grad(lambda x: jnp.vdot(convert(x, 2, nnz + 3).todense(), weights))(x)
    np.testing.assert_array_equal(gradient, weights * drawn.is_stored)
    assert np.isnan(convert(x, 2, nnz - 1).data).all()
    with pytest.raises(TypeError, match="x is traced, so nnz"):
        convert(x, 2)
    with pytest.raises(ValueError, match=f"nnz is 1, but x has {nnz} blocks"):
        BSR.fromdense(x, 2, nnz=1)


def test_spare_blocks_fill_up_an_uneven_batch():
    x = np.stack([np.eye(4), np.ones((4, 4))]).astype("f4")
    with pytest.raises(ValueError, match="pass nnz=4"):
        BSR.fromdense(x, 2)
    bsr = BSR.fromdense(x, 2, nnz=4)
    assert_same(dataclasses.replace(bsr), bsr)
    assert_same(BSR.from_bcsr(bsr.to_bcsr(), 2, nnz=4), bsr)
    for matrix in (bsr, bsr.to_bcsr()):
        np.testing.assert_array_equal(matrix.todense(), x)
    assert jax.tree.map(lambda x: x[0], bsr).to_scipy().nnz == 8


def test_unsorted_and_repeated_scipy_indices_are_put_right():
    data = normal((5, 2, 2), "f4")
    matrix = scipy.sparse.bsr_array((data.copy(), [2, 0, 2, 1, 1], [0, 3, 5]), shape=(4, 6))
    want = np.stack([data[1], data[0] + data[2], data[3] + data[4]])
    assert_same(BSR.from_scipy(matrix), BSR(want, [0, 2, 1], [0, 2, 3], (4, 6)))
    assert matrix.indices.tolist() == [2, 0, 2, 1, 1]
    np.testing.assert_array_equal(matrix.data, data)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
def test_other_scipy_formats(form):
    x = draw((8, 12), (2, 3), "f4").dense().astype("f4")
    matrix = scipy.sparse.csr_matrix(x).asformat(form)
    assert_same(BSR.from_scipy(matrix, (2, 3)), BSR.fromdense(x, (2, 3)))


def test_the_padding_of_a_bcsr_is_skipped():
    x = draw((2, 8, 12), 2, "f4").dense().astype("f4")
    x[0, np.abs(x[0]) < 0.1] = 0
    matrix, want = BCSR.fromdense(x, nse=70, n_batch=1), BSR.fromdense(x, 2)
    assert_same(BSR.from_bcsr(matrix, 2), want)
    assert_same(jax.jit(lambda x: BSR.from_bcsr(x, 2, want.nnz))(matrix), want)


@pytest.mark.parametrize("dtype", ["f4", bool])
@pytest.mark.parametrize("index_dtype", ["u1", "i2", "u4"])
def test_a_bcsr_of_other_dtypes(dtype, index_dtype):
    x, counts = np.eye(256, dtype=dtype)[-8:], np.arange(9, dtype=index_dtype)
    bsr = BSR.from_bcsr(BCSR((np.ones(8, dtype), counts[:8] + 248, counts), shape=x.shape), 2)
    assert_same(bsr, BSR.fromdense(x, 2))
    assert_same(BSR.from_bcsr(bsr.to_bcsr(), 2), bsr)


def test_unsorted_and_repeated_bcsr_indices():
    arrays = jnp.array([1.0, 2, 4, 8]), jnp.array([3, 0, 3, 4]), jnp.array([0, 4, 4])
    bsr = BSR.from_bcsr(BCSR(arrays, shape=(2, 4)), (1, 2))
    assert_same(bsr, BSR(np.array([[[2, 0]], [[0, 5]]], "f4"), [0, 1], [0, 2, 2], (2, 4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (4,)}, "shape must be"),
        ({"shape": (4, -6)}, "shape must lie"),
        ({"shape": (4, 7)}, "shape must be a multiple"),
        ({"shape": (2, 4, 6)}, "shape is"),
        ({"data": np.ones((3, 4))}, "must have data"),
        ({"data": np.ones((3, 0, 2))}, "shape must be a multiple"),
        ({"data": "text"}, "data must be an array"),
        ({"data": np.ones((2, 3, 2, 2)), "indptr": [[0, 2, 3]] * 3}, "batch axes"),
        ({"indices": [0, 2]}, "indices must have one"),
        ({"indices": [0.0, 2.0, 1.0]}, "indices must be an integer"),
        ({"indices": [0, 3, 1]}, "indices must lie between 0 and 2"),
        ({"indices": [-1, 2, 1]}, "indices must lie"),
        ({"indices": np.array([0, 2, 2**32 + 1])}, "indices must lie"),
        ({"indices": [2, 0, 1]}, "indices must rise"),
        ({"indices": [[0, 2, 1], [2, 2, 1]]}, "indices must rise"),
        ({"indptr": [0, 3]}, "indptr must have 3"),
        ({"indptr": [1, 2, 3]}, "indptr must start at 0"),
        ({"indptr": np.array([0, 3, 2], np.uint8)}, "indptr must start at 0 and never fall"),
        ({"indptr": [0, 2, 4]}, "indptr must lie"),
        ({"indptr": [0, 2, 2]}, "indptr must end"),
    ],
)
def test_a_malformed_bsr(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BSR(**VALID | change)
    with pytest.raises((ValueError, TypeError), match=message):
        jax.jit(lambda: BSR(**VALID | change))()


def out_of_range():
    matrix = BSR(**VALID).to_scipy()
    matrix.indices[0] = 1000
    return matrix


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BSR.fromdense(np.ones(4), 2), "x must be"),
        (lambda: BSR.fromdense(np.ones((4, 4)), 3), "blocksize"),
        (lambda: BSR.fromdense(np.ones((4, 4)), 0), "blocksize"),
        (lambda: BSR.fromdense(np.ones((4, 4)), 2, nnz=4.0), "nnz"),
        (lambda: BSR.from_scipy(np.eye(2)), "matrix must be a SciPy"),
        (lambda: BSR.from_scipy(out_of_range()), "matrix is malformed"),
        (lambda: BSR.from_scipy(scipy.sparse.eye_array(4), 3), "blocksize"),
        (lambda: BSR.from_bcsr(np.eye(2), 1), "matrix must be a BCSR"),
        (lambda: BSR.fromdense(np.ones((2, 4, 4)), 2).to_scipy(), "no batch axes"),
        (lambda: jax.jit(BSR.to_scipy)(BSR(**VALID)), "concrete"),
        (lambda: jax.tree.map(lambda x: x[1:], BSR(**VALID)).todense(), "indptr"),
    ],
)
def test_bad_conversions(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
