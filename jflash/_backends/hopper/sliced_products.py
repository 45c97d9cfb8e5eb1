"""Products with a tile that passes in slices. Each slice is released as soon as it has served."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jflash._backends.hopper import wgmma
from jflash._backends.mosaic.pipeline import Slice
from jflash._backends.mosaic.tile import CHUNK, Tile, side_by_side


def start_scores(
    rows: Tile,
    slices: Sequence[Slice],
    kept: int = 0,
    after_slice: Callable[[int], None] = lambda _: None,
    held: Sequence[jax.Array] = (),
) -> wgmma.InFlight:
    """Starts `rows @ tile.T`, slice by slice. Products that were started before it end meanwhile.

    Args:
      rows: As wide as the tile.
      slices: The last is still in use on return.
      kept: So many of the first slices are not released, as they serve again.
      after_slice: It is called with each slice's number, when nothing but its product runs.
      held: The first slices of `rows`, if the registers have them.
    """
    product = None
    for i, part in enumerate(slices):
        part.wait()
        left = held[i] if i < len(held) else rows.part(part.column // CHUNK, part.columns)
        product = wgmma.wait_for_earlier(wgmma.start(left, part.tile.T, into=product))
        if i > kept:
            slices[i - 1].release()
        after_slice(i)
    assert product is not None
    return product


class Additions(NamedTuple):
    """`into + weights @ tile` in some slices, while the tensor cores are at it."""

    slices: Sequence[Slice]
    products: list[wgmma.InFlight]

    @classmethod
    def start(cls, weights: jax.Array, slices: Sequence[Slice], into: jax.Array) -> "Additions":
        """The slices have arrived. `into` begins with their columns."""
        products = []
        for part in slices:
            first = part.column - slices[0].column
            products.append(wgmma.start(weights, part.tile, into[:, first : first + part.columns]))
        return cls(slices, products)

    def wait(self, pending: int = 0) -> jax.Array:
        """While `pending` later products run on."""
        parts = []
        for i, (part, product) in enumerate(zip(self.slices, self.products, strict=True)):
            parts.append(wgmma.wait(product, pending + len(self.products) - 1 - i))
            part.release()
        return side_by_side(parts)
