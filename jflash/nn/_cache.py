"""A decoding step: its tokens join a cache of keys and values, and attend from their positions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _checks, _masks
from jflash._arguments import as_segments
from jflash._debugging import unchecked
from jflash._masks import Mask
from jflash._opaque import opaque
from jflash._static import ceil_div, is_symbolic
from jflash.nn._options import Options


class Cache(NamedTuple):
    """Flax's, under its names: [..., S, K, H], [..., S, K, Hv], and how many tokens they hold."""

    cached_key: Any
    cached_value: Any
    cache_index: Any

    @classmethod
    def like(cls, key: jax.Array, value: jax.Array) -> "Cache":
        return cls(jnp.zeros_like(key), jnp.zeros_like(value), jnp.zeros((), jnp.int32))

    def step(
        self, query: jax.Array, key: jax.Array, value: jax.Array, options: Options
    ) -> tuple["Cache", jax.Array, Options]:
        """The cache with the new tokens, and the query and options for attending to it."""
        start, T, S = self.cache_index, query.shape[-3], self.cached_key.shape[-3]
        self._check(T, key, value, options)
        stop = start + T
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new, start, old.ndim - 3)
            for old, new in zip(self, (key, value), strict=False)
        )
        length = stop
        if "key_value_seq_lengths" in options:
            name = "key_value_seq_lengths"
            length = jnp.minimum(stop, opaque(_checks.integers(name, options[name], 0, S)))
        options = at_position(options, start, query, S) | {
            "key_value_seq_lengths": jnp.minimum(length, S)
        }
        # A traced index cannot be checked, and a full cache would lose its last tokens unnoticed.
        with unchecked():
            query = jnp.where(stop > S, jnp.nan, query)
        return Cache(keys, values, stop), query, {"is_causal": True} | options

    def _check(self, T: int, key: jax.Array, value: jax.Array, options: Options) -> None:
        if "query_offset" in options:
            raise ValueError("query_offset cannot be given with decode=True: the cache decides it")
        for name, old, new in zip(self._fields, self, (key, value), strict=False):
            if new.shape != (wanted := (*old.shape[:-3], T, *old.shape[-2:])):
                raise ValueError(
                    f"with decode=True, {name} of shape {old.shape} takes {wanted} for {T} "
                    f"queries, but the inputs give {new.shape}"
                )
            if new.dtype != old.dtype:
                raise TypeError(f"{name} must have the layer's dtype, {new.dtype}, not {old.dtype}")
        S, is_known = self.cached_key.shape[-3], _checks.is_concrete(self.cache_index)
        needed = T + (int(self.cache_index) if is_known else 0)
        if not is_symbolic(T, S) and needed > S:
            raise ValueError(f"with decode=True, a cache of {S} tokens cannot hold {needed}")


def position_in(mask: Any, batch: tuple[int, ...]) -> jax.Array:
    """The last key that each batch row's one query sees, under booleans [..., N, 1, S]."""
    S = mask.shape[-1]
    seen = jnp.asarray(mask).reshape((1,) * (len(batch) + 3 - mask.ndim) + mask.shape)
    last = jnp.where(seen, lax.broadcasted_iota(jnp.int32, seen.shape, seen.ndim - 1), 0)
    last = last.max((-3, -2, -1)).clip(0, S)
    return last.reshape(()) if last.size == 1 else jnp.broadcast_to(last, batch)


def at_position(options: Options, start: jax.Array, query: jax.Array, S: int) -> Options:
    """For queries from `start` on. Arrays with a row for each of S positions keep only theirs."""
    batch, T = query.shape[:-3], query.shape[-3]
    options = options | {"query_offset": start}
    if T == S:
        return options
    positions = start[..., None] + jnp.arange(T).reshape(*[1] * start.ndim, T)

    def own(x: Any, axes: int, axis: int, rows: jax.Array = positions) -> jax.Array:
        """Of an array with `axes` axes after the batch."""
        rank = max(x.ndim, start.ndim + axes)
        shape = [1] * (rank - axes - start.ndim) + [*start.shape] + [1] * axes
        shape[axis] = T
        x = jnp.asarray(x).reshape((1,) * (rank - x.ndim) + x.shape)
        return jnp.take_along_axis(x, rows.reshape(shape), axis, mode="clip")

    def covers(x: Any, axis: int, size: int = S) -> bool:
        return isinstance(x, _checks.ARRAY_TYPES) and x.ndim >= -axis and x.shape[axis] == size

    def of_step(part: Mask) -> Any:
        match part:
            case _masks.Segments(ids) if covers(ids, -1):
                return _masks.Segments(own(ids, 1, -1), part._sides[1])
            case _masks.Booleans(array) if covers(array, -2):
                return _masks.Booleans(own(array, 3, -2))
            case _masks.Blocks(layout, (height, width)) if covers(layout, -2, ceil_div(S, height)):
                return _masks.Blocks(own(layout, 3, -2, positions // height), (1, width))
        return part

    if "mask" in options:
        options["mask"] = _masks.map_atoms(of_step, _masks.as_mask("mask", options["mask"]))
    if covers(options.get("bias"), -2):
        options["bias"] = own(options["bias"], 3, -2)
    if "segment_ids" in options:
        segments = as_segments(options["segment_ids"], batch)
        if not covers(ids := segments._sides[1], -1):
            raise ValueError(f"segment_ids must cover the cache's {S} tokens, got {ids.shape}")
        options["segment_ids"] = tuple(of_step(segments)._sides)
    return options
