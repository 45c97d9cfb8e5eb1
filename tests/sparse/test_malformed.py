"""A pattern that lost blocks, or that the constructor would refuse, gives NaN or an error."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCSR
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash.compat import triton_ops
from jflash.sparse import (
    BSR,
    bsr_dense_mm,
    bsr_softmax,
    sampled_addmm,
    scaled_dot_product_attention,
)
from jflash.sparse._bsr import pattern_of, unchecked
from tests.support.meshes import collectives
from tests.support.sparse import dense, tangents
from tests.support.sparse.cases import also_interpreted
from tests.support.sparse.dense import draw, normal, positive, wide
from tests.support.sparse.tangents import directions, push

GOOD = draw((48, 48), 16, "f4", positive, layout=np.eye(3, k=1, dtype=bool), spare=2)
GOOD = GOOD._replace(bsr=GOOD.with_data(np.nan_to_num(GOOD.bsr.data)))
#: The second matrix has nine blocks, so the four that fit leave its last row empty.
MATRICES = np.stack([GOOD.dense(), np.ones((48, 48))]).astype("f4")
convert = jax.jit(BSR.fromdense, static_argnums=(1, 2))


def batch_of_three(dtype="f4"):
    """A good matrix, one that lost blocks and one whose rows start late. All data is finite."""
    two = convert(MATRICES, 16, 4)
    indices = jnp.stack([*two.indices, jnp.array([0, 1, 3, 3], jnp.int32)])
    indptr = jnp.stack([*two.indptr, jnp.array([1, 2, 2, 2], jnp.int32)])
    return unchecked(jnp.stack([GOOD.bsr.data] * 3).astype(dtype), indices, indptr, (48, 48))


def with_data(bsr, data):
    return unchecked(data, bsr.indices, bsr.indptr, bsr.shape)


def assert_only_the_first_is_right(got, want, dtype=jnp.float32):
    dense.assert_near([x[0] for x in got], want, dtype)
    for index, x in enumerate(got):
        assert np.isnan(x[1:]).all(), index


def test_the_device_and_the_constructor_refuse_the_same():
    def is_refused(indices, indptr):
        try:
            BSR(jax.ShapeDtypeStruct((3, 1, 1), "f4"), indices, indptr, (3, 2))
        except ValueError:
            return True
        return False

    ends = [(0, *x) for x in itertools.combinations_with_replacement(range(4), 3)]
    ends += [(1, 1, 2, 3), (-1, 0, 2, 3), (0, 2, 1, 3), (0, 1, 2, 4), (0, 4, 4, 3), (0, 0, 0, -1)]
    pairs = list(itertools.product(itertools.product(range(-1, 4), repeat=3), ends))
    indices, indptr = map(np.array, zip(*pairs, strict=True))
    pattern = pattern_of(unchecked(np.ones((3, 1, 1)), indices, indptr, (3, 2)))
    want = list(map(is_refused, indices, indptr))
    assert jax.jit(type(pattern).is_malformed)(pattern).tolist() == want
    assert want.count(False) == 1 + 6 + 15 + 20  # The ways to store up to three of six blocks.


@also_interpreted
def test_the_product(sparse_kernels):
    bsr, x = batch_of_three(), normal((3, 48, 8), "f4")
    got, d_out = dense.with_gradients(lambda a, x: bsr_dense_mm(with_data(bsr, a), x), bsr.data, x)
    want = GOOD.dense() @ x[0], GOOD.blocks(d_out[0] @ x[0].T), GOOD.dense().T @ d_out[0]
    assert_only_the_first_is_right(got, want)


@also_interpreted
def test_the_gradient_of_a_shared_operand(sparse_kernels):
    gradient = jax.grad(lambda x: bsr_dense_mm(batch_of_three(), x).sum())
    assert np.isnan(jax.jit(gradient)(jnp.ones((48, 8)))).all()


@also_interpreted
def test_the_sampled_product(sparse_kernels):
    bsr, a, b = batch_of_three(), normal((3, 48, 8), "f4"), normal((3, 8, 48), "f4", seed=1)

    def function(data, a, b, alpha, beta):
        return sampled_addmm(with_data(bsr, data), a, b, alpha=alpha, beta=beta).data

    for factor in (1.0, 0.0):  # A factor of 0 hides other NaNs.
        got, d_data = dense.with_gradients(function, bsr.data, a, b, factor, factor)
        d_out, sampled = GOOD.dense(d_data[0]), GOOD.blocks(wide(a[0]) @ b[0] + GOOD.dense())
        want = sampled, GOOD.blocks(d_out), d_out @ b[0].T, a[0].T @ d_out
        assert_only_the_first_is_right(got[:4], [factor * x for x in want])
        assert np.isnan(got[4:]).all()


@pytest.mark.parametrize("inner", [0, 8])
def test_a_sampled_product_that_reads_no_data(inner, sparse_kernels):
    mask, a = convert(MATRICES != 0, 16, 4), normal((48, inner), "f4")
    got = sampled_addmm(mask, a, a.T, beta=0).data
    assert_only_the_first_is_right([got], [GOOD.blocks(wide(a) @ a.T)])


@also_interpreted
def test_the_softmax(sparse_kernels):
    bsr = batch_of_three()
    got, d_data = dense.with_gradients(lambda x: bsr_softmax(with_data(bsr, x)).data, bsr.data)
    weights = dense.softmax(GOOD.dense(), GOOD.is_stored)
    want = weights, dense.softmax_gradient(weights, GOOD.dense(d_data[0]))
    assert_only_the_first_is_right(got, [*map(GOOD.blocks, want)])


def test_attention(each_default, dtype):
    mask, arrays = batch_of_three(bool), [normal((3, 48, 16), dtype, seed) for seed in range(3)]

    def attend(*arrays):
        return scaled_dot_product_attention(*arrays, jax.lax.optimization_barrier(mask))

    got, d_out = dense.with_gradients(attend, *arrays)
    want = dense.attention(*(x[0] for x in (*arrays, d_out)), GOOD.is_stored, 0.25)
    assert_only_the_first_is_right(got, want, dtype)
    assert_only_the_first_is_right([scaled_dot_product_attention(*arrays, mask)], want[:1], dtype)


@also_interpreted
def test_tangents(sparse_kernels):
    bsr, x = batch_of_three(), normal((48, 8), "f4")

    def function(data):
        matrix = with_data(bsr, data)
        sampled = sampled_addmm(matrix, x, x.T, beta=2)
        return bsr_dense_mm(matrix, x), sampled.data, bsr_softmax(matrix).data

    _, got = push(function, [bsr.data], given := directions(bsr.data))
    step, weights = GOOD.dense(given[0][0]), dense.softmax(GOOD.dense(), GOOD.is_stored)
    want = step @ x, GOOD.blocks(2 * step), GOOD.blocks(dense.softmax_gradient(weights, step))
    assert_only_the_first_is_right(got, want)


@pytest.mark.parametrize("shared", [(3,), ()], ids=["keys_apart", "shared_keys"])
def test_the_tangent_of_attention(shared, each_default):
    """Keys that a malformed matrix shares have a NaN gradient, but spoil no other tangent."""
    mask, dtype = batch_of_three(bool), jnp.float16
    arrays = [normal((*x, 48, 16), dtype, seed) for seed, x in enumerate([(3,), shared, shared])]
    got = push(scaled_dot_product_attention, [*arrays, mask], given := directions(*arrays))
    want = tangents.attention(arrays, given, GOOD.is_stored, 0.25)
    assert_only_the_first_is_right(got, [x[0] for x in want], dtype)
    if not shared:
        (_, *gradients), _ = dense.with_gradients(
            lambda *x: scaled_dot_product_attention(*x, jax.lax.optimization_barrier(mask)), *arrays
        )
        assert [np.isnan(x).all() for x in (*gradients[0], *gradients[1:])] == [False, *[True] * 4]


def test_the_tangents_of_conversions():
    bsr = batch_of_three()

    def function(data, x):
        matrix = with_data(bsr, data)
        return matrix.todense(), convert(x, 16, 4).data, matrix.to_bcsr().data

    given = directions(bsr.data, MATRICES)
    _, (*got, elements) = push(function, [bsr.data, MATRICES], given)
    assert_only_the_first_is_right(got, [GOOD.dense(given[0][0]), GOOD.blocks(given[1][0])])
    assert np.isnan(elements).mean(1).tolist() == [0, 1, 1]


def test_no_room_at_all():
    bsr, x = convert(MATRICES * np.array([0, 1], "f4")[:, None, None], 16, 0), jnp.ones((48, 4))
    got = bsr_dense_mm(bsr, x), bsr.todense()
    assert_only_the_first_is_right(got, [np.zeros((48, 4)), np.zeros((48, 48))])
    with pytest.raises(ValueError, match="pass nnz=9"):
        bsr.to_bcsr()


@pytest.mark.parametrize(
    "to_dense", [BSR.todense, lambda x: x.to_bcsr().todense()], ids=["todense", "to_bcsr"]
)
def test_conversions(to_dense):
    bsr = batch_of_three()
    (matrix, d_data), d_out = dense.with_gradients(lambda x: to_dense(with_data(bsr, x)), bsr.data)
    got = matrix.sum(-1), d_data  # A BCSR has too few elements for more than a NaN in each row.
    assert_only_the_first_is_right(got, [GOOD.dense().sum(-1), GOOD.blocks(d_out[0])])
    np.testing.assert_array_equal(matrix[0], GOOD.dense())
    assert np.isnan(matrix[1:] if to_dense is BSR.todense else bsr.to_bcsr().data[1:]).all()


def test_the_gradient_reaches_the_lost_blocks():
    got, d_data = dense.with_gradients(lambda x: convert(x, 16, 4).data, MATRICES)
    assert_only_the_first_is_right(got, [GOOD.blocks(GOOD.dense()), GOOD.dense(d_data[0])])


def test_from_bcsr():
    """The second matrix has too many blocks, the third a negative index, the last a bad indptr."""
    indices = np.array([[0, 1, 4], [0, 2, 0], [0, -1, 4], [0, 1, 4]], np.int32)
    indptr = np.array([[0, 2, 2], [0, 2, 3], [0, 2, 2], [0, 2, 1]], np.int32)

    def function(data, indices, indptr):
        return BSR.from_bcsr(BCSR((data, indices, indptr), shape=(4, 2, 4)), (1, 2), 2)

    def traced(data):
        return function(data, *jax.lax.optimization_barrier((indices, indptr))).todense()

    got, d_out = dense.with_gradients(traced, np.ones((4, 3), "f4"))
    want = np.array([[1.0, 1, 0, 0], [0, 0, 0, 0]]), d_out[0, 0, :3] * [1, 1, 0]
    assert_only_the_first_is_right(got, want)
    with pytest.raises(ValueError, match="matrix is malformed"):
        function(np.ones((4, 3), "f4"), indices, indptr)


@pytest.mark.parametrize(
    ("dtype", "use"),
    [(bool, BSR.todense), ("i4", BSR.to_bcsr), ("f4", BSR.to_scipy), ("f4", dataclasses.replace)],
)
def test_an_error_where_there_is_no_nan(dtype, use):
    for row, message in [(1, r"blocks were lost: pass nnz=9"), (2, "indptr must start at 0")]:
        with pytest.raises(ValueError, match=message):
            use(jax.tree.map(lambda x, row=row: x[row], batch_of_three(dtype)))


def test_traced_booleans_become_false():
    want = np.stack([GOOD.is_stored, *np.zeros((2, 48, 48), bool)])
    np.testing.assert_array_equal(jax.jit(BSR.todense)(batch_of_three(bool)), want)


def test_a_sharded_batch_needs_no_collective():
    mesh = jax.make_mesh((3,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")[:3])
    given = batch_of_three(), normal((3, 48, 8), "f4")

    def function(bsr, x):
        def product(data):
            return bsr_dense_mm(sampled_addmm(with_data(bsr, data), x, x.mT), x)

        out, pull_back = jax.vjp(product, bsr.data)
        return out, *pull_back(x)

    placed, x = jax.device_put(given, NamedSharding(mesh, P("batch"))), wide(given[1][0])
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    want = (GOOD.dense() + GOOD.is_stored * (x @ x.T)) @ x, GOOD.blocks(x @ x.T)
    assert_only_the_first_is_right(got, want)
    assert not collectives(compiled)


def test_static_layouts_are_not_checked(monkeypatch):
    monkeypatch.delattr("jflash.sparse._problem.Pattern.is_malformed")
    layout, x = np.ones((1, 1, 1), bool), jnp.ones((1, 1, 5, 5))
    softmax, matmul = triton_ops.softmax(layout, 5), triton_ops.matmul(layout, 5, "dsd")
    jax.jit(jax.grad(lambda x: matmul(softmax(x), x).sum())).lower(x)
