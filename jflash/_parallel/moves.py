"""Moves arrays between the devices that share a sequence. No number changes on its way."""

import dataclasses
import functools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import auto_axes

from jflash import _masks
from jflash._api.call import Call
from jflash._masks import Mask
from jflash._ring.order import Order
from jflash._ring.results import Move


@dataclasses.dataclass(frozen=True)
class Devices:
    """Those along some mesh axes, and the order in which they were given the tokens.

    A method's `axis` is that of the tokens. If there are heads, they come next.
    """

    axis_name: Hashable
    order: Order

    @property
    def count(self) -> int:
        return self.order.shards

    def index(self) -> jax.Array:
        return lax.axis_index(self.axis_name)

    def gathered(self, x: jax.Array, axis: int) -> jax.Array:
        """The whole sequence."""
        axis %= x.ndim
        return self._in_sequence(lax.all_gather(x, self.axis_name, axis=axis, tiled=True), axis)

    def scattered_sum(self, x: jax.Array, axis: int) -> jax.Array:
        """The transpose of `gathered`."""
        axis %= x.ndim
        scatter: Move = functools.partial(
            lax.psum_scatter, axis_name=self.axis_name, scatter_dimension=axis, tiled=True
        )
        sharding = jax.typeof(x).sharding
        if any(sharding.spec):  # JAX 0.10 cannot lower it for an array that is sharded by type.
            scatter = auto_axes(scatter, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        return scatter(self._by_device(x, axis))

    def by_head(self, x: jax.Array, axis: int) -> jax.Array:
        """The whole sequence for this device's share of the heads."""
        axis %= x.ndim
        x = lax.all_to_all(x, self.axis_name, axis + 1, axis, tiled=True)
        return self._in_sequence(x, axis)

    def by_token(self, x: jax.Array, axis: int) -> jax.Array:
        """Undoes `by_head`."""
        axis %= x.ndim
        return lax.all_to_all(self._by_device(x, axis), self.axis_name, axis, axis + 1, tiled=True)

    def copies(self, heads: int) -> int:
        """How often each head must be repeated for the devices to have equal shares of them."""
        return self.count // math.gcd(heads, self.count)

    def own_heads(self, x: jax.Array, axis: int) -> jax.Array:
        """This device's share of an array that all have. Here `axis` is that of the heads."""
        x = jnp.repeat(x, self.copies(x.shape[axis]), axis)
        size = x.shape[axis] // self.count
        return lax.dynamic_slice_in_dim(x, self.index() * size, size, axis % x.ndim)

    def among_all_heads(self, x: jax.Array) -> jax.Array:
        """From [..., own heads], with -inf for those of the other devices."""
        is_own = jnp.arange(self.count, dtype=jnp.int32)[:, None] == self.index()
        is_own = jnp.expand_dims(is_own, range(x.ndim - 1))
        return jnp.where(is_own, x[..., None, :], -jnp.inf).reshape(*x.shape[:-1], -1)

    def swapped(self, x: jax.Array, axis: int) -> jax.Array:
        """From the contiguous order to the one that `is_swapped`. Only half of the tokens move.

        device        0    1    2    3
        contiguous   0 1  2 3  4 5  6 7
        swapped      0 7  2 5  3 4  1 6
        """
        kept, leaving = jnp.split(x, 2, axis)
        return jnp.concatenate(self._turned(kept, self._mirrored(leaving)), axis)

    def unswapped(self, x: jax.Array, axis: int) -> jax.Array:
        kept, leaving = self._turned(*jnp.split(x, 2, axis))
        return jnp.concatenate([kept, self._mirrored(leaving)], axis)

    def _mirrored(self, x: jax.Array) -> jax.Array:
        return lax.ppermute(x, self.axis_name, list(enumerate(reversed(range(self.count)))))

    def _turned(self, first: jax.Array, second: jax.Array) -> list[jax.Array]:
        """The later half of the devices get a chunk that comes before the one that they keep."""
        is_late = 2 * self.index() >= self.count
        return [jnp.where(is_late, second, first), jnp.where(is_late, first, second)]

    def _in_sequence(self, x: jax.Array, axis: int) -> jax.Array:
        """From the devices' shares, end to end. A gather would do, but its transpose is slow."""
        if self.order.chunks == 1:
            return x
        chunks = x.reshape(*x.shape[:axis], self.count, 2, -1, *x.shape[axis + 1 :])
        early, late = jnp.split(chunks, 2, axis + 1)
        return jnp.concatenate([early, jnp.flip(late, axis)], axis).reshape(x.shape)

    def _by_device(self, x: jax.Array, axis: int) -> jax.Array:
        """Undoes `_in_sequence`."""
        if self.order.chunks == 1:
            return x
        chunks = x.reshape(*x.shape[:axis], 2 * self.count, 1, -1, *x.shape[axis + 1 :])
        early, late = jnp.split(chunks, 2, axis)
        return jnp.concatenate([early, jnp.flip(late, axis)], axis + 1).reshape(x.shape)


def with_ids(call: Call, move: Move, move_keys: Move | None = None) -> Call:
    """With the mask's arrays moved that have an entry for each token, along their last axis."""

    def moved(part: Mask) -> Mask:
        if (of_keys := part.of_keys()) is None:
            return part
        part = jax.tree.map(move, part)
        return part if move_keys is None else part.with_keys(move_keys(of_keys))

    return with_mask(call, _masks.map_atoms(moved, call.visibility.mask))


def with_mask(call: Call, mask: Mask) -> Call:
    return dataclasses.replace(call, visibility=dataclasses.replace(call.visibility, mask=mask))
