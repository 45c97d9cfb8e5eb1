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

    def positions(self, side: int) -> Numeric:
        """What the rules see, if these are queries (side 0) or keys (1)."""
        among_keys = self.index if side else saturating_add(self.index, self.offset)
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
            _named("", self), mask=_mask_axes(self.mask), boundaries=_named("_", self.boundaries)
        )

    def varies(self) -> tuple[bool, bool]:
        """Whether the mask differs between batch rows, and between heads."""
        functions = [x.fn for x in _masks.atoms(self.mask) if isinstance(x, _masks.FromFunction)]
        has_rows = any(len(x) > 1 for x in jax.tree.leaves(self.mask))
        has_heads = any("n" in axes for axes in jax.tree.leaves(self.axes()))
        by_row, by_head = (any(fn.reads(argument) for fn in functions) for argument in (0, 1))
        return has_rows or by_row, has_heads or by_head

    def reaches(self) -> list[Numeric]:
        """The sides of the mask's windows, and the lengths of its prefixes."""
        parts = _masks.atoms(self.mask)
        return jax.tree.leaves([x for x in parts if isinstance(x, _masks.Window | _masks.Prefix)])

    def has_only_ranges(self) -> bool:
        """Whether each query sees a few ranges of keys, and no key is padding."""
        ranges = _masks.Causal | _masks.Window | _masks.Prefix
        is_plain = self.lengths[1] is None and self.boundaries is None
        return is_plain and all(isinstance(x, ranges) for x in _masks.atoms(self.mask))

    def starts_at_zero(self, side: int) -> bool:
        """Whether the range of every query (side 0) or key (1) is known to start at token 0."""
        kinds = _masks.Prefix if side else _masks.Prefix | _masks.Causal
        return self.boundaries is None and all(
            isinstance(x, kinds) for x in _masks.atoms(self.mask)
        )

    def block_size(self) -> tuple[int, int] | None:
        """The largest blocks that all of the mask's layouts are made of. None if it has none."""
        sizes = [x.block_size for x in _masks.atoms(self.mask) if isinstance(x, _masks.Blocks)]
        heights, widths = ([size[side] for size in sizes] for side in (0, 1))
        return (math.gcd(*heights), math.gcd(*widths)) if sizes else None

    def padding(self, side: int, count: int) -> jax.Array | None:
        """Which queries (side 0) or keys (1) are padding, [..., count]. None if none can be."""
        found = [_padding(self.mask, side)]
        if (length := self.lengths[side]) is not None:
            found.append(_outside(0, length, count))
        if self.boundaries is not None:
            ends = _sorted(self.boundaries[side], count)
            found.append(_outside(ends[..., 0], ends[..., -1], count))
        known = [x for x in found if x is not None]
        return functools.reduce(operator.or_, known) if known else None

    def tokens(self, side: int, counts: tuple[int, int], filled: int) -> Tokens:
        """The queries (side 0) or keys (1) of a call with one batch axis, `filled` of them."""
        count, xp = counts[side], array_module(self.query_offset, self.lengths, self.boundaries)
        index = xp.minimum(xp.arange(filled, dtype=np.int32), count - 1)[None, None]
        offset, key_offset = per_row(self.query_offset), per_row(self.key_offset)
        if self.boundaries is None:
            own, other = (
                per_row(counts[i] if self.lengths[i] is None else self.lengths[i]).clip(
                    0, counts[i]
                )
                for i in (side, 1 - side)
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

        starts, lengths = [at(x, 0) for x in ends], [at(x, 1) - at(x, 0) for x in ends]
        return Tokens(
            count,
            jnp.maximum(opaque(index - starts[side]), 0),
            sequence,
            saturating_add(offset, lengths[1] - lengths[0]),
            starts[1 - side],
            jnp.where(found == sequence, lengths[1 - side], 0),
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


def _padding(mask: Mask, side: int) -> jax.Array | None:
    if isinstance(mask, _masks.Segments):
        return mask._sides[side] < 0
    if not isinstance(mask, _masks.Joined):
        return None
    found = [x for part in mask.parts if (x := _padding(part, side)) is not None]
    if isinstance(mask, _masks.Union):
        return functools.reduce(operator.and_, found) if len(found) == len(mask.parts) else None
    return functools.reduce(operator.or_, found) if found else None


def _named(axes: str, tree: Any) -> Any:
    return jax.tree.map(lambda _: axes, tree)


def _mask_axes(mask: Mask) -> Any:
    match mask:
        case _masks.Joined(parts):
            return type(mask)(tuple(map(_mask_axes, parts)))
        case _masks.Blocks(table) | _masks.Booleans(table):
            return _named("n _ _" if table.shape[-3:-2] not in [(), (1,)] else "_ _ _", mask)
        case _masks.FromFunction(fn):
            return jax.tree.unflatten(jax.tree.structure(mask), fn.axes().captured)
    return _named("_" if isinstance(mask, _masks.Segments) else "", mask)
