"""Stores a warpgroup's results in global memory, by way of shared memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, along_rows, box_of, row_numbers


def write_out(
    x: jax.Array,
    staging: Tile,
    array: Ref,
    batch: Any,
    row: Any,
    head: Any,
    out_correction: tuple[Ref, jax.Array] | None = None,
    column: Any = 0,
) -> None:
    """Rounds `x` and stores it, through `staging`, as 64 rows of one head of `array`.

    `out_correction` is a second array and a correction for each row.
    It gets `x * correction - rounded`.
    An array of float32 takes whole rows, straight from the registers.
    """
    if array.dtype == jnp.float32:
        (_, length, _, size), rows = array.shape, row_numbers(row)
        rows = jnp.where(rows < length, rows, -1)
        ptx.store_rows(array.at[batch, :, head], rows, column, x[:, :size])
        return
    targets = [array] if out_correction is None else [array, out_correction[0]]
    pieces = [(start, target) for start in range(0, x.shape[1], CHUNK) for target in targets]
    for first in range(0, len(pieces), staging.chunks):
        staged = list(enumerate(pieces[first : first + staging.chunks]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for c, (start, target) in staged:
            part = x[:, start : min(start + CHUNK, x.shape[1])]
            if out_correction is not None and target is not array:
                rounded = ptx.widened(part.astype(array.dtype))
                part = part * along_rows(out_correction[1], part) - rounded
            ptx.store_matrix(staging, part.astype(array.dtype), first_chunk=c)
        plgpu.commit_smem()
        for c, (start, target) in staged:
            box = box_of(target, batch, pl.ds(row, 64), head, column + start)
            plgpu.copy_smem_to_gmem(staging.ref.at[c], box)
