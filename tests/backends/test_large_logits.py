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
from tests.support.cases import CAUSAL
from tests.support.large_logits import CALLS, of_every_size
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    check,
    check_inference,
    draw,
    run,
)
from tests.support.with_reference import normal


@pytest.mark.parametrize("name", CALLS)
def test_logits_of_every_size(name, implementation, dtype):
    shape, options = CALLS[name]
    check(of_every_size(dtype, **shape), implementation, **options)


@pytest.mark.parametrize("name", ["head_64", "head_128", "pack_gqa", "bias"])
def test_in_bfloat16(name, implementation):
    shape, options = CALLS[name]
    check(of_every_size(jnp.bfloat16, **shape), implementation, **options)


def test_one_query_with_a_head_of_one_number(implementation, dtype):
    """Its scores are plain products, which a compiler may fuse with what follows."""
    spread = 1e4 if dtype == jnp.float32 else 100
    check(draw(dtype, T=1, S=300, H=1, spread=spread), implementation)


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
