"""Which way the backward kernel takes on an H200, where a wrong choice costs time or memory."""

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash import masks
from tests.support.h200_calls import arguments

pytestmark = pytest.mark.needs("mosaic compiler", "triton compiler")

SINKS = masks.Causal() & (masks.Window(1024, 0) | masks.Prefix(4))
CASES = {
    "causal": (masks.Causal(), dict(K=4), {"backward folded", "whole groups"}),
    "a prefix": (masks.Causal() | masks.Prefix(256), dict(K=4), {"backward folded"}),
    "a window with sink tokens": (SINKS, dict(T=8192, K=4), {"backward on demand"}),
    "a window": (masks.Window(2047, 0), dict(T=8192, K=4), {"partly split groups"}),
    "long pairs of wide heads": (masks.Causal(), dict(T=32768, K=8, H=256), {"whole groups"}),
    "long groups of three": (masks.Causal(), dict(T=65536, N=24, K=8), {"whole groups"}),
    "long groups of seven": (masks.Causal(), dict(T=65536, N=28, K=4), {"whole groups"}),
    "a few tiles of keys": (None, dict(T=16384, S=384), {"backward round-robin"}),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    from tests.support.embedded import survey

    mask, shape, expected = CASES[name]

    def loss(*qkv):
        return jflash.attention(*qkv, mask=mask).astype(jnp.float32).sum()

    assert expected <= survey.reached(jax.jit(jax.grad(loss)), arguments(**shape)[0][:3])
