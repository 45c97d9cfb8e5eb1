"""Overwrites some tokens with NaN, in place. A block serves 64, and as a rule finds none to do."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.gpu.backend import shapes_of
from jflash._backends.triton.launch import call
from jflash._backends.triton.tuning import TritonConfig
from jflash._jax.numbers import round_up

_ROWS = tl.constexpr(64)
_COLUMNS = tl.constexpr(8)
_CONFIG = TritonConfig(_ROWS.value, _COLUMNS.value, warps=1, stages=1)


def spoil(x: jax.Array, flags: jax.Array, device: Device) -> jax.Array:
    """`x` is [tokens, columns], with a multiple of 8 columns. `flags` has one for each token."""
    tokens, columns = x.shape
    flags = jnp.pad(flags, (0, round_up(tokens, _ROWS.value) - tokens)).astype(jnp.int32)
    programs = len(flags) // _ROWS.value
    (spoiled,) = call(
        jflash_spoil,
        [x, flags],
        [shapes_of(x)],
        programs,
        _CONFIG,
        device,
        in_place=1,
        columns=columns,
    )
    return spoiled


@triton.jit
def jflash_spoil(_: tl.tensor, flags: tl.tensor, x: tl.tensor, columns: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    own = tl.load(flags + rows)
    if tl.max(own, 0) != 0:
        nan = tl.full((_ROWS, _COLUMNS), float("nan"), tl.float32).to(x.dtype.element_ty)
        for first in range(0, columns, _COLUMNS):
            places = rows[:, None] * columns + first + tl.arange(0, _COLUMNS)[None, :]
            tl.store(x + places, nan, mask=own[:, None] != 0)
