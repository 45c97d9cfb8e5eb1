"""`jax.debug_nans` and `jax.debug_infs` raise on bad inputs, and only on those."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jflash
from jflash import sparse
from jflash.compat import flash_attn, triton_ops
from tests.support.meshes import mesh_of
from tests.support.oracle import assert_close, draw

LENGTHS = np.array([5, 0], np.int32)
HIDING = np.where(np.tri(8, k=-1), 0, -np.inf).astype(np.float32)[None, None]
PATTERN = sparse.BSR.fromdense(np.kron(np.tri(2, k=-1), np.ones((4, 4))).astype(np.float32), 4)


@contextlib.contextmanager
def debugging():
    with jax.debug_nans(True), jax.debug_infs(True):
        yield


def gradient(function):
    return jax.grad(lambda *x: (function(*x).astype(jnp.float32) ** 2).sum(), (0, 1, 2))


def saving_names(function):
    policy = jax.checkpoint_policies.save_only_these_names(*jflash.RESIDUAL_NAMES)
    return gradient(jax.checkpoint(function, policy=policy))


WAYS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "gradient": gradient,
    "gradient of jit": lambda f: gradient(jax.jit(f)),
    "jit of gradient": lambda f: jax.jit(gradient(f)),
    "saved names": saving_names,
    "jit disabled": lambda f: jax.disable_jit()(gradient(f)),
}


def padded(implementation, **options):
    lengths = {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}
    return functools.partial(jflash.attention, implementation=implementation, **lengths, **options)


@pytest.mark.parametrize("way", WAYS)
def test_padding_and_empty_rows_pass(way, implementation, dtype):
    qkv = [np.array(x) for x in draw(dtype, B=2, T=8)[:3]]
    for x in qkv:
        x[0, 5:], x[1] = np.nan, np.inf
    function = WAYS[way](padded(implementation))
    want = function(*qkv)
    with debugging():
        got = function(*qkv)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_raises(way, implementation, dtype):
    if way == "saved names" and jax.__version_info__ < (0, 12):
        pytest.skip("before 0.12, JAX raises a private exception there, for any function")
    qkv = [np.array(x) for x in draw(dtype, B=2, T=8)[:3]]
    qkv[1][0, 0] = np.nan
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        WAYS[way](padded(implementation))(*qkv)


def test_the_error_names_the_call(implementation, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=8)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="in jflash's attention"):
        jax.vmap(functools.partial(jflash.attention, implementation=implementation))(
            q, k, v * np.nan
        )


def test_a_nan_in_a_cotangent_raises(implementation, dtype):
    qkv = draw(dtype, B=2, T=8)[:3]
    with jax.debug_nans(True):
        _, pull_back = jax.vjp(padded(implementation), *qkv)
        with pytest.raises(FloatingPointError, match=r"nan.*jflash's backward kernel"):
            pull_back(np.full_like(qkv[0], np.nan))


def test_an_infinite_output_raises():
    q, k, v, *_ = draw(jnp.float32, B=2, T=8)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\)"):
        jflash.attention(q, k, np.full_like(v, np.inf), implementation="xla")


def in_a_ring(q, k, v):
    def ring(*qkv):
        return jflash.ring_attention(*qkv, axis_name="model", key_value_seq_lengths=LENGTHS)

    spec = P(None, "model")
    return jax.shard_map(ring, mesh=mesh_of(), in_specs=spec, out_specs=spec)(q, k, v)


def sparse_attention(q, k, v):
    q, k, v = (x[:, :, 0] for x in (q, k, v))
    weights = sparse.bsr_softmax(sparse.sampled_addmm(PATTERN, q, k.mT))
    return sparse.bsr_dense_mm(weights, v) + sparse.scaled_dot_product_attention(q, k, v, PATTERN)


def compat_attention(q, k, v):
    qkv, layout = jnp.stack([q[0], k[0], v[0]], 1), np.tri(2, k=-1, dtype=bool)
    out = flash_attn.flash_blocksparse_attn_func(qkv, [0, 7], layout, 0.0, 8, block_size=4)
    weights = triton_ops.softmax(layout.T[None], 4)(q[:, None, :4, 0, :4], is_causal=True)
    return out + weights.sum()


def second_order(q, k, v):
    return gradient(padded("xla"))(q, k, v)[0]


CALLS = {
    "a bias that hides": lambda *qkv: jflash.attention(*qkv, HIDING[0, 0]),
    "a mask": lambda *qkv: jflash.attention(*qkv, mask=HIDING == 0, scale=jnp.float32(0.5)),
    "terms": padded(None, sinks=np.array([0, -np.inf]), logits_soft_cap=3.0),
    "forward mode": lambda *qkv: jax.jvp(padded(None, forward_mode=True), qkv, qkv)[1],
    "second order": second_order,
    "varlen": lambda *qkv: jflash.attention_varlen(*(x[0] for x in qkv), [0, 0, 6]),
    "ring": in_a_ring,
    "sparse": sparse_attention,
    "compat": compat_attention,
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call(name):
    function, qkv = CALLS[name], draw(jnp.float32, B=2, T=8)[:3]
    with debugging():
        results = gradient(function)(*qkv)
    assert all(np.isfinite(x).all() for x in results)
    assert np.any(results[0])
    # The NaN arises inside. JAX itself overflows the stack if one enters a `jax.shard_map`.
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        function(np.full_like(qkv[0], np.inf), *qkv[1:])


def test_merge_ignores_an_empty_part():
    out, lse = np.ones((8, 2, 4), np.float32), np.zeros((8, 2), np.float32)
    with debugging():
        merged, _ = jflash.merge([out, np.nan * out], [lse, lse - np.inf])
    np.testing.assert_array_equal(merged, out)


def test_an_lse_of_minus_infinity_passes():
    out, lse = np.zeros((8, 2, 4), np.float32), np.full((8, 2), -np.inf, np.float32)
    qkv, layout = np.ones((8, 3, 2, 4), np.float32), np.ones((2, 2), bool)
    with debugging():
        _, merged = jflash.merge([out, out], [lse, lse])
        *_, padded_lse = flash_attn.flash_blocksparse_attn_func(
            qkv, [0, 7], layout, 0.0, 8, return_attn_probs=True, block_size=4
        )
    np.testing.assert_array_equal(merged, lse)
    np.testing.assert_array_equal(np.asarray(padded_lse)[..., 7], -np.inf)
