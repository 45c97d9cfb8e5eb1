"""Keeps what is computed from concrete arrays concrete under `jax.jit`, so that it can be checked.

`jax.ensure_compile_time_eval` would also fold the constants of every function that is traced
meanwhile, which fails inside `jax.shard_map`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, use_abstract_mesh

from jflash._jax import internals


def is_concrete(x: Any) -> bool:
    """Whether this process can read all of `x` now."""
    if isinstance(x, internals.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def now_if_known(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. It is traced only if one of them is."""
    if not all(map(is_concrete, jax.tree.leaves(arguments))):
        return function(*arguments)
    with internals.eval_context():
        return function(*arguments)


def on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` as a NumPy array, for a check. The arguments are concrete."""
    mesh = jax.sharding.get_abstract_mesh()
    outside = AbstractMesh((), ()) if mesh.manual_axes else mesh  # Of `jax.shard_map`.
    with internals.eval_context(), use_abstract_mesh(outside), jax.transfer_guard("allow"):
        return np.asarray(function(*arguments))
