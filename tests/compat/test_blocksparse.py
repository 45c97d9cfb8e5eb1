"""`triton_ops.softmax`, `matmul`, `pack` and `unpack`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash.compat.triton_ops import matmul, pack, softmax, unpack
from tests.support.sparse import dense
from tests.support.sparse.blocksparse import (
    TOLERANCES,
    check_matmul,
    check_softmax,
    packed,
    random_layout,
)
from tests.support.sparse.dense import label, normal

MODES, LAYOUT = ["sdd", "dsd", "dds"], np.array([[[1, 0], [1, 1]], [[0, 1], [0, 0]]])


def test_the_order_of_packed_blocks():
    x = 1 + np.arange(8.0).reshape(1, 2, 2, 2)
    assert pack(x, LAYOUT, 1).ravel().tolist() == [1, 3, 4, 6]
    x, layout = normal((2, 3, 12, 15), "f4"), random_layout(3, 4, 5)
    np.testing.assert_array_equal(pack(x, layout, 3), packed(x, layout, 3), strict=True)
    is_stored = np.broadcast_to(dense.expand(layout, (3, 3)), x.shape)
    both = jax.jit(lambda x: unpack(pack(x, layout, 3), layout, 3))
    np.testing.assert_array_equal(both(x), x * is_stored)
    np.testing.assert_array_equal(jax.grad(lambda x: both(x).sum())(x), is_stored)


def test_the_worked_example_of_softmax(sparse_kernels):
    operation, a = softmax([[[1]]], 2), jnp.zeros((1, 1, 2, 2))
    relative, d_out = jnp.array([[[[1.0, 2], [3, 5]]]]), jnp.array([[[[1.0, 0], [1, 0]]]])
    weights, pull_back = jax.vjp(lambda a, x: operation(a, scale=0.5, rel_logits=x), a, relative)
    causal = operation(a, scale=np.array([0.5]), rel_logits=relative, is_causal=True)
    want = [
        [[0.8808, 0.1192], [0.1192, 0.8808]],
        [[1, 0], [0.1192, 0.8808]],
        [[0.0525, -0.0525]] * 2,
        [[0, 0.105], [0.105, -0.105]],
    ]
    np.testing.assert_allclose(np.squeeze([weights, causal, *pull_back(d_out)]), want, atol=5e-5)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(("block", "width"), [(16, 256), (32, 576), (64, 1871), (128, 2511)])
def test_grid_of_softmax(block, width, is_dense, sparse_kernels):
    layout = random_layout(3, width // block, width // block) | is_dense
    check_softmax(layout, block, jnp.float32, 0.4, True, is_dense=is_dense)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize(
    ("relative", "is_causal"),
    [
        ((2, 3, 80), False),
        ((1, 3, 21), True),
        ((2, 1, 200), True),
        ((1, 1, 1), False),
        ((2, 3, 0), False),
    ],
    ids=label,
)
def test_rel_logits_and_their_gradient(relative, is_causal, dtype, sparse_kernels):
    check_softmax(random_layout(3, 5, 6), 16, dtype, 0.7, is_causal, relative)


@pytest.mark.parametrize("scale", [0, -0.5])
def test_a_scale_that_is_not_positive(scale, sparse_kernels):
    check_softmax(random_layout(2, 5, 5), 16, jnp.float32, scale, True)


@pytest.mark.parametrize("size", [1e10, 1e30])
def test_large_logits_with_a_scale(size, sparse_kernels):
    x = size * normal((1, 1, 16, 16), np.float32)
    got = softmax(np.ones((1, 1, 1), int), 16)(x, scale=0.3)
    np.testing.assert_array_equal(got, x == x.max(-1, keepdims=True))


def test_a_row_that_is_all_hidden_and_a_false_promise(sparse_kernels):
    check_softmax(LAYOUT, 4, jnp.float32, 1.0, True, (2, 2, 8), is_dense=True)
    assert not softmax(LAYOUT, 4)(jnp.ones((1, 4, 4, 4)), is_causal=True)[0, 3].any()


@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)), ids=label)
@pytest.mark.parametrize("mode", MODES)
def test_grid_of_matmul(mode, flags, block, sparse_kernels):
    check_matmul(mode, (*flags, False), block, jnp.float16)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)), ids=label)
@pytest.mark.parametrize("mode", MODES)
def test_trans_c_with_a_ragged_free_size(mode, flags, sparse_kernels):
    sizes = {"sdd": (64, 48, 21), "dsd": (64, 21, 48), "dds": (21, 64, 48)}[mode]
    check_matmul(mode, (*flags, True), 16, jnp.float32, sizes=sizes)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("block", [16, 32, 64])
def test_grid_of_attention(block, dtype, sparse_kernels):
    layout = np.tril(np.ones((2, 256 // block, 256 // block), int))

    def attend(q, k, v):
        scores = matmul(layout, block, "sdd", trans_b=True)(q, k)
        weights = softmax(layout, block)(scores, scale=1 / 8, is_causal=True)
        return matmul(layout, block, "dsd")(weights, v)

    inputs = [normal((2, 2, 256, 64), dtype, seed, 0.5) for seed in range(3)]
    got, d_out = dense.with_gradients(attend, *inputs)
    want = dense.attention(*inputs, d_out, np.tri(256, dtype=bool), 1 / 8)
    dense.assert_near(got, want, dtype, **TOLERANCES[dtype])


def test_an_empty_layout(sparse_kernels):
    layout, x = np.zeros((2, 2, 2), int), jnp.ones((3, 2, 32, 32))
    scores = softmax(layout, 16)(matmul(layout, 16, "sdd")(x, x), rel_logits=x)
    assert scores.shape == pack(x, layout, 16).shape == (3, 0, 16, 16)
    for zeros in (matmul(layout, 16, "dds")(x, scores), unpack(scores, layout, 16)):
        np.testing.assert_array_equal(zeros, 0 * x, strict=True)


def test_operations_are_hashable_values(compiles):
    layout, x = LAYOUT.copy(), jnp.ones((1, 2, 8, 8))
    first = matmul(layout, 4, "sdd")
    layout[0, 0, 1] = 1
    same = matmul(LAYOUT.tolist(), 4, "sdd")
    others = [matmul(layout, 4, "sdd"), matmul(LAYOUT, 4, "sdd", True), softmax(LAYOUT, 4)]
    assert len({first, same, *others}) == 4
    function = jax.jit(lambda operation, x: operation(x, x), static_argnums=0)
    assert function(first, x).shape == (1, 4, 4, 4)
    assert not compiles(lambda: function(same, x))
    with pytest.raises(AttributeError):
        first.block = 8


PACKED, DENSE = np.ones((3, 4, 2, 2), "f4"), np.ones((3, 2, 4, 4), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmul(LAYOUT, 2, "ssd"), NotImplementedError, "mode"),
        (lambda: matmul(LAYOUT, 2, "sdd", "cuda"), TypeError, "trans_a"),
        (lambda: softmax(LAYOUT, 2, "cuda"), TypeError, "is_dense"),
        (lambda: softmax(LAYOUT[0], 2), ValueError, "layout"),
        (lambda: softmax(2 * LAYOUT, 2), ValueError, "layout"),
        (lambda: softmax(LAYOUT, 0), ValueError, "block"),
        (lambda: jax.jit(lambda x: softmax(x, 2))(LAYOUT), TypeError, "layout must be concrete"),
        (lambda: softmax(LAYOUT, 2)(DENSE), ValueError, "a must be packed"),
        (lambda: softmax(LAYOUT, 2)(PACKED, rel_logits=DENSE[:2]), ValueError, "rel_logits"),
        (lambda: softmax(LAYOUT, 2)(PACKED, rel_logits=DENSE[:, :, 1:]), ValueError, "rel_logits"),
        (
            lambda: softmax(LAYOUT, 2)(PACKED, rel_logits=DENSE.astype("f2")),
            ValueError,
            "rel_logits",
        ),
        (lambda: matmul(LAYOUT, 2, "sdd")(DENSE[..., 1:], DENSE), ValueError, "b needs 3 rows"),
        (lambda: matmul(LAYOUT, 2, "sdd")(DENSE[:, :, 1:], DENSE), ValueError, "a needs 4 rows"),
        (lambda: matmul(LAYOUT, 2, "dds")(DENSE[..., 1:], PACKED), ValueError, "a needs 4 columns"),
        (lambda: matmul(LAYOUT, 2, "dsd")(PACKED, DENSE[:1]), ValueError, "same batch size"),
        (lambda: matmul(LAYOUT, 2, "dsd")(PACKED, DENSE[:, :1]), ValueError, "b must be dense"),
        (
            lambda: matmul(LAYOUT, 2, "dsd")(PACKED, DENSE.astype("f2")),
            ValueError,
            "b must have a's",
        ),
        (lambda: pack(DENSE, LAYOUT, 3), ValueError, "dense must end in"),
        (lambda: unpack(PACKED, LAYOUT, 3), ValueError, "packed must be"),
    ],
)
def test_a_bad_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
