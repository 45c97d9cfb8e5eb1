"""The mask of a block-sparse matrix's stored blocks."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from jflash._masks.blocks import ListedBlocks


@dataclasses.dataclass(frozen=True, repr=False)
class StoredBlocks(ListedBlocks):
    """For `jflash.sparse`, where it is a call's only mask. No two entries name the same block.

    Attributes:
      rows, columns: Each entry's block, as int32 [..., N or 1, entries]. One outside the grid is
        spare.
      block_size: The queries and the keys in a block.
      elements: Which scores of each block are visible, [..., N or 1, entries, height, width], or
        None if all are.
    """

    rows: jax.Array
    columns: jax.Array
    block_size: tuple[int, int]
    elements: jax.Array | None = None

    lies_in_order = False

    def axes(self) -> Self:
        def named(x: jax.Array, rank: int) -> str:
            return ("n" if x.shape[-1 - rank] > 1 else "_") + " _" * rank

        return object.__new__(type(self))._with(
            rows=named(self.rows, 1),
            columns=named(self.columns, 1),
            block_size=self.block_size,
            elements=None if self.elements is None else named(self.elements, 3),
        )

    def pairs(self) -> tuple[jax.Array, jax.Array]:
        rows, columns = jnp.broadcast_arrays(self.rows, self.columns)
        return rows[:, None], columns[:, None]

    def within_blocks(self) -> jax.Array | None:
        return self.elements
