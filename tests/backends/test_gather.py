"""Fine selections, whose keys or queries the back ends gather."""

import jax.numpy as jnp
import pytest

from tests.support import gather_cases, oracle
from tests.support.gather_cases import GATHER_CASES, PAGED_GATHER_CASES


@pytest.mark.parametrize("name", GATHER_CASES)
def test_case(name, implementation, dtype):
    shape, options = GATHER_CASES[name]
    oracle.check(oracle.draw(dtype, **shape), implementation, **options)


@pytest.mark.parametrize("name", PAGED_GATHER_CASES)
def test_pages(name, implementation, dtype):
    gather_cases.draw_paged(name, dtype).check(implementation)


def test_a_latent_is_trained(implementation):
    gather_cases.check_latent_training(jnp.bfloat16, implementation)
