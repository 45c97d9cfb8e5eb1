"""Which tokens have a partner on the other side, under masks whose structure tells that quickly."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _masks
from jflash._jax.numbers import Numeric
from jflash._masks import Mask
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import Range, pack_bits
from jflash._sizes import Side


def can_search(mask: Mask) -> bool:
    return isinstance(mask, _masks.Blocks)


def search(mask: Mask, tokens: Sequence[Tokens], side: Side, reach: Range) -> jax.Array:
    """Which tokens of one side have a partner within their `reach`, [B or 1, heads, tokens].

    It has the mask's own heads, which may be the key/value heads.
    """
    assert isinstance(mask, _masks.Blocks)
    own = tokens[side]
    layout = mask.layout.astype(bool)
    layout = layout.mT if side == Side.KEY else layout
    height = mask.block_size[side]
    width = mask.block_size[side.other]
    layout = jnp.pad(layout, ((0, 0), (0, 0), (0, 1), (0, 0)))  # For what lies beyond it.
    first, last = ((x - own.origin) // width for x in (reach.lo, reach.hi - 1))
    found = any_set(layout, own.index // height, Range(first, last + 1))
    return found & (reach.lo < reach.hi)


def any_set(table: jax.Array, row: Numeric, columns: Range) -> jax.Array:
    """Whether `table[b, n, row, lo:hi]` holds a True. Indices are clipped to the table."""
    words = pack_bits(jnp.pad(table, ((0, 0), (0, 0), (0, 0), (0, 1))), 32, bits=32)[..., 0]
    ones = lax.population_count(words)
    earlier = jnp.cumsum(ones, 3, dtype=ones.dtype) - ones
    b, n, _ = jnp.indices((*table.shape[:2], 1), jnp.int32, sparse=True)

    def count_before(column: Numeric) -> jax.Array:
        word, bit = jnp.divmod(jnp.clip(column, 0, table.shape[3]), 32)
        whole, last = (x.at[b, n, row, word].get(mode="clip") for x in (earlier, words))
        return whole + lax.population_count(last & ((1 << bit.astype(last.dtype)) - 1))

    return count_before(columns.hi) > count_before(columns.lo)
