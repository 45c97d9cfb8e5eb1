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
from jflash._jax.numbers import Numeric, array_module, as_int32, is_symbolic, saturating_add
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
    """

    count: int
    index: Numeric
    sequence: Numeric | None
    offset: Numeric
    origin: Numeric
    extent: Numeric
    key_offset: Numeric

    def positions(self, side: Side) -> Numeric:
        """The i or j that masks and terms see, if these are the tokens of that side."""
        among_keys = self.index if side == Side.KEY else saturating_add(self.index, self.offset)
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
        is one sequence.
      key_offset: The position of key 0, where the keys are a part of their sequence.
    """

    mask: Mask
    query_offset: Numeric
    lengths: tuple[Numeric | None, Numeric | None] = (None, None)
    boundaries: tuple[Numeric, Numeric] | None = None
    key_offset: Numeric = _ZERO

    def axes(self) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch."""
        return dataclasses.replace(
            with_axes("", self), mask=self.mask.axes(), boundaries=with_axes("_", self.boundaries)
        )

    def varies(self) -> tuple[bool, bool]:
        """Whether the mask differs between batch rows, and between heads."""
        functions = [fn for part in _masks.atoms(self.mask) if (fn := part.function())]
        has_rows = any(len(x) > 1 for x in jax.tree.leaves(self.mask))
        has_heads = any("n" in axes for axes in jax.tree.leaves(self.axes()))
        by_row, by_head = (any(fn.reads(argument) for fn in functions) for argument in (ROW, HEAD))
        return has_rows or by_row, has_heads or by_head

    def counts(self) -> list[Numeric]:
        """The mask's numbers of tokens, such as a window's sides."""
        return [x for part in _masks.atoms(self.mask) for x in part.counts()]

    def has_only_ranges(self) -> bool:
        """Whether each query sees a few ranges of keys, and no key is padding."""
        is_plain = self.lengths[Side.KEY] is None and self.boundaries is None
        return is_plain and all(part.is_range for part in _masks.atoms(self.mask))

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
            found.append(_outside(0, length, count))
        if self.boundaries is not None:
            ends = _sorted(self.boundaries[side], count)
            found.append(_outside(ends[..., 0], ends[..., -1], count))
        known = [x for x in found if x is not None]
        return functools.reduce(operator.or_, known) if known else None

    def tokens(self, side: Side, counts: tuple[int, int], filled: int) -> Tokens:
        """One side of a call with one batch axis, with its arrays filled up to `filled` tokens."""
        count = counts[side]
        xp = array_module(self.query_offset, self.lengths, self.boundaries)
        index = xp.minimum(xp.arange(filled, dtype=np.int32), count - 1)[None, None]
        offset = per_row(self.query_offset)
        key_offset = per_row(self.key_offset)
        if self.boundaries is None:
            own, other = (
                per_row(counts[i] if self.lengths[i] is None else self.lengths[i]).clip(
                    0, counts[i]
                )
                for i in (side, side.other)
            )
            extent = xp.where(index < own, other, 0)
            return Tokens(count, index, None, offset, per_row(0), extent, key_offset)

        ends = [_sorted(x, size)[:, None] for x, size in zip(self.boundaries, counts, strict=True)]
        sequences = ends[side].shape[-1] - 1
        if is_symbolic(sequences) or sequences < 64:
            found = (ends[side][..., None] <= index[..., None, :]).sum(-2, dtype=jnp.int32) - 1
        else:
            search = functools.partial(
                jnp.searchsorted, v=index[0, 0], side="right", method="scan_unrolled"
            )
            found = jax.vmap(search)(ends[side][:, 0])[:, None] - 1
        sequence = found.clip(0, internals.max_dim(sequences - 1, 0))

        def at(x: jax.Array, step: int) -> jax.Array:
            return jnp.take_along_axis(x, sequence + step, axis=2, mode="clip")

        starts = [at(x, 0) for x in ends]
        lengths = [at(x, 1) - at(x, 0) for x in ends]
        return Tokens(
            count,
            jnp.maximum(opaque(index - starts[side]), 0),
            sequence,
            saturating_add(offset, lengths[Side.KEY] - lengths[Side.QUERY]),
            starts[side.other],
            jnp.where(found == sequence, lengths[side.other], 0),
            key_offset,
        )


def per_row(x: Numeric) -> Numeric:
    """A static number as [1, 1, 1], or integers with one value per batch row as int32 [B, 1, 1]."""
    x = opaque(as_int32(x)) if isinstance(x, jax.Array) else np.asarray(x, np.int32)
    return x.reshape(-1, 1, 1)


def _sorted(boundaries: Numeric, count: int) -> jax.Array:
    """Traced boundaries cannot be checked, so they are forced into order and into the array."""
    clipped = opaque(as_int32(boundaries)).clip(0, count)
    return lax.cummax(clipped, clipped.ndim - 1)


def _outside(start: Numeric, stop: Numeric, count: int) -> jax.Array:
    """Which of `count` tokens lie outside [start, stop)."""
    start, stop = (as_int32(x)[..., None] for x in (start, stop))
    index = lax.broadcasted_iota(jnp.int32, (*[1] * (stop.ndim - 1), count), stop.ndim - 1)
    return (index < start.reshape((1,) * (stop.ndim - start.ndim) + start.shape)) | (index >= stop)
