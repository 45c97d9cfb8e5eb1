"""`jax.jvp` of the functions in `jflash.compat`, against dense float64 formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash.compat import flash_attn, triton_ops
from tests.support.oracle import assert_close
from tests.support.sparse import dense, tangents
from tests.support.sparse.blocksparse import packed, random_layout, unpacked
from tests.support.sparse.cases import also_interpreted
from tests.support.sparse.dense import label, normal, wide
from tests.support.sparse.tangents import directions, push

LAYOUT, BLOCK, SIDE = random_layout(2, 3, 3), 16, 48
ROWS, COLUMNS = np.indices((SIDE, SIDE))
PACKED, DENSE = (2, LAYOUT.sum(), BLOCK, BLOCK), (2, 2, SIDE, SIDE)


def as_matrices(x):
    return unpacked(x, LAYOUT, BLOCK) if x.shape == PACKED else wide(x)


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_matmul(mode, sparse_kernels):
    arrays = [normal(PACKED if mode[i] == "s" else DENSE, "f4", i) for i in (1, 2)]
    operation = triton_ops.matmul(LAYOUT, BLOCK, mode, trans_b=True)
    got = push(operation, arrays, given := directions(*arrays))
    a, b, da, db = map(as_matrices, (*arrays, *given))
    want = a @ b.mT, da @ b.mT + a @ db.mT
    dense.assert_near(got, [packed(x, LAYOUT, BLOCK) if mode == "sdd" else x for x in want], "f4")


def softmax(a, rel_logits, scale):
    operation = triton_ops.softmax(LAYOUT, BLOCK)
    return operation(a, scale=scale, rel_logits=rel_logits, is_causal=True)


def softmax_arguments(dtype):
    """The elements that causality hides hold NaN."""
    a = np.where(COLUMNS <= ROWS, normal(DENSE, "f4"), np.nan).astype(dtype)
    return packed(a, LAYOUT, BLOCK), normal((1, 2, SIDE, 20), dtype, 1), np.float32(-0.7)


def by_element(table):
    """Relative logits as matrices."""
    entries = table.shape[-1] - 1 - ROWS + COLUMNS
    return np.where(entries >= 0, wide(table)[..., ROWS, entries.clip(0, table.shape[-1] - 1)], 0)


@pytest.mark.parametrize(
    ("places", "dtype"),
    [((0,), jnp.float32), ((1,), jnp.float32), ((0, 1, 2), jnp.bfloat16)],
    ids=label,
)
@also_interpreted
def test_softmax(places, dtype, sparse_kernels):
    a, table, scale = arguments = softmax_arguments(dtype)
    given = directions(*arguments)
    got = push(softmax, arguments, [x if i in places else None for i, x in enumerate(given)])
    is_seen = dense.expand(LAYOUT != 0, (BLOCK, BLOCK)) & (COLUMNS <= ROWS)
    weights = dense.softmax(scale * as_matrices(a) + by_element(table), is_seen)
    terms = scale * as_matrices(given[0]), by_element(given[1]), given[2] * as_matrices(a)
    tangent = dense.softmax_gradient(weights, np.where(is_seen, sum(terms[i] for i in places), 0))
    dense.assert_near(got, [packed(x, LAYOUT, BLOCK) for x in (weights, tangent)], dtype)


def test_the_gradient_of_a_mapped_softmax(sparse_kernels):
    """Shared logits and tables get the sums of the gradients under each scale."""
    (a, table, _), scales = softmax_arguments("f4"), np.array([0.5, -2], "f4")

    def loss(*arguments):
        return jnp.sin(8 * softmax(*arguments)).sum()

    def mapped(function):
        return jax.vmap(function, (None, None, 0))

    got = jax.jit(jax.grad(lambda *x: mapped(loss)(*x).sum(), (0, 1, 2)))(a, table, scales)
    d_a, d_table, d_scales = jax.jit(mapped(jax.grad(loss, (0, 1, 2))))(a, table, scales)
    assert_close(got, (d_a.sum(0), d_table.sum(0), d_scales), jnp.float32)


def test_attention(each_default):
    arrays = [normal((2, 2, 201, 32), "f2", seed) for seed in range(3)]
    got = push(lambda *x: triton_ops.attention(*x, True, 0.2), arrays, given := directions(*arrays))
    dense.assert_near(got, tangents.attention(arrays, given, np.tri(201, dtype=bool), 0.2), "f2")


def test_flash_blocksparse_attention(each_default):
    ends, qkv = np.array([0, 100, 100, 141, 290]), normal((300, 3, 2, 32), "f2")
    blockmask = np.random.default_rng(0).random((10, 5)) < 0.6
    qkv[290:] = np.nan

    def attend(qkv):
        options = {"softmax_scale": 0.2, "block_size": (16, 32)}
        return flash_attn.flash_blocksparse_attn_func(qkv, ends, blockmask, 0.0, 150, **options)

    got = push(attend, [qkv], given := directions(qkv))
    want = np.zeros((2, 300, 2, 32))
    for start, stop in itertools.pairwise(ends):
        parts = (x[start:stop].transpose(1, 2, 0, 3) for x in (qkv, *given))
        is_seen = dense.expand(blockmask, (16, 32))[: stop - start, : stop - start]
        want[:, start:stop] = np.swapaxes(tangents.attention(*parts, is_seen, 0.2), 1, 2)
    dense.assert_near(got, want, "f2")
