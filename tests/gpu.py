"""What lets a machine without a GPU test the GPU back ends."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import pytest

from jflash import _transforms

#: The dtype and precision of each kind of product.
KINDS = {
    "16 bits": (jnp.bfloat16, None),
    "tf32": (jnp.float32, "default"),
    "exact": (jnp.float32, "highest"),
}


def needs(version, *modules):
    """Skips without this JAX or these modules. CI sets a variable that makes that a failure."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if jax.__version_info__ < version:
        missing.append("JAX " + ".".join(map(str, version)))
    if missing:
        stop = pytest.fail if os.environ.get("JFLASH_REQUIRE_GPU_TOOLS") else pytest.skip
        stop("needs " + ", ".join(missing))


def traced_in_place(backend, which, operands, _):
    return backend.on_gpu(which)(*operands, backend.device)


def called_in_place(call, *arrays, usual=_transforms._Call.__call__):
    return usual(call, *arrays) if call.transpose else call.kernel.run(*arrays)
