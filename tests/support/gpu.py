"""What the tests of the GPU back ends need, with a GPU or without one."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash._jax import kernel_call
from jflash._jax.target import Target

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


def why_not_ready():
    """Why there is no GPU, or why a back end that is made for it cannot run. Otherwise None."""
    if jax.default_backend() != "gpu":
        return "JAX finds no GPU"
    capability = float(jax.devices()[0].compute_capability)
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    for name in ["triton"] * (capability >= 8) + ["hopper"] * (capability == 9):
        try:
            jflash.explain(x, x, x, implementation=name)
        except ValueError as reason:
            return str(reason)
    return None


def called_in_place(call, *arrays, usual=kernel_call._Call.__call__):
    if call.transpose:
        return usual(call, *arrays)
    return call.on(call.select(Target("cuda"))).run(*arrays)
