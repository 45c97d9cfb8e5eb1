import pytest

from tests.support.gpu import needs


@pytest.fixture(scope="session")
def compilers():
    needs((0, 11, 2), "absl", "jax_triton", "jax_cuda13_plugin")
