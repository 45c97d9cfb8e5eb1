"""The block-sparse mask."""

import dataclasses
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, ceil_div
from jflash._jax.opaque import opaque
from jflash._masks.base import Mask
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip, table_axes, with_axes
from jflash._sizes import Side, Sizes


class Blockwise(Mask):
    """It shows or hides whole blocks. It counts queries in the call, whatever their positions."""

    block_size: tuple[int, int]

    def reads_position(self) -> bool:
        return False

    def check_ring(self, chunk: tuple[int, int]) -> None:
        if any(count % size for count, size in zip(chunk, self.block_size, strict=True)):
            raise ValueError(
                f"the block size of mask {self} must divide the runs of queries and keys that "
                f"a device holds, {chunk}"
            )

    def grain(self) -> tuple[int, int]:
        """As plain ints. Beside an array, a `StaticInt` would count as int64."""
        height, width = map(int, self.block_size)
        return height, width


class ListedBlocks(Blockwise):
    """It lists the blocks that it shows, so its schedule needs no value for every block."""

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        """The block of queries and of keys in each entry, as int32 [B, sequences, heads, entries].

        The first three axes may have size 1. No block comes twice, but some may lie off the grid.
        """
        raise NotImplementedError

    def within_blocks(self) -> jax.Array | None:
        """Which scores each entry shows, [B, heads, entries, height, width]. None if all."""
        return None


@dataclasses.dataclass(frozen=True, repr=False)
class Blocks(Blockwise):
    """Query i sees key j if `layout[..., i // block_size[0], j // block_size[1]]` is set.

    Args:
      layout: Booleans, or integers that are not negative: [R, C], [N, R, C] or [B, N, R, C]. B
        may be 1, and N may be K or 1. R and C are the numbers of blocks in T and S, rounded up.
      block_size: The queries and the keys in a block, or one int for both.
    """

    layout: jax.Array
    block_size: tuple[int, int]

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(self, layout: _checks.Integers, block_size: _checks.Pair) -> None: ...

    def __post_init__(self) -> None:
        name = "Blocks' layout"
        array = _checks.array_of(
            name, self.layout, "a boolean or integer array", jnp.bool_, jnp.integer
        )
        if array.ndim < 2:
            raise ValueError(f"{name} must be [..., R, C], got shape {array.shape}")
        _checks.check_not_additive(name, array)
        self._with(
            layout=array != 0 if isinstance(array, np.ndarray) else array,
            block_size=_checks.pair("Blocks' block_size", self.block_size),
        )

    def check(self, scope: Scope) -> None:
        name = f"mask {self}"
        shape = self.layout.shape
        _checks.check_not_additive(f"the layout of {name}", self.layout)
        queries, keys = (scope.shards * count for count in scope.sizes.lengths)
        blocks = tuple(map(ceil_div, (queries, keys), self.block_size))
        if shape[-2:] != blocks and not scope.is_packed:
            raise ValueError(
                f"{name} is made for another length: {queries} queries and {keys} keys "
                f"need a layout that ends in {blocks}"
            )
        check_heads(name, shape, scope.batch, scope.sizes)

    def axes(self) -> Self:
        return with_axes(table_axes(self.layout), self)

    def sees(self, strip: Strip) -> jax.Array:
        # One more row and column, both empty, stand for whatever lies beyond the layout.
        layout = jnp.pad(self.layout.astype(bool), ((0, 0), (0, 0), (0, 1), (0, 1)))
        row, column = (strip.indices(side, self.grain()[side]) for side in Side)
        b = jnp.arange(layout.shape[0], dtype=jnp.int32).reshape(-1, 1, 1, 1)
        return layout.at[b, head_numbers(layout.shape[1], strip), row, column].get(mode="clip")

    def at_step(self, step: DecodingStep) -> "Blocks":
        height, width = self.block_size
        if not step.covers(self.layout, -2, height):
            return self
        return Blocks(step.rows(self.layout, 3, -2, height), (1, width))

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> "Blocks":
        layout = self.layout
        for chunk, size, axis in zip((queries, keys), self.block_size, (-2, -1), strict=True):
            first = chunk.position // size
            layout = lax.dynamic_slice_in_dim(layout, first, chunk.size // size, layout.ndim + axis)
        return Blocks(layout, self.block_size)

    def wrong_rows(self) -> jax.Array | None:
        layout = self.layout
        if not _checks.is_unchecked(layout) or layout.dtype.kind != "i":
            return None
        return (opaque(layout) < 0).any(range(layout.ndim)[-3:])

    def longest_sequence(self) -> tuple[int, int]:
        queries, keys = (min(count, INT32_MAX) for count in self._covered())
        return queries, keys

    def shapes(self) -> list[tuple[int, ...]]:
        return [(*self.layout.shape[:-2], *self._covered())]

    def _covered(self) -> list[int]:
        return np.multiply(self.layout.shape[-2:], self.block_size).tolist()


def check_heads(name: str, shape: tuple[int, ...], batch: tuple[int, ...], sizes: Sizes) -> None:
    """For an array [..., heads, _, _], which may have one entry for each key/value head."""
    heads = shape[-3] if len(shape) > 2 else 1
    if heads not in (1, sizes.K, sizes.N):
        raise ValueError(
            f"{name} must broadcast to {sizes.N} heads, or have {sizes.K} key/value heads, "
            f"got shape {shape}"
        )
    _checks.check_broadcasts(name, shape, batch, (heads, *shape[-2:]))


def head_numbers(heads: int, strip: Strip) -> jax.Array:
    """For each of a strip's heads, its place among this many, [1, N or 1, 1, 1]."""
    N = strip.coordinates(by_row=False, by_head=True)[1].shape[1] if heads > 1 else 1
    return jnp.arange(N, dtype=jnp.int32).reshape(1, N, 1, 1) // (N // heads)
