"""The warpgroup that stands between the producer and the consumers if keys have 8 bits.

Tensor cores take no operands of mixed widths. So the producer loads the stored tiles into pipelines
of their own, and the converter fills the consumers' pipelines from those. It zeroes the idle tokens
too, whose scales may be NaN. It follows the producer's steps.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import ptx, tile_scheduler
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.slices import SlicedPipeline
from jflash._backends.mosaic.tensor import Tensor, TensorTile, scales_of_rows
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric

#: So many slices share a fence. One for each makes a latent 10% slower.
_SLICES_AT_ONCE = 2


class Conversion(NamedTuple):
    """That of the keys, or of the values.

    Attributes:
      tensor: What is stored.
      scale: As `scales_of_rows` takes it, or None.
      loaded, converted: The pipelines before and after the converter.
    """

    tensor: Tensor
    scale: Ref | None
    loaded: SlicedPipeline
    converted: SlicedPipeline


class _Row(NamedTuple):
    """What each thread must know of its row of a tile."""

    scale: jax.Array | None
    is_used: jax.Array


#: The next step, and the row of the values that it converts.
_State: TypeAlias = tuple[Numeric, _Row | None]


@dataclasses.dataclass(frozen=True)
class Converter:
    """One warpgroup, for the keys, the values or both.

    `key_tile(work, j)` is what the producer loads at step j of a work tile. `values_lag` is as in
    `ForwardProducer`.
    """

    keys: Conversion | None
    values: Conversion | None
    work_tiles: Pipeline
    key_tile: Callable[[WorkTile, Numeric], TensorTile]
    values_lag: bool

    def run(self, _: jax.Array) -> None:
        """Scales are asked for one step before they are needed, which hides their latency."""
        both = self.keys, self.values
        open_all(*(part for each in both if each for part in each.loaded.parts))

        def one_work_tile(_: jax.Array, work: WorkTile, state: _State) -> _State:
            first, of_values = state
            last = lax.max(work.walk.count - 1, np.int32(0))

            def row_at(conversion: Conversion | None, j: Numeric) -> _Row | None:
                return conversion and _row(conversion, self.key_tile(work, j))

            def step(j: jax.Array, rows: tuple[_Row | None, ...]) -> tuple[_Row | None, ...]:
                ahead = lax.min(j + 1, last)
                later = (
                    row_at(self.keys, ahead),
                    row_at(self.values, j if self.values_lag else ahead),
                )
                for conversion, row in zip(both, rows, strict=True):
                    if conversion and row:
                        _convert(conversion, first + j, row)
                return later

            zero = np.int32(0)
            rows = (
                row_at(self.keys, zero),
                of_values if self.values_lag else row_at(self.values, zero),
            )
            steps = last + 1 if self.values_lag else work.walk.count
            return first + work.walk.count, lax.fori_loop(0, steps, step, rows)[1]

        start = np.int32(0), self.values and _unused_row(self.values)
        tile_scheduler.follow(self.work_tiles, one_work_tile, start)


def _unused_row(conversion: Conversion) -> _Row:
    thread = ptx.thread()
    scale = None if conversion.scale is None else jnp.zeros_like(thread, jnp.float32)
    return _Row(scale, thread < 0)


def _row(conversion: Conversion, index: TensorTile) -> _Row:
    rows = conversion.loaded.slices(0)[0].rows
    row = ptx.thread() & (rows - 1)
    if conversion.scale is None:
        return _Row(None, conversion.tensor.stored_row(index, rows, row).is_used)
    return _Row(*scales_of_rows(conversion.tensor, conversion.scale, index, rows, row))


def _convert(conversion: Conversion, n: jax.Array, row: _Row) -> None:
    _, _, loaded, converted = conversion
    pairs = list(zip(loaded.slices(n), converted.slices(n), strict=True))
    for first in range(0, len(pairs), _SLICES_AT_ONCE):
        some = pairs[first : first + _SLICES_AT_ONCE]
        for source, target in some:
            source.wait()
            target.pipeline.acquire(n)
        for source, target in some:
            ptx.dequantise(target.tile, source.tile, *row)
        ptx.fence()  # The tensor cores will read one tile, and TMA will overwrite the other.
        for source, target in some:
            target.pipeline.publish(n)
            source.release()
