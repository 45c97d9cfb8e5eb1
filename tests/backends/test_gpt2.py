"""Real activations have outliers, attention sinks and keys far from zero. Random ones do not."""

import os

import jax.numpy as jnp
import pytest

from tests.support import gpt2
from tests.support.oracle import check, draw


@pytest.fixture(scope="module")
def activations():
    if not (source := os.environ.get("JFLASH_GPT2")):
        pytest.skip("set JFLASH_GPT2=openai-community/gpt2 to download the model (550 MB)")
    return gpt2.activations(source)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_every_layer_meets_the_accuracy_contract(kind, implementation, activations):
    inputs = draw(kind, T=gpt2.TOKENS, N=12, H=64)
    for query, key, value in activations[:, :, None].astype(kind):
        check(inputs._replace(query=query, key=key, value=value), implementation, is_causal=True)
