import importlib.util
import os

import jax
import pytest


def needs(version, *modules):
    """Skips without this JAX or these modules. CI sets a variable that makes that a failure."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if jax.__version_info__ < version:
        missing.append("JAX " + ".".join(map(str, version)))
    if missing:
        stop = pytest.fail if os.environ.get("JFLASH_REQUIRE_HOPPER_TOOLS") else pytest.skip
        stop("needs " + ", ".join(missing))


@pytest.fixture(scope="session")
def compiler():
    needs((0, 11, 2), "absl", "jax_cuda13_plugin")


@pytest.fixture(scope="session")
def interpreter():
    needs((0, 12), "absl")
