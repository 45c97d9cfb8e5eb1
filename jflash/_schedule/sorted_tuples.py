"""Tuples of small integers, sorted so that they can be searched."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._jax.numbers import INT32_MAX, Numeric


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
        wanted = _keys(fields, self.sizes)
        count = self.keys[0].shape[2]
        found = jnp.zeros((1, 1, 1), jnp.int32)
        for bit in reversed(range(count.bit_length())):
            more = found + 2**bit
            keys = [jnp.take_along_axis(x, more - 1, 2, mode="clip") for x in self.keys]
            is_less = keys[-1] < wanted[-1]
            for key, other in zip(keys[-2::-1], wanted[-2::-1], strict=True):
                is_less = (key < other) | (key == other) & is_less
            found = jnp.where(is_less & (more <= count), more, found)
        return found


def _keys(fields: Sequence[Numeric], sizes: tuple[int, ...]) -> list[Numeric]:
    if math.prod(sizes) > INT32_MAX:
        return list(fields)
    return [sum(x * math.prod(sizes[i:]) for i, x in enumerate(fields, 1))]
