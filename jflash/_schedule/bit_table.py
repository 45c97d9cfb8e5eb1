"""A mask with a bit for each score, from which every kernel's tests and the idle tokens follow.

It is the same for all back ends and both passes. A row's keys lie in groups of eight words:

    key 256 * g + 8 * s + c is visible  <=>  word 8 * g + c has bit s

That is what `pack_bits` makes for tiles of 256 keys. Narrower ones share its words' bits.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax.numbers import Numeric, array_module, ceil_div, round_up
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._masks.rules import DecodingStep, Strip, table_axes, with_axes
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import Bits, Cover, Grid, Range, Rows, pack_bits
from jflash._schedule.evaluated import Evaluated
from jflash._schedule.from_mask import SCORES_AT_ONCE
from jflash._schedule.strips import ScoreMatrix, ScoreStrip
from jflash._sizes import Side

_BITS = 32
_WORDS = 8
_GROUP = _BITS * _WORDS
_NONE = np.uint32(0)
_ALL = np.uint32(2**_BITS - 1)


@dataclasses.dataclass(frozen=True, repr=False)
class BitTable(Evaluated):
    """`words` is uint32 [..., N or 1, T, `words_in_a_row`], with no bit set past the last key."""

    words: jax.Array

    @classmethod
    def of(cls, mask: Mask, scores: ScoreMatrix, at_once: int) -> Self:
        """Evaluates the mask on so many scores at a time."""
        T, S = (each.count for each in scores.tokens)

        def strip(start: Numeric, height: int) -> jax.Array:
            seen = mask.sees(ScoreStrip(scores, Side.KEY, start, height))
            return jnp.broadcast_to(seen, (*seen.shape[:2], height, S))

        return cls(_in_strips(strip, _packed, T, at_once))

    def axes(self) -> Self:
        return with_axes(table_axes(self.words), self)

    def sees(self, strip: Strip) -> jax.Array:
        query, key = (strip.indices(side) for side in Side)
        b, n = jnp.indices((*self.words.shape[:2], 1, 1), jnp.int32, sparse=True)[:2]
        word = self.words.at[b, n, query, key // _GROUP * _WORDS + key % _WORDS].get(mode="clip")
        return (word >> (key // _WORDS % _BITS).astype(word.dtype)) & 1 != 0

    def at_step(self, step: DecodingStep) -> Self:
        return type(self)(step.rows(self.words, 3, -2))

    def condition(self, rows: Tokens, columns: Tokens, rows_are_keys: bool, grid: Grid) -> Bits:
        kind, packing = Bits, grid
        if grid.width > _GROUP:
            kind = _GroupedBits
            packing = grid._replace(width=_GROUP, columns=ceil_div(columns.count, _GROUP))
        if rows_are_keys:
            words = self._for_keys(packing)
            cover = Cover(*(x.mT for x in self._cover(grid.width, grid.height, rows.count)))
        else:
            words = self._for_queries(packing, columns.count)
            cover = self._cover(grid.height, grid.width, columns.count)
        known = Cover(grid.most(cover.touches, 1), grid.least(cover.fills, 1))
        return kind(words, rows.index, packing.word_bits, grid.height, known=known)

    def _for_queries(self, grid: Grid, S: int) -> jax.Array:
        """`Bits.words`, for a kernel whose rows are queries."""
        bits = grid.word_bits
        if grid.width != bits * _WORDS or _BITS % bits:

            def strip(start: Numeric, height: int) -> jax.Array:
                return _unpacked(lax.dynamic_slice_in_dim(self.words, start, height, 2), S)

            pack = functools.partial(pack_bits, cells=grid.width, bits=bits)
            return _in_strips(strip, pack, self.words.shape[2], SCORES_AT_ONCE)
        tiles = _fields(_in_groups(self.words), bits).astype(_word_dtype(grid))
        return tiles.reshape(*self.words.shape[:3], -1, _WORDS)[:, :, :, : grid.columns]

    def _for_keys(self, grid: Grid) -> jax.Array:
        """`Bits.words`, for a kernel whose rows are keys.

        The queries that share one of its words transpose their bits in squares of that word's size,
        all of a table's word at once. What is left is to transpose whole words.
        """
        B, N, _, length = self.words.shape
        dtype = _word_dtype(grid)
        size = 8 * dtype.itemsize
        count = ceil_div(grid.width, grid.word_bits)
        tiles = _cut(self.words, 2, grid.width, _NONE)
        by_bit = _cut(tiles, 3, count, _NONE)
        squares: Numeric = _NONE
        lowest = np.uint32(_ALL // (2**size - 1))  # The first bit of each square.
        for bit in range(by_bit.shape[3]):
            squares |= (_shifted(_in_groups(by_bit[:, :, :, bit]), size, 1) & lowest) << bit
        squares = squares.reshape(B, N, -1, length // _WORDS, size * _WORDS)
        words = _fields(squares, size).astype(dtype).reshape(B, N, -1, length * _BITS)
        return words.mT.reshape(B, N, -1, grid.columns, count)

    def _cover(self, queries: int, keys: int, S: int) -> Cover:
        """[B, N, tiles of queries, tiles of keys]. Only the scores that exist count."""
        some = lax.reduce_or(_cut(self.words, 2, queries, _NONE), (3,))
        every = lax.reduce_and(_cut(self.words, 2, queries, _ALL), (3,))
        touches = _cut(_unpacked(some, S), 3, keys, np.False_).any(4)
        return Cover(touches, _cut(_unpacked(every, S), 3, keys, np.True_).all(4))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _GroupedBits(Bits):
    """For tiles wider than a group, which only the XLA back end has. Its words stay in groups."""

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        first, start = jnp.divmod(tile * width, _GROUP)
        count = ceil_div(width, _GROUP) + (width % _GROUP > 0)
        groups = [Bits.sees(self, rows, first + i, _GROUP) for i in range(count)]
        return lax.dynamic_slice_in_dim(jnp.concatenate(groups, 3), start, width, 3)


def in_tables(mask: Mask, table_of: Callable[[Mask], BitTable]) -> Mask:
    """With a table for each part of which only the value at each score tells what it shows.

    Beside selected blocks there are none. Those ask the other parts only about their own keys.
    """

    def is_given_by_score(part: Mask) -> bool:
        if isinstance(part, _masks.Booleans):
            return min(part.array.shape[-2:]) > 1
        return part.function() is not None

    if any(isinstance(part, _masks.Selected) for part in _masks.factors(mask)):
        return mask
    return _masks.map_atoms(lambda x: table_of(x) if is_given_by_score(x) else x, mask)


def words_in_a_row(S: int) -> int:
    return round_up(S, _GROUP) // _BITS


def with_partners(
    tables: Sequence[BitTable], keys: Range, is_there: jax.Array | None, side: Side, S: int
) -> jax.Array:
    """Which tokens of one side have a partner under all the tables, [B or 1, N or 1, tokens].

    Args:
      tables: At least one.
      keys: The range that each query is confined to.
      is_there: Which tokens of the other side count, or None if all do.
      side: Whose tokens to answer for.
      S: How many keys there are.
    """
    words = functools.reduce(operator.and_, (x.words for x in tables))
    word = jnp.arange(words.shape[3], dtype=jnp.int32)[None, None, None]
    first_key = word // _WORDS * _GROUP + word % _WORDS

    def from_key(start: Numeric) -> jax.Array:
        bit = opaque(start[..., None] + (_WORDS - 1) - first_key) >> 3
        return _ALL << bit.clip(0, _BITS).astype(jnp.uint32)

    if array_module(keys) is not np or keys.lo.any() or keys.hi.min() < S:
        words &= from_key(keys.lo) & ~from_key(keys.hi)
    if side == Side.QUERY:
        if is_there is not None:
            words &= _packed(is_there[:, :, None])
        return lax.reduce_or(words, (3,)) != 0
    if is_there is not None:
        words = jnp.where(is_there[..., None], words, _NONE)
    return _unpacked(lax.reduce_or(words, (2,)), S)


def _packed(seen: jax.Array) -> jax.Array:
    """Booleans [B, N, rows, S] as a table's words.

    In halves, because XLA on a GPU would give a sum of 32 bits a whole warp.
    """
    half = _BITS // 2
    halves = jnp.split(_cut(seen, 3, _GROUP, np.False_), 2, axis=4)
    low, high = (pack_bits(x, _GROUP // 2, half).astype(jnp.uint32) for x in halves)
    return (low | high << half).reshape(*seen.shape[:-1], -1)


def _unpacked(words: jax.Array, S: int) -> jax.Array:
    return (_fields(_in_groups(words), 1) != 0).reshape(*words.shape[:-1], -1)[..., :S]


def _in_groups(words: jax.Array) -> jax.Array:
    return words.reshape(*words.shape[:-1], -1, _WORDS)


def _fields(words: jax.Array, bits: int) -> jax.Array:
    """Cuts each word into fields of this many bits, which lie along a new axis before the last."""
    if bits == _BITS:  # XLA would make a copy.
        return words[..., None, :]
    return _shifted(words, _BITS // bits, bits) & np.uint32(2**bits - 1)


def _shifted(words: jax.Array, count: int, step: int) -> jax.Array:
    """[..., n] as [..., count, n], shifted down by 0, `step`, 2 * `step` bits and so on."""
    shape = *words.shape[:-1], count, words.shape[-1]
    return words[..., None, :] >> lax.broadcasted_iota(jnp.uint32, shape, words.ndim - 1) * step


def _cut(x: jax.Array, axis: int, size: int, filler: Numeric) -> jax.Array:
    """Makes two axes of one: its runs of this size, and the places in a run."""
    spare = [(0, -length % size * (i == axis), 0) for i, length in enumerate(x.shape)]
    return lax.pad(x, filler, spare).reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _word_dtype(grid: Grid) -> np.dtype:
    return np.min_scalar_type(2**grid.word_bits - 1)


def _in_strips(
    strip: Callable[[Numeric, int], jax.Array],
    pack: Callable[[jax.Array], jax.Array],
    rows: int,
    at_once: int,
) -> jax.Array:
    """Packs the booleans of all rows, which `strip(first row, height)` gives."""
    row_size = jax.eval_shape(lambda: strip(0, 1)).size
    steps = ceil_div(rows, max(at_once // row_size, 1))
    height = ceil_div(rows, steps)
    if steps == 1:
        return pack(strip(0, rows))

    def add_strip(i: jax.Array, words: jax.Array) -> jax.Array:
        # Dynamic slices move the last strip back to fit.
        return lax.dynamic_update_slice_in_dim(
            words, pack(strip(i * height, height)), i * height, 2
        )

    first = pack(strip(0, height))
    nothing = jnp.zeros_like(first, shape=(*first.shape[:2], rows, *first.shape[3:]))
    return lax.fori_loop(0, steps, add_strip, nothing)
