"""`flash_attn.convert_blockmask` and `flash_blocksparse_attn_func`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jflash.compat.flash_attn import convert_blockmask
from jflash.compat.flash_attn import flash_blocksparse_attn_func as attend
from tests.support import with_reference
from tests.support.sparse import dense
from tests.support.sparse.dense import normal

MASK = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]])
TABLE = [[1, 13, -1, -1], [7, 12, -1, -1], [2, 14, -1, -1]]


@pytest.mark.parametrize("live", [True, 1, 0.5, 2, 256, -1, 1e-300])
def test_the_worked_example_of_convert_blockmask(live):
    table = convert_blockmask(np.where(MASK, live, type(live)(0)), causal=False)
    assert (table.tolist(), table.dtype) == (TABLE, jnp.int32)


def test_convert_blockmask_traced_and_causal():
    assert jax.jit(lambda x: convert_blockmask(x, True))(MASK).tolist() == TABLE


@pytest.mark.parametrize("live", [np.tri(3), np.ones((3, 3)), np.zeros((3, 3))])
def test_a_table_is_not_taken_for_a_mask(live):
    def call(blockmask):
        return attend(np.ones((6, 3, 1, 8), "f4"), [0, 6], blockmask, 0.0, 6, block_size=2)

    with pytest.raises(ValueError, match="with convert_mask=False"):
        call(convert_blockmask(live))
    assert np.isnan(jax.jit(call)(convert_blockmask(live))).all()
    np.testing.assert_allclose(jax.jit(call)(2 * live.astype(int)), live.max(), atol=1e-6)


def test_the_worked_example_of_attention(each_default):
    qkv, blockmask = np.zeros((302, 3, 1, 16), "f2"), np.ones((32, 2), int)
    qkv[:, 2], blockmask[:2] = np.r_[:2, :300][:, None, None], [[0, 1], [1, 0]]
    out, weights, lse = attend(qkv, [0, 2, 302], blockmask, 0.0, 300, return_attn_probs=True)
    assert not out[:2].any()
    assert not weights[0].any()
    assert (lse[0] == -np.inf).all()
    assert out[2:35:16, 0, 0].tolist() == [277.5, 127.5, 149.5]
    np.testing.assert_allclose(lse[1, 0, :33:16], np.log([44, 256, 300]), rtol=1e-6)


@pytest.mark.parametrize(("total", "heads", "max_s"), [(0, 2, 4), (4, 0, 4), (0, 2, 0)])
def test_zero_sizes(total, heads, max_s):
    qkv = np.ones((total, 3, heads, 16), "f2")
    found = attend(qkv, [0, total], [[1]], 0.0, max_s, return_attn_probs=True)
    shapes = [(total, heads, 16), (1, heads, max_s, max_s), (1, heads, max_s)]
    assert [x.shape for x in found] == shapes


def expected(qkv, ends, is_seen, factors, scale, d_out):
    """The context, the gradient, the weights and lse."""
    out, gradient = np.zeros(d_out.shape), np.zeros(qkv.shape)
    weights, lse = np.zeros(factors.shape), np.full(factors.shape[:3], -np.inf)
    for b, (start, stop) in enumerate(itertools.pairwise(ends)):
        (q, k, v), n = dense.wide(qkv[start:stop]).transpose(1, 2, 0, 3), stop - start
        d_part, seen = d_out[start:stop].swapaxes(0, 1), is_seen[:n, :n]
        part, *parts = dense.attention(q, k, v, d_part, seen, scale, factors[b, :, :n, :n])
        out[start:stop], gradient[start:stop] = (
            part.swapaxes(0, 1),
            np.transpose(parts, (2, 0, 1, 3)),
        )
        weights[b, :, :n, :n] = dense.softmax(scale * q @ k.mT, seen)
        lse[b, :, :n] = scipy.special.logsumexp(np.where(seen, scale * q @ k.mT, -np.inf), -1)
    return out, gradient, weights, lse


@pytest.mark.parametrize(
    ("D", "dtype", "options"),
    [
        (16, jnp.float16, {}),
        (32, jnp.float16, {"causal": True, "convert_mask": False}),
        (64, jnp.float16, {"dropout_p": 0.3, "softmax_scale": -0.1}),
        (128, jnp.bfloat16, {"causal": True, "dropout_p": 0.1, "block_size": (48, 64)}),
    ],
)
def test_against_the_reference(D, dtype, options, each_default):
    """Live blocks lie above the diagonal, and past the end of the short sequences."""
    ends, max_s, H, key = np.array([0, 300, 300, 341, 900]), 570, 2, jax.random.PRNGKey(1)
    options = {"dropout_p": 0.0, "max_s": max_s, "dropout_key": key} | options
    block, rate = options.get("block_size", (16, 256)), options["dropout_p"]
    blockmask = np.random.default_rng(0).random((768 // block[0], 768 // block[1])) < 0.6
    given = blockmask if options.get("convert_mask", True) else convert_blockmask(blockmask)
    qkv = normal((910, 3, H, D), dtype)
    qkv[900:] = np.nan

    @jax.jit
    def function(qkv, ends, given):
        return attend(qkv, ends, given, return_attn_probs=True, **options)

    got, d_out = dense.with_gradients(lambda x: function(x, ends, given)[0], qkv)
    _, weights, lse = function(qkv, ends, given)
    is_seen = dense.expand(blockmask, block) & (np.tri(768, dtype=bool) | ("causal" not in options))
    kept = (
        with_reference.kept(key, rate, 4, H, max_s, max_s, 0)
        if rate
        else np.ones(weights.shape, bool)
    )
    want = expected(
        qkv, ends, is_seen, kept / (1 - rate), options.get("softmax_scale", D**-0.5), d_out
    )
    dense.assert_near([*got, weights], [*want[:2], np.where(kept, 1, -1) * want[2]], dtype)
    np.testing.assert_array_equal(np.signbit(weights), ~kept & (want[2] > 0))
    dense.assert_near([lse], [want[3]], jnp.float32, atol=1e-5, rtol=1e-6)


VALID = {
    "qkv": np.ones((40, 3, 2, 16), "f2"),
    "cu_seqlens": [0, 10, 40],
    "blockmask": np.ones((2, 1), int),
    "dropout_p": 0.0,
    "max_s": 30,
}


def test_only_the_context_has_a_gradient():
    def rest(qkv):
        _, weights, lse = attend(**VALID | {"qkv": qkv}, return_attn_probs=True)
        return weights[..., 0].sum() + lse[..., 0].sum()

    assert not jax.grad(rest)(normal((40, 3, 2, 16), "f2")).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": np.ones((40, 2, 2, 16), "f2")}, "qkv must be"),
        ({"qkv": np.ones((40, 3, 2, 16), int)}, "qkv must have"),
        ({"cu_seqlens": [0]}, "cu_seqlens must describe"),
        ({"cu_seqlens": [0, 20, 10]}, "cu_seqlens must start"),
        ({"cu_seqlens": [0, 20, 41]}, "cu_seqlens must lie"),
        ({"cu_seqlens": [0.0, 20.0]}, "cu_seqlens must be"),
        ({"max_s": 29}, "max_s is 29"),
        ({"max_s": 33}, "blockmask has"),
        ({"blockmask": np.ones((1, 2, 1))}, "blockmask must have two"),
        ({"blockmask": np.ones((2, 2), int), "convert_mask": False}, "blockmask must be a table"),
        ({"blockmask": np.array([[3, 99]]), "convert_mask": False}, "blockmask must lie"),
        ({"dropout_p": 1.0}, "dropout_p must be"),
        ({"dropout_p": 0.1}, "dropout_p=0.1 needs a dropout_key"),
        ({"softmax_scale": "1"}, "softmax_scale"),
        ({"block_size": (16, 0)}, "block_size"),
    ],
)
def test_a_bad_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attend(**VALID | change)
