"""A name for a computation that JAX's persistent cache cannot see, the same in every process."""

import functools
import hashlib
import importlib.metadata
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, use_abstract_mesh

#: What turns a kernel into machine code. JAX's own key has jaxlib and the CUDA plugin.
_COMPILERS = ("jax", "jax-triton", "triton")


def fingerprint(
    differentiable: Callable[..., Any], arrays: Sequence[Any], platform: str, label: Any
) -> str | None:
    """Differs between two kernels unless they compute the same in the same way.

    It is None for a kernel that calls Python, which XLA's partitioning callback cannot compile.

    Args:
      differentiable: Computes what the kernel does, in plain JAX. Its StableHLO has all that a
        user's functions do, to the last bit of each constant.
      arrays: The operands' shapes and dtypes.
      platform: What to lower `differentiable` for.
      label: Its `repr` tells how the kernel goes about that: the back end and the options.
    """
    with use_abstract_mesh(AbstractMesh((), ())):
        meaning = (
            jax.jit(differentiable).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()
        )
    if re.search(r"custom_call @\w*python\w*callback", meaning):
        return None
    way = re.sub(r" at 0x[0-9a-f]+", "", repr(label))
    return hashlib.sha256("\0".join([_installation(), way, meaning]).encode()).hexdigest()


@functools.cache
def _installation() -> str:
    """A version would not do for jflash itself, which is installed from git and edited in place."""
    digest = hashlib.sha256(repr(list(map(_version, _COMPILERS))).encode())
    for path in sorted(pathlib.Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
