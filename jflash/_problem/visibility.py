"""A mask applied to one call: where its tokens stand, and which of them are padding."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax import internals
from jflash._jax.numbers import Numeric, array_module, as_int32, count_at_most, saturating_add
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._masks.function import HEAD, ROW
from jflash._masks.rules import with_axes
from jflash._sizes import Side
from jflash._static import StaticInt

_ZERO = StaticInt(0)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The queries or the keys. Each array broadcasts to [B, 1, tokens].

    Attributes:
      count: How many there are. The arrays repeat the last one, up to whole tiles.
      index: Within the token's sequence, which is its batch row unless sequences are packed.
      sequence: Which packed sequence that is, or None.
      offset: The position of the sequence's first query among its keys.
      origin: Where the sequence starts among the other side's tokens.
      extent: How many of those it has, or 0 if the token is past its sequence's end.
      key_offset: The position of key 0.
      surplus: How many more keys than queries the sequence has.
      place: The index in the user's order, if the tokens were reordered.
    """

    count: int
    index: Numeric
    sequence: Numeric | None
    offset: Numeric
    origin: Numeric
    extent: Numeric
    key_offset: Numeric
    surplus: Numeric
    place: Numeric = None

    def positions(self, side: Side) -> Numeric:
        """The i or j that masks and terms see, if these are the tokens of that side."""
        index = self.index if self.place is None else self.place
        among_keys = index if side == Side.KEY else saturating_add(index, self.offset)
        return saturating_add(among_keys, self.key_offset)

    def fill(self, x: jax.Array) -> jax.Array:
        """[B, N, 1 or count] in the length of the other arrays."""
        spare = self.index.shape[-1] - x.shape[-1]
        return jnp.pad(x, ((0, 0), (0, 0), (0, spare)), "edge")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """Which keys each query of one call sees.

    Attributes:
      mask: Its rules see query i at position i + query_offset, and both sides moved by key_offset.
      query_offset: The position of query 0 among the keys.
      lengths: Of the queries and of the keys. Later tokens are padding. None if there is none.
      boundaries: Where the packed sequences of queries and of keys start, and the last ones end.
        Each has its own positions, and its last query stands at its last key. None if a batch row
        is one sequence. None for the queries gives each sequence one. None for the keys means
        that each sequence has S of its own, in pages.
      key_offset: The position of key 0, where the keys are a part of their sequence.
      paged_lengths: [..., sequences]. How many of those S keys each sequence has.
    """

    mask: Mask
    query_offset: Numeric
    lengths: tuple[Numeric | None, Numeric | None] = (None, None)
    boundaries: tuple[Numeric, Numeric] | None = None
    key_offset: Numeric = _ZERO
    paged_lengths: Numeric = None

    def axes(self, N: int | None = None) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch.

        Given the call's N, it tells an axis of key/value heads from one of query heads.
        """

        def named(x: Any, axes: str) -> str:
            return axes if N is None or _heads_of(x, axes) == N else axes.replace("n", "k")

        return dataclasses.replace(
            with_axes("", self),
            mask=jax.tree.map(named, self.mask, self.mask.axes()),
            boundaries=with_axes("_", self.boundaries),
            paged_lengths=with_axes("_", self.paged_lengths),
        )

    @property
    def sequences(self) -> int | None:
        """How many are packed into a batch row, or None if it is one."""
        if self.paged_lengths is not None:
            return self.paged_lengths.shape[-1]
        return None if self.boundaries is None else self.boundaries[Side.QUERY].shape[-1] - 1

    @property
    def has_single_queries(self) -> bool:
        """Whether each packed sequence has just one query."""
        return self.boundaries is not None and self.boundaries[Side.QUERY] is None

    def sorted_boundaries(self, side: Side, count: int) -> jax.Array:
        """Traced ones cannot be checked, so they are forced into order and into the array."""
        assert self.boundaries is not None
        clipped = opaque(as_int32(self.boundaries[side])).clip(0, count)
        return lax.cummax(clipped, clipped.ndim - 1)

    def varies(self) -> tuple[bool, bool]:
        """Whether the mask differs between batch rows, and between heads."""
        functions = [fn for part in _masks.atoms(self.mask) if (fn := part.function())]
        has_rows = any(len(x) > 1 for x in jax.tree.leaves(self.mask))
        has_heads = any("n" in axes for axes in jax.tree.leaves(self.axes()))
        by_row, by_head = (any(fn.reads(argument) for fn in functions) for argument in (ROW, HEAD))
        return has_rows or by_row, has_heads or by_head

    def varies_in_groups(self, K: int) -> bool:
        """Whether the mask differs between heads that share one of K key/value heads."""
        functions = (fn for part in _masks.atoms(self.mask) if (fn := part.function()))
        heads = jax.tree.leaves(jax.tree.map(_heads_of, self.mask, self.mask.axes()))
        return max(heads, default=1) > K or any(fn.reads(HEAD) for fn in functions)

    def counts(self) -> list[Numeric]:
        """The mask's numbers of tokens, such as a window's sides."""
        return [x for part in _masks.atoms(self.mask) for x in part.counts()]

    def has_only_ranges(self) -> bool:
        """Whether each query sees a few ranges of keys, and no key is padding."""
        is_plain = self.lengths[Side.KEY] is None and self.boundaries is None
        return is_plain and all(part.is_range for part in _masks.atoms(self.mask))

    def is_one_range(self) -> bool:
        """Whether each query sees a single range of keys."""
        return all(part.is_range for part in _masks.factors(self.mask))

    def starts_at_zero(self, side: Side) -> bool:
        """Whether the partners of every token of this side are known to start at token 0."""
        parts = _masks.atoms(self.mask)
        return self.boundaries is None and all(part.starts_at_zero(side) for part in parts)

    def has_documents(self) -> bool:
        """Whether tokens stay within documents, or within packed sequences."""
        parts = _masks.atoms(self.mask)
        return self.boundaries is not None or any(part.has_documents for part in parts)

    def block_size(self) -> tuple[int, int] | None:
        """The largest blocks that all of the mask's layouts are made of. None if it has none."""
        sizes = [grain for part in _masks.atoms(self.mask) if (grain := part.grain())]
        heights, widths = ([size[side] for size in sizes] for side in Side)
        return (math.gcd(*heights), math.gcd(*widths)) if sizes else None

    def padding(self, side: Side, count: int) -> jax.Array | None:
        """Which of this side's tokens are padding, [..., count]. None if none can be."""
        found = [self.mask.padding(side)]
        if (length := self.lengths[side]) is not None:
            found.append(outside(0, length, count))
        if self.boundaries is not None and self.boundaries[side] is not None:
            ends = self.sorted_boundaries(side, count)
            found.append(outside(ends[..., 0], ends[..., -1], count))
        known = [x for x in found if x is not None]
        return functools.reduce(operator.or_, known) if known else None

    def tokens(self, side: Side, counts: tuple[int, int], filled: int) -> Tokens:
        """One side of a call with one batch axis, with its arrays filled up to `filled` tokens."""
        count = counts[side]
        xp = array_module(self.query_offset, self.lengths, self.boundaries, self.paged_lengths)
        index = xp.minimum(xp.arange(filled, dtype=np.int32), count - 1)[None, None]
        if self.boundaries is None:
            offset, key_offset = per_row(self.query_offset), per_row(self.key_offset)
            lengths = [
                per_row(most if length is None else length).clip(0, most)
                for length, most in zip(self.lengths, counts, strict=True)
            ]
            extent = xp.where(index < lengths[side], lengths[side.other], 0)
            surplus = lengths[Side.KEY] - lengths[Side.QUERY]
            places = (x for part in _masks.atoms(self.mask) if (x := part.places(side)) is not None)
            place = next((xp.asarray(x)[index] for x in places), None)
            return Tokens(
                count, index, None, offset, per_row(0), extent, key_offset, surplus, place
            )
        if self.boundaries[side] is None and side == Side.KEY:
            return self.keys_of_any_sequence(count, filled)
        if self.boundaries[side] is None:
            found = sequence = index
            index = xp.zeros_like(index)
        else:
            ends = self.sorted_boundaries(side, count)
            found = count_at_most(ends, index[0, 0])[:, None] - 1
            sequence = found.clip(0, internals.max_dim(ends.shape[1] - 2, 0))
            index = jnp.maximum(opaque(index - _of_sequences(ends, sequence)), 0)

        firsts = self.first_tokens(side, counts)
        offset, origin, extent, surplus = (
            _of_sequences(x[:, 0], sequence)
            for x in (firsts.offset, firsts.origin, firsts.extent, firsts.surplus)
        )
        extent = jnp.where(found == sequence, extent, 0)
        return Tokens(count, index, sequence, offset, origin, extent, firsts.key_offset, surplus)

    def first_tokens(self, side: Side, counts: tuple[int, int]) -> Tokens:
        """The first of each packed sequence, on one side. The arrays are [B or 1, 1, sequences]."""
        assert self.boundaries is not None
        starts: list[Numeric] = []
        lengths: list[Numeric] = []
        for each in Side:
            if self.boundaries[each] is not None:
                ends = self.sorted_boundaries(each, counts[each])[:, None]
                starts.append(ends[..., :-1])
                lengths.append(jnp.diff(ends))
            elif each == Side.KEY:
                starts.append(per_row(0))
                lengths.append(opaque(as_int32(self.paged_lengths)).clip(0, counts[each])[:, None])
            else:
                starts.append(np.arange(counts[each], dtype=np.int32)[None, None])
                lengths.append(per_row(1))
        surplus = lengths[Side.KEY] - lengths[Side.QUERY]
        offset = saturating_add(per_row(self.query_offset), surplus)
        sequence = jnp.arange(surplus.shape[2], dtype=jnp.int32)[None, None]
        zero = per_row(0)
        origin, extent = starts[side.other], lengths[side.other]
        return Tokens(surplus.shape[2], zero, sequence, offset, origin, extent, zero, surplus)

    def keys_of_any_sequence(self, count: int, filled: int) -> Tokens:
        """The keys as a packed sequence's queries see them, if those count from its first."""
        index = jnp.minimum(jnp.arange(filled, dtype=jnp.int32), count - 1)[None, None]
        zero = per_row(0)
        sequence = jnp.arange(self.sequences, dtype=jnp.int32)[:, None, None]
        return Tokens(count, index, sequence, zero, zero, zero, zero, zero)


