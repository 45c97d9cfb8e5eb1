"""The kernels that gather, in Triton's interpreter."""

import jax.numpy as jnp
import pytest

from tests.support import gather_cases, oracle
from tests.support.gather_cases import BY_KEY, BY_QUERY

pytestmark = pytest.mark.needs("triton package")


@pytest.fixture
def launched(interpreted_triton, monkeypatch):
    """The names of the kernels that were traced, for 9.0."""
    from jflash._backends.triton import launch

    names, usual = set(), launch.bridge().triton_call

    def recording(*inputs, name, **more):
        names.add(name)
        return usual(*inputs, **more)

    monkeypatch.setattr(launch.bridge(), "triton_call", recording)
    interpreted_triton(90)
    return names


@pytest.mark.parametrize("name", BY_KEY)
def test_by_key(name, launched):
    shape, options = BY_KEY[name]
    oracle.check(oracle.draw(jnp.bfloat16, **shape), "triton", **options)
    assert launched == {"jflash_by_key", "jflash_by_key_dkv"}


@pytest.mark.parametrize("name", BY_QUERY)
def test_by_query(name, launched):
    shape, options = BY_QUERY[name]
    oracle.check(oracle.draw(jnp.bfloat16, **shape), "triton", **options)
    assert launched >= {"jflash_forward", "jflash_by_query_backward", "jflash_by_query_dq"}


def test_a_latent_is_trained(launched):
    gather_cases.check_latent_training(jnp.bfloat16, "triton")
    assert "jflash_by_query_backward" in launched


@pytest.mark.parametrize("name", gather_cases.PAGED_GATHER_CASES)
def test_pages(name, launched):
    gather_cases.draw_paged(name, jnp.bfloat16).check("triton")
