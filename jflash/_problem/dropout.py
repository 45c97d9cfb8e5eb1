"""Dropout's random numbers: a function of the key and of (b, n, i, j) alone.

Threefry turns the key and the counter (b, n, position) into two words for each query, and two for
each key. A score's number is the dot product of its query's and its key's words, modulo 2^32. That
costs a kernel two instructions, in any tiling and with either side as its rows.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax.internals import threefry2x32_p
from jflash._jax.numbers import Numeric
from jflash._jax.sharding import vary_alike
from jflash._sizes import Side
from jflash._static import StaticFloat


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Which weights a call drops.

    Attributes:
      rate: The share of weights to drop, between 0 and 1.
      key: A JAX key of either style. After `with_words` it is uint32 [..., words].
      is_broadcast: Whether all batch rows and heads drop alike, as Flax's layers may ask.
    """

    rate: StaticFloat
    key: Any
    is_broadcast: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def gain(self) -> float:
        """What the kept weights are multiplied by."""
        return 1 / (1 - self.rate)

    @property
    def threshold(self) -> int:
        """The least number that keeps a weight."""
        return min(round(self.rate * 2**32), 2**32 - 1)

    def by_shard(self, axes: tuple[Hashable, ...]) -> "Dropout":
        """With other numbers for each shard along these mesh axes: two more words of the key."""
        if not axes:
            return self
        shard = jnp.full(2, lax.axis_index(axes), jnp.uint32)
        return dataclasses.replace(self, key=jnp.append(self.with_words().key, shard))

    def with_words(self) -> "Dropout":
        is_typed = jnp.issubdtype(self.key.dtype, jax.dtypes.prng_key)
        return dataclasses.replace(self, key=jax.random.key_data(self.key)) if is_typed else self

    def words(self, side: Side, b: Numeric, n: Numeric, position: Numeric) -> list[jax.Array]:
        """Those of one side's tokens, as uint32 [B or 1, N, tokens]."""
        key = jnp.pad(self.key, ((0, 0), (0, self.key.shape[1] % 2)))[:, None, None]
        pairs = [(key[..., i], key[..., i + 1]) for i in range(0, key.shape[-1], 2)]
        words = list(pairs[0])
        head = (0 * b, 0 * n) if self.is_broadcast else (b, n)
        for counter in [*pairs[1:], head, (int(side), position)]:
            operands = (jnp.asarray(x).astype(jnp.uint32) for x in (*words, *counter))
            words = threefry2x32_p.bind(*vary_alike(jnp.broadcast_arrays(*operands)))
        # An odd factor in each product makes every row's numbers uniform, and every column's.
        return [x | np.uint32(i == side) for i, x in enumerate(words)]

    def keeps(self, of_queries: list[Any], of_keys: list[Any]) -> jax.Array:
        threshold = np.uint32(self.threshold)
        return of_queries[0] * of_keys[0] + of_queries[1] * of_keys[1] >= threshold
