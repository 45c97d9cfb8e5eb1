"""A call's keys and values: where they are stored, and what their numbers stand for."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash._sizes import Shaped, Sizes

#: Keys and values in these dtypes stand for themselves times a scale.
QUANTISED = tuple(map(jnp.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8)))
#: A pool, and a row of a page table, must have fewer slots than this.
TOO_MANY_SLOTS = 2**30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValues:
    """The keys and values of one call.

    Attributes:
      key: [..., S, K, H], or with a table a pool of pages, [..., pages, page size, K, H].
      value: The same with Hv. None if `key` holds the values too. Without a `value_size` it is then
        a *joint* array of 2H columns, in which each key is followed by its value.
      key_scale, value_scale: float32. They broadcast to the arrays without their last axis. None
        stands for 1.
      table: Integers [..., sequences, most pages]. Key j of a sequence is in slot j % page size of
        the page in column j // page size.
      value_size: For a *latent*, whose first so many columns are its values. `key_scale` is theirs
        too.
      copies_a_latent: Whether `value` is a copy of the first columns of `key`. A backward pass may
        then add dV to those of dK, and give zeros for dV.
    """

    key: jax.Array
    value: jax.Array | Any
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None
    table: jax.Array | Any = None
    value_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    copies_a_latent: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_latent(self) -> bool:
        return self.value_size is not None

    @property
    def is_joint(self) -> bool:
        return self.value is None and not self.is_latent

    @property
    def scales(self) -> tuple[jax.Array | None, jax.Array | None]:
        """Of the keys and of the values."""
        return self.key_scale, self.key_scale if self.is_latent else self.value_scale

    @property
    def is_paged(self) -> bool:
        return self.table is not None

    @property
    def page_size(self) -> int:
        return self.key.shape[-3]

    @property
    def pages(self) -> int:
        return self.key.shape[-4]

    @property
    def dtypes(self) -> tuple[jnp.dtype, jnp.dtype]:
        return self.key.dtype, (self.key if self.value is None else self.value).dtype

    @property
    def scales_by_token(self) -> tuple[bool, bool]:
        """For the keys and the values, whether the scale differs from token to token."""
        tokens = slice(-3 if self.is_paged else -2, -1)
        key, value = (x is not None and math.prod(x.shape[tokens]) > 1 for x in self.scales)
        return key, value

    def is_quantised(self, dtype: DTypeLike) -> bool:
        """Whether keys or values must be converted for queries of this dtype."""
        has_scale = self.key_scale is not None or self.value_scale is not None
        return has_scale or any(x in QUANTISED and x != dtype for x in self.dtypes)

    def sizes(self, query: Shaped) -> Sizes:
        """With pages, S is the most keys that the table can give a sequence."""
        *batch, T, N, H = query.shape
        S, K, _ = self.key.shape[-3:]
        if self.is_paged:
            S *= self.table.shape[-1]
        Hv = H if self.value is None else self.value.shape[-1]
        if self.value_size is not None:
            Hv = self.value_size
        return Sizes(math.prod(batch), T, S, N, K, H, Hv)

    def apart(self) -> "KeyValues":
        """With an array for the keys and one for the values. That copies a lone array."""
        if self.value is not None:
            return self
        if self.is_latent:
            value = self.key[..., : self.value_size]
            return KeyValues(self.key, value, *self.scales, self.table, copies_a_latent=True)
        key, value = jnp.split(self.key, 2, axis=-1)
        return dataclasses.replace(self, key=key, value=value)

    def dequantised(self, dtype: DTypeLike) -> "KeyValues":
        """A copy that holds the numbers that these stand for, with keys and values apart."""
        if self.is_latent:
            latent = dequantised(self.key, self.key_scale, dtype)
            return dataclasses.replace(self, key=latent, key_scale=None).apart()
        kv = self.apart()
        key = dequantised(kv.key, kv.key_scale, dtype)
        return KeyValues(key, dequantised(kv.value, kv.value_scale, dtype), table=kv.table)

    def axes(self) -> Any:
        """This pytree with each array replaced by the names of its axes after the batch."""
        # `jax.vmap` repeats an unmapped array with an axis "s". It must not repeat a pool.
        tokens = "_ _" if self.is_paged else "s"

        def of_scale(scale: jax.Array | None) -> Any:
            if scale is None:
                return None
            return "_ " * len(tokens.split()) + ("_" if scale.shape[-1:] in [(), (1,)] else "k")

        named: Any = (
            f"{tokens} k {'_' if self.is_joint else 'h'}",
            None if self.value is None else f"{tokens} k v",
            of_scale(self.key_scale),
            of_scale(self.value_scale),
            "_ _" if self.is_paged else None,
        )
        return dataclasses.replace(
            KeyValues(*named), value_size=self.value_size, copies_a_latent=self.copies_a_latent
        )


def is_pool_dtype(dtype: jnp.dtype) -> bool:
    """Whether it is one of `QUANTISED`, or a float of 16 bits or more."""
    return dtype in QUANTISED or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1)


def dequantised(x: jax.Array, scale: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """What stored numbers stand for: their product with the scale, rounded once to `dtype`."""
    if scale is None:
        return x.astype(dtype)
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    return _times(x.astype(wide), scale[..., None].astype(wide)).astype(dtype)


@jax.custom_jvp
def _times(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * scale


def _finite(x: jax.Array) -> jax.Array:
    """An idle token's cotangent is 0, and its NaN must not reach a scale that others share."""
    return jnp.where(jnp.isfinite(x), x, 0)


_times.defjvps(
    lambda d_x, _, x, scale: d_x * _finite(scale), lambda d_scale, _, x, scale: _finite(x) * d_scale
)
