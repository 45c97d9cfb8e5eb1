"""Between Keras's `attention_axes` and jflash's one axis of tokens."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class TokenAxes:
    """The attention axes are flattened in their order, and the others are batch axes.

    Attributes:
      axes: The attention axes.
      query_shape, key_shape: Those of the layer's inputs, without their features.
    """

    axes: Shape
    query_shape: Shape
    key_shape: Shape

    @property
    def queries(self) -> Shape:
        return tuple(self.query_shape[axis] for axis in self.axes)

    @property
    def keys(self) -> Shape:
        return tuple(self.key_shape[axis] for axis in self.axes)

    @property
    def batch(self) -> Shape:
        return jnp.broadcast_shapes(*map(self.batch_of, (self.query_shape, self.key_shape)))

    def batch_of(self, shape: Shape) -> Shape:
        return tuple(size for axis, size in enumerate(shape) if axis not in self.axes)

    @property
    def _after_batch(self) -> Shape:
        return tuple(range(len(self.batch), len(self.query_shape)))

    def flat(self, x: jax.Array) -> jax.Array:
        """[*batch, tokens, ...], of an array with an entry for each query or for each key."""
        x = jnp.moveaxis(x, self.axes, self._after_batch)
        first, end = len(self.batch), len(self.query_shape)
        x = x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])
        return jnp.broadcast_to(x, self.batch + x.shape[first:])

    def like_queries(self, x: jax.Array) -> jax.Array:
        """Undoes `flat` for [*batch, T, N, H]."""
        x = x.reshape(*self.batch, *self.queries, *x.shape[-2:])
        return jnp.moveaxis(x, self._after_batch, self.axes)

    def token_mask(self, name: str, mask: Any, shape: Shape) -> jax.Array:
        """Booleans [*batch, tokens], of a mask of the queries or the keys, which have `shape`."""
        _check_broadcasts(name, mask.shape, shape)
        return self.flat(jnp.broadcast_to(mask.astype(bool), shape))

    def score_mask(self, mask: Any, heads: int) -> Any:
        """[..., N or 1, T or 1, S or 1], of Keras's `attention_mask`.

        The axes that it lacks are the heads', and then the last batch axes.
        """
        count = len(self.axes)
        scores = (*self.batch, heads, *self.queries, *self.keys)
        shape = (1,) * (2 * count - mask.ndim) + mask.shape
        leading, tokens = shape[: len(shape) - 2 * count], shape[len(shape) - 2 * count :]
        leading += (1,) * (len(scores) - len(shape))
        _check_broadcasts("attention_mask", leading + tokens, scores)
        queries = self.queries if math.prod(tokens[:count]) != 1 else tokens[:count]
        keys = self.keys if math.prod(tokens[count:]) != 1 else tokens[count:]
        if queries + keys != tokens:
            mask = jnp.broadcast_to(mask.reshape(leading + tokens), leading + queries + keys)
        return mask.reshape(*leading, math.prod(queries), math.prod(keys))


def _check_broadcasts(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {target}, but is taken as {shape}")
