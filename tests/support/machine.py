"""Says what this machine can run: back ends, GPU compilers, and the downloads that are opt-in."""

import functools
import importlib.util
import os

import jax
import jax.numpy as jnp

import jflash

#: The oldest JAX and the modules for each way to work on GPU kernels without a GPU.
TOOLS = {
    "mosaic": ((0, 11, 2), ["absl"]),
    "mosaic compiler": ((0, 11, 2), ["absl", "jax_cuda13_plugin"]),
    "mosaic interpreter": ((0, 12), ["absl"]),
    "triton package": ((0, 10), ["triton", "jax_triton"]),
    "triton compiler": ((0, 10), ["jax_triton", "jax_cuda13_plugin"]),
}


@functools.cache
def lacks(need):
    """What is missing for a need, or None if it is met.

    A need is a back end, one of `TOOLS`, "gpu", "large gpu" or a variable such as JFLASH_GPT2.
    """
    if need in TOOLS:
        return _lacks_tool(*TOOLS[need])
    if need.startswith("JFLASH_"):
        return None if os.environ.get(need) else f"the variable {need}"
    if need not in ("xla", "hopper", "triton", "gpu", "large gpu"):
        raise ValueError(f"No test can need {need!r}: tests/support/machine.py does not know it.")
    if need != "xla" and jax.default_backend() != "gpu":
        return "a GPU"
    if need == "large gpu":
        memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        return "a GPU with 80 GB" if memory < 55e9 else None
    return None if need == "gpu" else _lacks_back_end(need)


def _lacks_tool(version, modules):
    if jax.__version_info__ < version or not all(map(importlib.util.find_spec, modules)):
        return "the tools of tests/requirements-gpu.txt"
    return None


def _lacks_back_end(name):
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    try:
        jflash.explain(x, x, x, implementation=name)
    except ValueError as reason:
        return f"the {name} back end ({reason})"
    return None


def why_not_ready():
    """Why there is no GPU, or why a back end that is made for it cannot run. Otherwise None."""
    if lacks("gpu"):
        return "JAX finds no GPU"
    capability = float(jax.devices()[0].compute_capability)
    for name in ["triton"] * (capability >= 8) + ["hopper"] * (capability == 9):
        if missing := lacks(name):
            return f"This GPU cannot run {missing}"
    return None
