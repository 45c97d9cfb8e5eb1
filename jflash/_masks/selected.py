"""The mask that lists each query's blocks of keys."""

import dataclasses
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, Numeric, as_int32, ceil_div
from jflash._jax.opaque import opaque
from jflash._masks.blocks import ListedBlocks, check_heads, head_numbers
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip, table_axes, with_axes
from jflash._sizes import Side

#: A longer row of indices is sorted and searched.
MOST_COMPARED = 32


@dataclasses.dataclass(frozen=True, repr=False)
class Selected(ListedBlocks):
    """Query i sees key j if `j // block_size[1]` is among `indices[..., i // block_size[0], :]`.

    Args:
      indices: Integers, [R, count], [N, R, count] or [B, N, R, count]. B may be 1, and N may be K
        or 1. With packed or paged sequences, B counts those. R is the number of blocks in T,
        rounded up. The order does not matter, and a repeat counts once. An index that is negative,
        or past the last block, selects nothing.
      block_size: The queries and the keys in a block, or one int for both.
    """

    indices: jax.Array
    block_size: tuple[int, int]

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(self, indices: _checks.Integers, block_size: _checks.Pair) -> None: ...

    def __post_init__(self) -> None:
        name = "Selected's indices"
        array = _checks.array_of(name, self.indices, "an integer array", jnp.integer)
        if array.ndim < 2:
            raise ValueError(f"{name} must be [..., R, count], got shape {array.shape}")
        if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, np.int32):
            # JAX would drop the upper bits, which could bring an index back into range.
            array = np.where((array < 0) | (array > INT32_MAX), -1, array.astype(np.int32))
        self._with(indices=array, block_size=_checks.pair("Selected's block_size", self.block_size))

    def check(self, scope: Scope) -> None:
        name = f"mask {self}"
        shape = self.indices.shape
        queries = scope.shards * scope.sizes.T
        rows = ceil_div(queries, self.block_size[Side.QUERY])
        if shape[-2] != rows and not scope.is_packed:
            raise ValueError(
                f"{name} is made for another length: {queries} queries need {rows} rows of indices"
            )
        if scope.has_single_queries and shape[-2] == queries != 1 and shape[:-3] in [(), (1,)]:
            raise ValueError(
                f"{name} has a row for each sequence, but each sequence's one query would read row "
                f"0: give indices of shape ({queries}, heads, 1, {shape[-1]})"
            )
        batch = scope.batch if scope.sequences is None else (scope.sequences,)
        check_heads(name, shape, batch, scope.sizes)

    def axes(self) -> Self:
        return with_axes(table_axes(self.indices), self)

    def in_sequences(self) -> "Selected":
        return object.__new__(_SelectedOfSequences)._with(**vars(self))

    def of_sequences(self) -> jax.Array:
        """The indices as int32 [B or 1, sequences or 1, heads, R, count]. No axis is empty."""
        indices = opaque(as_int32(self.indices))
        indices = indices if indices.ndim == 5 else indices[:, None]
        spare = [(0, int(size == 0)) for size in indices.shape]
        return jnp.pad(indices, spare, constant_values=-1)

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        indices = self.of_sequences()
        *outer, _, count = indices.shape
        if count <= MOST_COMPARED:
            is_earlier = np.tri(count, k=-1, dtype=bool)[None, None, None, None]
            is_repeat = ((indices[..., None] == indices[..., None, :]) & is_earlier).any(-1)
        else:
            indices = lax.sort(indices, is_stable=False)
            is_first = lax.broadcasted_iota(jnp.int32, indices.shape, 4) == 0
            is_repeat = (indices == jnp.roll(indices, 1, -1)) & ~is_first
        rows = lax.broadcasted_iota(jnp.int32, indices.shape, 3)
        return rows.reshape(*outer, -1), jnp.where(is_repeat, -1, indices).reshape(*outer, -1)

    def sees(self, strip: Strip) -> jax.Array:
        sequence, _ = strip.sequences()
        row, column = (strip.indices(side, self.grain()[side]) for side in Side)
        return self.shows(sequence, head_numbers(self.indices.shape[-3], strip), row, column)

    def shows(
        self, sequence: Numeric | None, head: Numeric, row: Numeric, column: Numeric
    ) -> jax.Array:
        """Whether this block is selected. The arguments have four axes, and the first is the batch.

        `head` counts along the indices' own axis.
        """
        indices = self.of_sequences()
        *_, R, count = indices.shape
        b = jnp.arange(indices.shape[0], dtype=jnp.int32).reshape(-1, 1, 1, 1)
        own = [jnp.asarray(x) for x in (b, 0 * b if sequence is None else sequence, head, row)]
        if count <= MOST_COMPARED:
            listed = indices.at[*own].get(mode="clip", wrap_negative_indices=False)
            return (listed == column[..., None]).any(-1) & (row < R)
        ascending = lax.sort(indices, is_stable=False)

        def entry(at: jax.Array) -> jax.Array:
            return ascending.at[*own, at].get(mode="clip", wrap_negative_indices=False)

        at = jnp.zeros((1,) * 4, jnp.int32)
        for bit in reversed(range((count - 1).bit_length())):
            at += jnp.where(entry(at + (2**bit - 1)) < column, jnp.int32(2**bit), 0)
        return (entry(at) == column) & (row < R)

    def at_step(self, step: DecodingStep) -> "Selected":
        height, width = self.block_size
        if not step.covers(self.indices, -2, height):
            return self
        return Selected(step.rows(self.indices, 3, -2, height), (1, width))

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> "Selected":
        height, width = self.grain()
        indices = opaque(as_int32(self.indices))
        first = queries.position // height
        rows = lax.dynamic_slice_in_dim(indices, first, queries.size // height, indices.ndim - 2)
        return Selected(jnp.maximum(rows, -1) - keys.position // width, self.block_size)

    def longest_sequence(self) -> tuple[int, int]:
        return min(self._queries(), INT32_MAX), INT32_MAX

    def shapes(self) -> list[tuple[int, ...]]:
        return [(*self.indices.shape[:-2], self._queries(), 1)]

    def _queries(self) -> int:
        return self.indices.shape[-2] * self.block_size[Side.QUERY]


class _SelectedOfSequences(Selected):
    """In a packed call, where the first axis of the user's array counts sequences."""

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, Selected.__name__, 1)

    def axes(self) -> Self:
        return with_axes(f"_ {table_axes(self.indices)}", self)
