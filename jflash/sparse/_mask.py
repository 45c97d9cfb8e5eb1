"""What a BSR means as a mask of attention: booleans count, and other data leaves a pattern."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _checks
from jflash._jax.concrete import now_if_known
from jflash._jax.numbers import is_symbolic
from jflash._masks import Blocks, Booleans, Mask, StoredBlocks
from jflash._static import StaticInt
from jflash.sparse._bsr import BSR, pattern_of
from jflash.sparse._conversions import to_dense
from jflash.sparse._problem import Pattern

#: Additive masks hide a key by -10,000 or less, which bfloat16 may round up a little.
_HIDING = -9000


class Reading(NamedTuple):
    """A BSR, read as a mask.

    Attributes:
      pattern: The stored blocks.
      elements: The boolean data, or None if it is known to hide nothing in them.
      is_bad: [...]. Which matrices must give NaN, or None if it is known that none must.
    """

    pattern: Pattern
    elements: Any
    is_bad: Any


def read(name: str, mask: BSR) -> Reading:
    """Concrete arrays are looked at now, also under `jax.jit`, and cost the program nothing."""
    pattern, data = pattern_of(mask), now_if_known(lax.stop_gradient, mask.data)
    is_bad = _unless_none(_is_malformed, pattern)
    pattern = dataclasses.replace(pattern, needs_check=False)
    if 0 in (*data.shape, *pattern.layout):
        return Reading(pattern, None, is_bad)
    if data.dtype == bool:
        is_plain = _unless_none(_holds_false, data) is None
        is_plain = is_plain or _unless_none(_hides, pattern, data) is None
        return Reading(pattern, None if is_plain else data, is_bad)

    is_refused = _unless_none(_looks_like_a_mask, pattern, data)
    if is_refused is None:
        return Reading(pattern, None, is_bad)
    if _checks.is_concrete(is_refused):
        raise ValueError(
            f"{name}'s stored blocks hold -inf, a large negative number, or zeros among other "
            f"values, but {data.dtype} data gives only a pattern, and would hide no key within it. "
            "Give it boolean data: True where a query sees a key, or all True for the pattern alone"
        )
    return Reading(pattern, None, is_refused if is_bad is None else is_refused | is_bad)


def as_mask(reading: Reading, arranged: Callable[[jax.Array, int], jax.Array]) -> Mask:
    """`arranged(x, rank)` gives the call's batch axes and heads to an array with `rank` others."""
    pattern, elements, _ = reading
    size = StaticInt(pattern.layout.height), StaticInt(pattern.layout.width)
    if not is_symbolic(pattern.entries) and pattern.entries:
        rows, columns = (arranged(x, 1) for x in _places(pattern))
        return StoredBlocks(
            rows, columns, size, None if elements is None else arranged(elements, 3)
        )
    # A kernel's operands must have sizes that are known, and not zero.
    if elements is not None:
        return Booleans(arranged(_laid_out(pattern, elements), 2))
    stored = jnp.ones_like(pattern.indices, bool)[..., None, None]
    return Blocks(arranged(_laid_out(pattern, stored), 2), size)


@jax.jit
def _places(pattern: Pattern) -> tuple[jax.Array, jax.Array]:
    # XLA would take minutes to fold a large pattern that is a constant.
    pattern = lax.optimization_barrier(pattern)
    return pattern.rows(), pattern.columns()


@jax.jit
def _laid_out(pattern: Pattern, blocks: jax.Array) -> jax.Array:
    """Dense matrices, from blocks of any size."""
    layout = pattern.layout._replace(height=blocks.shape[-2], width=blocks.shape[-1])
    return to_dense(dataclasses.replace(pattern, layout=layout), blocks)


def _unless_none(find: Callable[..., jax.Array], *arguments: Any) -> jax.Array | None:
    """The flags that it finds, or None if they are known and none is set."""
    flags = now_if_known(find, *arguments)
    return None if _checks.is_concrete(flags) and not jax.device_get(flags).any() else flags


_is_malformed = jax.jit(Pattern.is_malformed)


@jax.jit
def _holds_false(data: jax.Array) -> jax.Array:
    return ~data.all((-3, -2, -1))


@jax.jit
def _hides(pattern: Pattern, data: jax.Array) -> jax.Array:
    return _in_used_blocks(pattern, ~data)


@jax.jit
def _looks_like_a_mask(pattern: Pattern, data: jax.Array) -> jax.Array:
    holds = functools.partial(_in_used_blocks, pattern)
    return holds(data <= _HIDING) | (holds(data == 0) & holds(data != 0))


def _in_used_blocks(pattern: Pattern, is_so: jax.Array) -> jax.Array:
    by_block, is_used = jnp.broadcast_arrays(is_so.any((-2, -1)), pattern.is_used()[..., 0, 0])
    return (by_block & is_used).any(-1)
