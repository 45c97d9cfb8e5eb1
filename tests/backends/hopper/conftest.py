import pytest

from tests.support.gpu import needs
from tests.support.hopper import assembler

assembler.use_one_for_all()


@pytest.fixture(scope="session")
def compiler():
    needs((0, 11, 2), "absl", "jax_cuda13_plugin")


@pytest.fixture(scope="session")
def interpreter():
    needs((0, 12), "absl")
