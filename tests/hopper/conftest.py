import pytest

from tests.gpu import needs


@pytest.fixture(scope="session")
def compiler():
    needs((0, 11, 2), "absl", "jax_cuda13_plugin")


@pytest.fixture(scope="session")
def interpreter():
    needs((0, 12), "absl")
