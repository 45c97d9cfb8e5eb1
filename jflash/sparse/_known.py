"""Keeps what is computed from concrete arrays concrete under `jax.jit`, so that it can be checked.

`jax.ensure_compile_time_eval` would also fold the constants of every function that is traced
meanwhile, which fails inside `jax.shard_map`.
"""

from collections.abc import Callable
from typing import Any

import jax

from jflash._checks import is_concrete


def now_if_known(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. It is traced only if one of them is."""
    if not all(map(is_concrete, jax.tree.leaves(arguments))):
        return function(*arguments)
    with jax.core.eval_context():
        return function(*arguments)
