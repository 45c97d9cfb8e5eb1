"""Which tokens get NaN, because of traced integers that would be refused if they were known.

The kernels still run on those integers, forced into range. Their results are then overwritten.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _masks
from jflash._checks import is_unchecked
from jflash._jax.debugging import unchecked
from jflash._jax.numbers import INT32_MAX, INT32_MIN, Numeric, as_int32, count_at_most, is_symbolic
from jflash._jax.opaque import opaque
from jflash._problem.visibility import Visibility
from jflash._sizes import Side


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spoiled:
    """Booleans: [..., T or 1] for the queries, and [..., S or 1] for the keys."""

    queries: Any
    keys: Any

    @classmethod
    def rows(cls, flags: jax.Array) -> "Spoiled":
        """All tokens of the batch rows whose flag is set."""
        return cls(flags[..., None], flags[..., None])

    def axes(self) -> "Spoiled":
        """This pytree with each array replaced by the names of its axes after the batch."""
        return Spoiled("_", "_")


def union(*parts: Spoiled | None) -> Spoiled | None:
    def either(*flags: jax.Array) -> jax.Array:
        return functools.reduce(jnp.logical_or, jnp.broadcast_arrays(*flags))

    present = [x for x in parts if x is not None]
    return jax.tree.map(either, *present) if present else None


def with_nan(x: jax.Array, flags: jax.Array) -> jax.Array:
    """`flags` broadcast against `x`'s first axes. It is a product, so derivatives are NaN too."""
    with unchecked():
        factor = jnp.where(flags, np.array(np.nan, x.dtype), np.array(1, x.dtype))
    return x * jnp.expand_dims(factor, range(factor.ndim, x.ndim))


def find(
    visibility: Visibility, first_ids: tuple[Numeric, Numeric], counts: tuple[int, int]
) -> Spoiled | None:
    """For this many queries and keys. None if all values are known, and so were checked."""
    found = [
        Spoiled.rows(flags)
        for x, least, most in _ranges(visibility, first_ids, counts)
        if is_unchecked(x)
        for flags in _outside(x, least, most)
    ]
    wrong_rows = (part.wrong_rows() for part in _masks.atoms(visibility.mask))
    found += [Spoiled.rows(flags) for flags in wrong_rows if flags is not None]
    if visibility.boundaries is not None and any(map(is_unchecked, visibility.boundaries)):
        found.append(_of_packed(visibility, counts))
    wrong_sequences = [part.wrong_sequences() for part in _masks.atoms(visibility.mask)]
    if is_unchecked(lengths := visibility.paged_lengths):
        capacity = INT32_MAX if is_symbolic(counts[Side.KEY]) else counts[Side.KEY]
        most = min(visibility.mask.longest_sequence()[Side.KEY], capacity)
        wrong_sequences += _outside(lengths, 0, most)
    found += [of_sequences(x, visibility, counts) for x in wrong_sequences if x is not None]
    return union(*found)


def of_sequences(flags: jax.Array, visibility: Visibility, counts: tuple[int, int]) -> Spoiled:
    """The tokens of the packed sequences whose flag is set. It takes no batch axis, or one."""
    assert visibility.boundaries is not None
    flags = jnp.broadcast_to(flags, (*flags.shape[:-1], visibility.sequences))

    def tokens(side: Side) -> jax.Array:
        assert visibility.boundaries is not None
        if visibility.boundaries[side] is None:
            return flags if side == Side.QUERY else jnp.zeros((*flags.shape[:-1], 1), bool)
        ends = jnp.atleast_2d(visibility.sorted_boundaries(side, counts[side]))
        run = count_at_most(ends, jnp.arange(counts[side], dtype=jnp.int32))
        fenced = jnp.pad(jnp.atleast_2d(flags), ((0, 0), (1, 1)))
        found = jnp.take_along_axis(fenced, run, axis=1, mode="clip")
        return found.reshape(*flags.shape[:-1], counts[side])

    return Spoiled(*map(tokens, Side))


def _ranges(
    visibility: Visibility, first_ids: tuple[Numeric, Numeric], counts: tuple[int, int]
) -> Iterator[tuple[Any, int, int]]:
    """Each integer argument, with its least and its greatest value."""
    yield visibility.query_offset, INT32_MIN, INT32_MAX
    for length, count in zip(visibility.lengths, counts, strict=True):
        yield length, 0, INT32_MAX if is_symbolic(count) else count
    for x in jax.tree.leaves((visibility.counts(), first_ids)):
        yield x, 0, INT32_MAX


def _outside(x: jax.Array, least: int, most: int) -> Iterator[jax.Array]:
    """A comparison for each end of the range that the dtype can pass."""
    limits = jnp.iinfo(x.dtype)
    if limits.min < least:
        yield opaque(x) < least
    if limits.max > most:
        yield opaque(x) > most


def _of_packed(visibility: Visibility, counts: tuple[int, int]) -> Spoiled:
    """The tokens before the first boundary, and from the first unsound sequence to the last."""
    assert visibility.boundaries is not None
    sides = [opaque(as_int32(x)) for x in visibility.boundaries if x is not None]
    of_queries, of_keys = sides[0], sides[-1]
    is_suspect = functools.reduce(jnp.logical_or, map(_suspect, sides, counts))
    # Sequence b lies between the boundaries b and b + 1. The padding counts as one more.
    is_unsound = is_suspect | jnp.append(is_suspect[1:], False)
    is_unsound |= (jnp.arange(is_suspect.size) == 0) & ((of_queries[0] == 0) != (of_keys[0] == 0))
    for starts, longest in zip(sides, visibility.mask.longest_sequence(), strict=False):
        if longest < INT32_MAX:
            is_unsound |= jnp.append(opaque(starts[1:] - starts[:-1]) > longest, False)

    def tokens(starts: jax.Array, count: int) -> jax.Array:
        stops = jnp.append(starts[1:], np.int32(INT32_MAX))
        index = jnp.arange(count, dtype="int32")
        first = starts.min(where=is_unsound, initial=INT32_MAX)
        last = stops.max(where=is_unsound, initial=0)
        return (index < starts[0]) | ((first <= index) & (index < last))

    queries, *keys = map(tokens, sides, counts)
    return Spoiled(queries, keys[0] if keys else jnp.zeros(1, bool))


def _suspect(boundaries: jax.Array, count: int) -> jax.Array:
    """Those outside the array, and those within the stretch over which some fall."""
    before = boundaries[:-1]
    after = boundaries[1:]
    bottom = after.min(where=after < before, initial=INT32_MAX)
    top = before.max(where=after < before, initial=INT32_MIN)
    return (boundaries < 0) | (boundaries > count) | ((bottom <= boundaries) & (boundaries <= top))
