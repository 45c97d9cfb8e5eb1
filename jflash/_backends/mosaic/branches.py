"""Branches that Pallas lowers sooner than `lax.cond`. They become plain branches too.

`lax.cond` converts its boolean to an integer, for which Mosaic GPU starts a process that asks ptxas
for its version. Pallas also lowers a first branch twice, and that of `lax.cond` is the false one.
A lone warp has branches of its own, as JAX 0.11 cannot lower a `lax.switch` there.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

Value = TypeVar("Value")


def cond(
    is_so: jax.Array,
    if_so: Callable[..., Value],
    if_not: Callable[..., Value],
    *operands: jax.Array,
) -> Value:
    return lax.switch(as_integer(is_so), (if_not, if_so), *operands)


def when(is_so: jax.Array, if_so: Callable[[], None]) -> None:
    cond(is_so, if_so, lambda: None)


def either(is_so: jax.Array, if_so: Callable[[], None], if_not: Callable[[], None]) -> None:
    """Lowers each of two long branches once, as its first branch is empty and never taken."""
    lax.switch(lax.select(is_so, np.int32(2), np.int32(1)), (lambda: None, if_not, if_so))


def when_in_a_warp(is_so: jax.Array, if_so: Callable[[], None]) -> None:
    """LLVM makes a branch of this loop."""
    lax.fori_loop(0, as_integer(is_so), lambda *_: if_so(), None)


def either_in_a_warp(
    is_so: jax.Array, if_so: Callable[[], None], if_not: Callable[[], None]
) -> None:
    """LLVM joins the two tests."""
    when_in_a_warp(is_so, if_so)
    when_in_a_warp(~is_so, if_not)


def as_integer(is_so: jax.Array) -> jax.Array:
    """1 or 0, without a conversion."""
    return lax.select(is_so, np.int32(1), np.int32(0))
