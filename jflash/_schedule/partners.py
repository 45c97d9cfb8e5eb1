"""Which tokens have a partner on the other side, under masks whose structure tells that quickly."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax.numbers import (
    INT32_MAX,
    Numeric,
    array_module,
    ceil_div,
    is_symbolic,
    saturating_add,
)
from jflash._masks import Mask
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import SCATTERED, Grid, Range, pack_bits, take
from jflash._schedule.from_mask import Translator
from jflash._schedule.in_boxes import InBoxes
from jflash._schedule.sorted_tuples import SortedTuples
from jflash._sizes import Side


def can_search(mask: Mask) -> bool:
    if isinstance(mask, _masks.Complement):
        return mask.part.is_range
    return isinstance(mask, _masks.Blocks | _masks.ListedBlocks | _masks.Neighborhood | InBoxes)


def search(mask: Mask, tokens: Sequence[Tokens], side: Side, reach: Range) -> Numeric:
    """Which tokens of one side have a partner within their `reach`, [B or 1, heads, tokens].

    It has the mask's own heads, which may be the key/value heads.
    """
    own, other = tokens[side], tokens[side.other]
    match mask:
        case _masks.Complement(part):
            grid = Grid(own.count, other.count, 1)
            hidden = Translator(own, other, side == Side.KEY, grid, None, None).whole(part)
            assert isinstance(hidden, Range)
            return (reach.lo < reach.hi) & ((reach.lo < hidden.lo) | (hidden.hi < reach.hi))
        case InBoxes():
            return np.ones((1, 1, own.count), bool)
        case _masks.Neighborhood():
            return _in_neighborhood(mask, own, side, reach)
        case _masks.Selected() if side == Side.QUERY:
            return _in_rows_of_indices(mask, own, reach)
        case _masks.ListedBlocks() if own.sequence is None and _is_whole(reach, other.count):
            return _in_any_block(mask, own.count, other.count, side)
        case _masks.ListedBlocks():
            return _in_listed_blocks(mask, own, other.count, side, reach)
    assert isinstance(mask, _masks.Blocks)
    return _in_layout(mask, own, side, reach)


def _in_neighborhood(mask: _masks.Neighborhood, own: Tokens, side: Side, reach: Range) -> Numeric:
    """Counts each token's partners before both ends of its reach."""
    xp = array_module(own.index, own.key_offset, reach)
    position = own.positions(side)

    def partners_before(column: Numeric) -> Numeric:
        index = column - own.origin
        among_keys = saturating_add(index, own.offset) if side == Side.KEY else index
        end = xp.clip(saturating_add(among_keys, own.key_offset), 0, mask.tokens)
        count, is_level = 0, True
        for axis in mask.grid_axes():
            coordinate = axis.coordinate(position)
            first, last = axis.partners(coordinate, side)
            along, end = end // axis.stride, end % axis.stride
            every = (last - first) // axis.dilation + 1
            earlier = xp.clip(ceil_div(along - first, axis.dilation), 0, every)
            count = count * every + xp.where(is_level, earlier, 0)
            is_level = is_level & axis.joins(coordinate, along, side)
        return count

    is_found = partners_before(reach.hi) > partners_before(reach.lo)
    return is_found & mask.holds(position) & (reach.lo < reach.hi)


def _is_whole(reach: Range, count: int) -> bool:
    return array_module(reach) is np and not reach.lo.any() and reach.hi.min() == count


def _blocks_of(
    mask: _masks.ListedBlocks, counts: tuple[int, int], side: Side
) -> tuple[jax.Array, jax.Array, tuple[int, int]]:
    """Each entry's block on this side and on the other, and how many those are for `counts` tokens.

    An entry outside the grid gets the block that follows this side's last.
    """
    own, other = (mask.pairs()[each] for each in (side, side.other))
    own_blocks = ceil_div(counts[0], mask.grain()[side])
    other_blocks = ceil_div(counts[1], mask.grain()[side.other])
    is_inside = (own >= 0) & (own < own_blocks) & (other >= 0) & (other < other_blocks)
    blocks = own_blocks, other_blocks
    return jnp.where(is_inside, own, own_blocks), jnp.where(is_inside, other, 0), blocks


