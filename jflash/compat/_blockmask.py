"""flash-attn's block mask, and its converted table."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jflash import _checks
from jflash._jax.concrete import on_host
from jflash._jax.numbers import is_symbolic


def convert_blockmask(blockmask: ArrayLike, causal: bool = False) -> jax.Array:
    """The table that `flash_blocksparse_attn_func` takes with `convert_mask=False`.

    Args:
      blockmask: [nrow, ncol]. Any value but zero is live.
      causal: Makes no difference, since the attention function applies its own.

    Returns:
      int32 [ncol, nrow]. Row c lists the rows r that are live in column c, rising, and then -1.
      Each is 4 * r, plus 1 if c is r's first live column, plus 2 if it is its last.
    """
    _checks.flag("causal", causal)
    return _table(live_blocks(blockmask, is_converted=False))


def live_blocks(blockmask: ArrayLike, is_converted: bool) -> Any:
    """Booleans [nrow, ncol], from a block mask or its table."""
    kinds = (jnp.integer,) if is_converted else (jnp.bool_, jnp.integer, jnp.floating)
    what = "the integers that convert_blockmask returns" if is_converted else "a real array"
    blockmask = _checks.array_of("blockmask", blockmask, what, *kinds)
    if blockmask.ndim != 2:
        raise ValueError(f"blockmask must have two axes, got shape {blockmask.shape}")
    name = "with convert_mask=False, blockmask"
    if is_converted:
        _checks.integers(name, blockmask, -1, 4 * blockmask.shape[1] - 1)
    if _checks.is_concrete(blockmask):
        is_wrong = on_host(is_in_other_form, blockmask, is_converted)
        if is_wrong and is_converted:
            raise ValueError(f"{name} must be a table from convert_blockmask")
        if is_wrong:
            raise ValueError(
                "blockmask is already a table from convert_blockmask: give it to "
                "flash_blocksparse_attn_func with convert_mask=False"
            )
    return _from_table(blockmask) if is_converted else blockmask != 0


def is_in_other_form(blockmask: Any, is_converted: bool) -> jax.Array | bool:
    """Whether it is a table that should be a plain mask, or none that should be a table.

    No mask of zeros and ones is a table: a row's last live block adds 2, and no block leaves -1.
    """
    may_be_table = jnp.issubdtype(blockmask.dtype, jnp.integer) and not is_symbolic(blockmask.size)
    if not is_converted and not (may_be_table and blockmask.size):
        return False
    integers = jnp.asarray(blockmask).astype(jnp.int32)
    if any((sharding := jax.typeof(integers).sharding).spec):
        integers = jax.sharding.reshard(integers, sharding.update(spec=jax.P()))
    return (_table(_from_table(integers)) == integers).all() != is_converted


@jax.jit
def _table(live: jax.Array) -> jax.Array:
    so_far = jnp.cumsum(live, 1)
    end = 4 * len(live)
    flags = jnp.where(so_far == 1, 1, 0) + jnp.where(so_far == live.sum(1, keepdims=True), 2, 0)
    entries = jnp.where(live, 4 * lax.broadcasted_iota(jnp.int32, live.shape, 0) + flags, end)
    entries = entries.T.sort(1)
    return jnp.where(entries == end, -1, entries).astype(jnp.int32)


@jax.jit
def _from_table(table: jax.Array) -> jax.Array:
    rows = jnp.where(table < 0, table.shape[1], table.astype(jnp.int32) // 4)
    columns = lax.broadcasted_iota(jnp.int32, table.shape, 0)
    return jnp.zeros_like(table.T, bool).at[rows, columns].set(True, mode="drop")
