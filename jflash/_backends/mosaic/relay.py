"""Passes a matrix from one warpgroup's registers to another's, with some values for each row."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.tile import PER_ROW, Ref, Tile


class Relay(NamedTuple):
    """It holds one message. The receiver calls `open` first, and `release` after each."""

    pipeline: Pipeline
    per_row: Ref

    @classmethod
    def of(cls, columns: int, dtype: DTypeLike, values_a_row: int = 0) -> "Relay":
        """What `launch` is to allocate."""
        data = Tile.buffer(1, 64, columns, dtype)
        per_row = plgpu.SMEM((values_a_row, 64), jnp.float32) if values_a_row else None
        return cls(Pipeline.of(data, 1, arrivals=1, readers=1, columns=columns), per_row)

    def open(self) -> None:
        self.pipeline.open()

    def send(self, matrix: jax.Array | None, per_row: Sequence[jax.Array] = ()) -> None:
        self.pipeline.acquire(0)
        if matrix is not None:
            ptx.store_matrix(self.pipeline[0], matrix)
        for i, x in enumerate(per_row):
            self.per_row[i] = x
        self.pipeline.publish(0)

    def wait(self) -> None:
        self.pipeline.wait(0)

    def matrix(self) -> jax.Array:
        return ptx.load_matrix(self.pipeline[0])

    def row_values(self, i: int) -> jax.Array:
        return plgpu.load(self.per_row.at[i], layout=PER_ROW)

    def release(self) -> None:
        self.pipeline.release(0)