def _in_any_block(mask: _masks.ListedBlocks, count: int, others: int, side: Side) -> jax.Array:
    own, _, (blocks, _) = _blocks_of(mask, (count, others), side)
    elements = mask.within_blocks()
    is_shown = jnp.ones((1,) * 4, bool) if elements is None else elements.any(3 + side.other)
    own, is_shown = jnp.broadcast_arrays(own[:, 0, ..., None], is_shown)
    B, N, entries, size = own.shape
    spare = (0, 0), (0, 0), (0, -entries % SCATTERED), (0, 0)
    b, n, _ = np.indices((B, N, 1), np.int32, sparse=True)
    found = jnp.zeros_like(own, shape=(B, N, blocks, size))
    block, is_shown = jnp.pad(own, spare)[..., 0], jnp.pad(is_shown.astype(jnp.int32), spare)
    found = found.at[b, n, block].max(is_shown, mode="drop").reshape(B, N, -1)
    token = np.arange(count, dtype=np.int32)[None, None]
    return take(found, token // (mask.grain()[side] // size)) > 0


def _in_listed_blocks(
    mask: _masks.ListedBlocks, own: Tokens, others: int, side: Side, reach: Range
) -> jax.Array:
    """Sorts the entries by sequence and block, and finds the first within each token's reach."""
    assert mask.within_blocks() is None
    *pair, (blocks, other_blocks) = _blocks_of(mask, (own.count, others), side)
    B, sequences, N, _ = pair[0].shape
    fields = lax.broadcasted_iota(jnp.int32, pair[0].shape, 1), *pair
    sizes = INT32_MAX if is_symbolic(sequences) else sequences, blocks + 1, other_blocks + 1
    entries = SortedTuples.of([x.swapaxes(1, 2).reshape(B, N, -1) for x in fields], sizes)
    sequence = 0 * own.index if own.sequence is None else own.sequence.clip(0, sizes[0] - 1)
    block = own.index // mask.grain()[side]
    first, last = _blocks_in(reach, own, mask.grain()[side.other])
    _, (found_sequence, found_block, partner) = entries.first_from(sequence, block, first)
    is_own = (found_sequence == sequence) & (found_block == block)
    return is_own & (first <= partner) & (partner <= last)


def _in_rows_of_indices(mask: _masks.Selected, queries: Tokens, reach: Range) -> jax.Array:
    """A query's own indices need no sort."""
    height, width = mask.grain()
    indices = mask.of_sequences()
    b, n, _ = np.indices((len(indices), indices.shape[2], 1), np.int32, sparse=True)
    sequence = 0 * b if queries.sequence is None else queries.sequence
    row = queries.index // height
    listed = indices.at[b, sequence, n, row].get(mode="clip", wrap_negative_indices=False)
    first, last = (x[..., None] for x in _blocks_in(reach, queries, width))
    return ((first <= listed) & (listed <= last)).any(-1) & (row < indices.shape[3])


def _blocks_in(reach: Range, own: Tokens, width: int) -> tuple[jax.Array, jax.Array]:
    """The first and the last block in each token's reach. An empty one ends with block -1."""
    first, last = (jnp.maximum(x - own.origin, 0) // width for x in (reach.lo, reach.hi - 1))
    return first, jnp.where(reach.lo < reach.hi, last, -1)


def _in_layout(mask: _masks.Blocks, own: Tokens, side: Side, reach: Range) -> jax.Array:
    layout = mask.layout.astype(bool)
    layout = layout.mT if side == Side.KEY else layout
    height = mask.grain()[side]
    layout = jnp.pad(layout, ((0, 0), (0, 0), (0, 1), (0, 0)))  # For what lies beyond it.
    first, last = _blocks_in(reach, own, mask.grain()[side.other])
    return any_set(layout, own.index // height, Range(first, last + 1))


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