def _heads_of(x: Any, axes: str) -> int:
    """How many heads an array with these axes has."""
    names = axes.split()
    return x.shape[names.index("n") - len(names)] if "n" in names else 1


def _of_sequences(x: Numeric, sequence: Numeric) -> Numeric:
    """From [B or 1, sequences or 1], for the tokens of these sequences."""
    if x.shape[1] == 1:
        return x[:, None]
    x = jnp.pad(x, ((0, 0), (0, 1)))  # There may be no sequence.
    return jnp.take_along_axis(x[:, None], sequence, axis=2, mode="clip")


def per_row(x: Numeric) -> Numeric:
    """A static number as [1, 1, 1], or integers with one value per batch row as int32 [B, 1, 1]."""
    x = opaque(as_int32(x)) if isinstance(x, jax.Array) else np.asarray(x, np.int32)
    return x.reshape(-1, 1, 1)


def outside(start: Numeric, stop: Numeric, count: int) -> jax.Array:
    """Which of `count` tokens lie outside [start, stop)."""
    start, stop = (as_int32(x)[..., None] for x in (start, stop))
    index = lax.broadcasted_iota(jnp.int32, (*[1] * (stop.ndim - 1), count), stop.ndim - 1)
    return (index < start.reshape((1,) * (stop.ndim - start.ndim) + start.shape)) | (index >= stop)
