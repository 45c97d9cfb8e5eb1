"""Stores a warpgroup's results in global memory, by way of shared memory and TMA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, along_rows, box_of, row_numbers, runs_of
from jflash._jax.numbers import Numeric


class OutCorrection(NamedTuple):
    """Where to store `Result.out_correction`, which is out * factor - round(out).

    Attributes:
      target: An array like the output.
      factor: `RowResults.correction_factor`.
    """

    target: Ref
    factor: jax.Array


def write_out(
    x: jax.Array,
    staging: Tile | None,
    array: Ref,
    batch: Numeric,
    row: Numeric,
    head: Numeric,
    correction: OutCorrection | None = None,
    column: int = 0,
) -> None:
    """Rounds `x` and stores it, through `staging`, as 64 rows of one head of `array`.

    TMA may still be reading `staging` on return. Without one, and into float32, the rows go
    straight from the registers, and may start at a later `column`.
    """

    def stored(part: jax.Array, target: Ref) -> jax.Array:
        if correction is not None and target is not array:
            rounded = ptx.widened(part.astype(array.dtype))
            part = part * along_rows(correction.factor, part) - rounded
        return part.astype(array.dtype)

    targets = [array] if correction is None else [array, correction.target]
    if staging is None or array.dtype == jnp.float32:
        _, length, _, size = array.shape
        rows = row_numbers(row)
        rows = jnp.where(rows < length, rows, -1)
        for start, part in runs_of(x, size - column):
            for target in targets:
                ptx.store_rows(
                    target.at[batch, :, head], rows, column + start, stored(part, target)
                )
        return
    chunks = [(start, target) for start in range(0, x.shape[1], CHUNK) for target in targets]
    for first in range(0, len(chunks), staging.chunks):
        staged = list(enumerate(chunks[first : first + staging.chunks]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for c, (start, target) in staged:
            part = x[:, start : min(start + CHUNK, x.shape[1])]
            ptx.store_matrix(staging, stored(part, target), first_chunk=c)
        plgpu.commit_smem()
        for c, (start, target) in staged:
            box = box_of(target, batch, pl.ds(row, 64), head, start)
            plgpu.copy_smem_to_gmem(staging.ref.at[c], box)
