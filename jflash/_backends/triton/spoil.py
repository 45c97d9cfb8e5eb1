"""Overwrites some tokens with NaN, in place. A block serves 64, and as a rule finds none to do."""

import types

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.gpu.backend import shapes_of
from jflash._backends.triton.launch import call
from jflash._jax.numbers import round_up

_ROWS = tl.constexpr(64)
_CONFIG = types.SimpleNamespace(warps=1, stages=1)


def spoil(x: jax.Array, flags: jax.Array, device: Device) -> jax.Array:
    """`x` is [tokens, columns], with a multiple of 8 columns. `flags` has one for each token."""
    tokens, columns = x.shape
    flags = jnp.pad(flags, (0, round_up(tokens, _ROWS.value) - tokens)).astype(jnp.int32)
    how = len(flags) // _ROWS.value, _CONFIG, device
    return call(jflash_spoil, [x, flags], [shapes_of(x)], *how, in_place=True, columns=columns)[0]


@triton.jit
def jflash_spoil(_: tl.tensor, flags: tl.tensor, x: tl.tensor, columns: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    own = tl.load(flags + rows)
    if tl.max(own, 0) != 0:
        nan = tl.full((_ROWS, 8), float("nan"), tl.float32).to(x.dtype.element_ty)
        for first in range(0, columns, 8):
            places = rows[:, None] * columns + first + tl.arange(0, 8)[None, :]
            tl.store(x + places, nan, mask=own[:, None] != 0)
