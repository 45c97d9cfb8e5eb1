"""Overwrites some tokens with NaN, in place. A block serves 64, and as a rule finds none to do."""

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Device
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import launch_grid
from jflash._backends.mosaic.tile import MMA, PER_ROW, Ref, along_rows
from jflash._jax.numbers import round_up


def spoil(x: jax.Array, flags: jax.Array, _: Device) -> jax.Array:
    """`x` is [tokens, columns], with a multiple of 8 columns. `flags` has one for each token."""
    tokens, columns = x.shape
    numbers = jnp.arange(round_up(tokens, 64), dtype=jnp.int32)
    # `ptx.store_rows` drops the rows of -1.
    rows = jnp.where(jnp.pad(flags, (0, len(numbers) - tokens)), numbers, -1).reshape(-1, 64)

    def one_block(index: list[jax.Array], rows: Ref, _: None, __: None, target: Ref) -> None:
        own = plgpu.load(rows.at[index[0]], layout=PER_ROW, optimized=False)
        nan = plgpu.layout_cast(jnp.full((64, 8), jnp.nan, jnp.float32), MMA).astype(x.dtype)

        def fill_strip(strip: jax.Array, _: None) -> None:
            ptx.store_rows(target, own, 8 * strip, nan)

        @pl.when(ptx.any_in_warp(along_rows(own, nan) >= 0))
        def fill() -> None:
            lax.fori_loop(0, columns // 8, fill_strip, None)

    return launch_grid(
        "jflash_spoil", one_block, (len(rows),), inputs=rows, outputs=None, shared=None, updated=x
    )[1]
