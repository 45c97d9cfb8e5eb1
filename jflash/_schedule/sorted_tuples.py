"""Tuples of small integers, sorted so that they can be searched."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax.numbers import INT32_MAX, Numeric, ceil_div

#: On a GPU each round of a search is a launch, so it compares with up to 2**7 tuples, not with one.
_BITS_A_ROUND = 7


class SortedTuples(NamedTuple):
    """For each batch row and head. Every array is [B or 1, heads or 1, _].

    Attributes:
      keys: One for each field, or one for all if int32 holds them, which sorts far faster.
      sizes: Each field lies in [0, size).
    """

    keys: list[jax.Array]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, fields: Sequence[Numeric], sizes: tuple[int, ...]) -> "SortedTuples":
        keys = jnp.broadcast_arrays(*_keys(fields, sizes))
        return cls(list(lax.sort(keys, is_stable=False, num_keys=len(keys))), sizes)

    def fields(self) -> list[jax.Array]:
        if len(self.keys) == len(self.sizes):
            return self.keys
        places = enumerate(self.sizes, 1)
        return [self.keys[0] // math.prod(self.sizes[i:]) % size for i, size in places]

    def count_below(self, *fields: Numeric) -> jax.Array:
        """How many tuples come before each of these, whose fields lie in the same ranges."""
        wanted = [x[..., None] for x in _keys(fields, self.sizes)]
        count = self.keys[0].shape[2]
        rounds = max(ceil_div(count.bit_length(), _BITS_A_ROUND), 1)
        bits = ceil_div(count.bit_length(), rounds)
        steps = np.arange(1, 2**bits, dtype=np.int32)[None, None, None]
        found = jnp.zeros((1, 1, 1), jnp.int32)
        for stride in (2 ** (bits * i) for i in reversed(range(rounds))):
            ahead = jnp.minimum(steps, count // stride + 1) * stride
            *keys, last = _at(self.keys, found[..., None] + ahead - 1)
            is_less = last < wanted[-1]
            for key, other in zip(keys[::-1], wanted[-2::-1], strict=True):
                is_less = (key < other) | (key == other) & is_less
            is_less &= found[..., None] + ahead <= count
            found += stride * is_less.sum(-1, dtype=jnp.int32)
        return found

    def first_from(self, *fields: Numeric) -> tuple[jax.Array, list[jax.Array]]:
        """The place and the fields of the first tuple that is not before each, or of the last."""
        place = self.count_below(*fields)
        return place, self._replace(keys=_at(self.keys, place)).fields()


def _at(keys: list[jax.Array], place: jax.Array) -> list[jax.Array]:
    """For places [B, heads, ...]."""
    flat = place.reshape(*place.shape[:2], -1)
    found = (jnp.take_along_axis(x, flat, 2, mode="clip") for x in keys)
    return [x.reshape(*x.shape[:2], *place.shape[2:]) for x in found]


def _keys(fields: Sequence[Numeric], sizes: tuple[int, ...]) -> list[Numeric]:
    if math.prod(sizes) > INT32_MAX:
        return list(fields)
    return [sum(x * math.prod(sizes[i:]) for i, x in enumerate(fields, 1))]
