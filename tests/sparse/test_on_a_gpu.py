"""Against `torch.sparse._triton_ops`, and at sizes that only a large GPU holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash import sparse
from tests.support.sparse import dense
from tests.support.sparse.dense import DTYPES, RTOL, draw, positive


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch was built without CUDA")
    return torch


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [16, 32, 64])
def test_torch_agrees(block, dtype, torch):
    """Each side is within PyTorch's tolerance of the truth."""
    from torch.sparse import _triton_ops

    bsr = draw((2, 256, 384), block, dtype, positive).bsr
    shapes = (2, 384, 128), (256, 128), (2, 128, 384)
    x, a, b = (jnp.asarray(positive(shape, dtype, seed)) for seed, shape in enumerate(shapes))
    arrays = map(torch.from_dlpack, (bsr.indptr, bsr.indices, bsr.data))
    matrix = torch.sparse_bsr_tensor(*arrays, bsr.shape, check_invariants=True)
    for name, operands, options in [
        ("bsr_dense_mm", [x], {}),
        ("sampled_addmm", [a, b], {"alpha": 2.0, "beta": 0.5}),
        ("bsr_softmax", [], {}),
    ]:
        ours = jax.tree.leaves(getattr(sparse, name)(bsr, *operands, **options))[0]
        theirs = getattr(_triton_ops, name)(matrix, *map(torch.from_dlpack, operands), **options)
        values = theirs if name == "bsr_dense_mm" else theirs.values()
        dense.assert_near([ours], [values.double().cpu().numpy()], dtype, rtol=2 * RTOL[dtype])


@pytest.mark.xdist_group("tens of gigabytes")
@pytest.mark.needs("large gpu")
@pytest.mark.parametrize(("shape", "free"), [((2**17, 2**14 + 128), 64), ((2**21, 128), 1152)])
def test_more_than_2_to_the_31_elements(shape, free):
    """In the blocks, and then in a dense operand. The last row of blocks is checked."""
    (M, N), (rows, columns) = shape, np.floor_divide(shape, 128)

    def normal(seed, *shape):
        return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16)

    indices, indptr = np.tile(np.arange(columns), rows), np.arange(rows + 1) * columns
    bsr = sparse.BSR(normal(0, rows * columns, 128, 128), indices, indptr, shape)
    a, b = normal(1, M, free), normal(2, N, free)
    assert max(bsr.data.size, a.size) > 2**31

    def last(blocks):
        return dense.wide(blocks[-columns:]).swapaxes(0, 1).reshape(128, N)

    matrix, left, right = last(bsr.data), dense.wide(a[-128:]), dense.wide(b)
    product, pull_back = jax.vjp(lambda b: sparse.bsr_dense_mm(bsr, b), b)
    got = [
        product[-128:],
        pull_back(a.at[:-128].set(0))[0],
        last(sparse.sampled_addmm(bsr, a, b.T).data).astype(jnp.bfloat16),
    ]
    dense.assert_near(got, [matrix @ right, matrix.T @ left, left @ right.T + matrix], jnp.bfloat16)
    weights = last(sparse.bsr_softmax(bsr).data)
    np.testing.assert_allclose(weights, dense.softmax(matrix, True), rtol=2**-7)
