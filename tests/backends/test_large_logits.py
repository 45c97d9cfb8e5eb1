"""Logits so large that float32 rounds them by more than 1, and that lse cannot hold their sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._backends.base import Device
from jflash._dispatch import devices
from jflash._selfcheck.reference import reference
from tests.support import ring
from tests.support.cases import CAUSAL, decoding
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    check,
    check_inference,
    draw,
    run,
    taken_by,
)
from tests.support.term_cases import dropout, slopes
from tests.support.with_reference import modifier, normal


def of_every_size(dtype, **shape):
    """From query to query, the logits grow from 1 to 1e12, or in float16 to 1e9."""
    inputs = draw(dtype, **shape)
    (B, T, N, _), decades = inputs.query.shape, 4 if dtype == jnp.float16 else 7.5
    sizes = np.random.default_rng(1).permutation(np.logspace(-4, decades, B * T * N))
    query = inputs.query.astype(np.float32) * sizes.reshape(B, T, N, 1)
    key = inputs.key.astype(np.float32) * 1e4
    return inputs._replace(query=query.astype(dtype), key=key.clip(-6e4, 6e4).astype(dtype))


CALLS = {
    **{f"head_{H}": (dict(T=300, H=H), CAUSAL) for H in (64, 128, 256)},
    "traced_scale": (dict(T=200, S=333, N=4, K=2), {"scale": np.array(-1.7, np.float32)}),
    "one_tile_of_keys": (dict(T=300, S=77, H=64), {}),
    "pieces": (dict(T=140, S=3000, N=1, H=64), {"sinks": normal(1)}),
    "packs": (dict(B=2, T=8, S=2100, N=8, K=2, H=128), decoding(8, 2100, 700)),
    "reproducible": (dict(T=300, H=128), {"reproducible": True} | dropout(0.1)),
    "soft_cap": (dict(T=200), {"logits_soft_cap": 1e14}),
    "bias": (dict(T=200, H=128), {"bias": normal(200, 200)}),
    "groups_with_a_bias": (dict(T=590, K=1, H=96), CAUSAL | {"bias": 100 * normal(2, 590, 590)}),
    "soft_cap_and_bias": (
        dict(T=590, H=96),
        {"logits_soft_cap": 3e9, "bias": 100 * normal(590, 590)},
    ),
    "alibi": (dict(T=200), {"alibi_slopes": slopes(2), "sinks": normal(2)}),
    "score_mod": (dict(T=200), {"score_mod": modifier(lambda xp, s, *_: s * 0.7)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_logits_of_every_size(name, implementation, dtype):
    shape, options = CALLS[name]
    check(of_every_size(dtype, **shape), implementation, **taken_by(implementation, options))


@pytest.mark.parametrize("name", ["head_64", "head_128", "packs", "bias"])
def test_in_bfloat16(name, implementation):
    shape, options = CALLS[name]
    check(of_every_size(jnp.bfloat16, **shape), implementation, **options)


def test_in_tf32(in_float32):
    inputs = of_every_size(jnp.float32, T=300, H=64)
    inputs = jax.tree.map(lambda x: np.asarray(jax.lax.reduce_precision(x, 8, 10)), inputs)
    check(inputs, in_float32, precision="default")


@pytest.mark.parametrize("shape", [dict(T=2100, S=700, N=1, H=64), dict(T=300, H=128)], ids=str)
def test_inference(shape, implementation, dtype):
    check_inference(of_every_size(dtype, **shape), implementation)


def test_around_a_ring(implementation, dtype):
    inputs = of_every_size(dtype, T=300, H=64)
    options = CAUSAL | {"sinks": normal(2)}
    assert_accurate(ring.run(inputs, implementation=implementation, **options), inputs, **options)


def test_on_an_accelerators_path(monkeypatch):
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "an accelerator"))
    check(of_every_size(jnp.float32, T=200, S=1300), "xla", sinks=normal(2))


def with_ties(dtype, sign):
    """Three equal keys, far apart, beat all others. With `sign` -1, every logit is negative.

    The scores are exact, so the weights are thirds, although the guarantee would allow any.
    """
    inputs = draw(dtype, T=140, S=900, N=1, H=64)
    query, key = np.zeros_like(inputs.query), np.zeros_like(inputs.key)
    query[0, :, 0, 0] = np.geomspace(1, 6e4, 140)
    key[..., 0] = sign * 45_000
    key[:, [5, 400, 899], :, 0] = sign * 45_000 + 9_000
    return inputs._replace(query=query, key=key)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("around", [run, ring.run], ids=["one device", "ring"])
def test_equal_keys_share_the_weight(sign, around, implementation, dtype):
    inputs = with_ties(dtype, sign)
    out, _, _, _, d_value = around(inputs, implementation=implementation, scale=0.9)
    exact = reference(*inputs, scale=0.9)
    assert_close((out, d_value), (exact.out, exact.d_value), dtype)


@pytest.mark.parametrize("size", [3e3, 3e4, 1e10, 1e18])
def test_where_jax_nn_is_exact(size, implementation):
    query, key, value, d_out, _ = draw(jnp.bfloat16, T=300, H=128, spread=size)

    def results(attend):
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, *pull_back(d_out)

    got = results(functools.partial(jflash.attention, implementation=implementation))
    exact = reference(query, key, value, d_out)
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in got)
    assert_close((got[0], got[3]), (exact.out, exact.d_value), jnp.bfloat16)
