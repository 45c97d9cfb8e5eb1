"""Real activations have outliers, attention sinks and keys far from zero. Random ones do not."""

import os

import jax.numpy as jnp
import pytest

from tests.support import gpt2
from tests.support.oracle import check, draw

pytestmark = pytest.mark.needs("JFLASH_GPT2")


@pytest.fixture(scope="module")
def activations():
    return gpt2.activations(os.environ["JFLASH_GPT2"])


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_every_layer_meets_the_accuracy_contract(kind, implementation, activations):
    inputs = draw(kind, T=gpt2.TOKENS, N=12, H=64)
    for query, key, value in activations[:, :, None].astype(kind):
        check(inputs._replace(query=query, key=key, value=value), implementation, is_causal=True)
