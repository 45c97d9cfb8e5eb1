"""A decoding step: its tokens join a cache of keys and values, and attend from their positions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import auto_axes

from jflash import _checks, _masks
from jflash._api.call import as_segments, parse_lengths
from jflash._cache import trees
from jflash._jax.numbers import as_int32, ceil_div, is_symbolic
from jflash._jax.opaque import opaque
from jflash.nn._options import Keywords

_OF_QUERIES, _OF_KEYS = _LENGTHS = "query_seq_lengths", "key_value_seq_lengths"


class Cache(NamedTuple):
    """Flax's, under its names: [..., S, K, H], [..., S, K, Hv], and how many tokens they hold.

    That is one number, as in Flax, until a call has lengths by row. Then it is [...].
    """

    cached_key: jax.Array
    cached_value: jax.Array
    cache_index: jax.Array

    @classmethod
    def like(cls, key: jax.Array, value: jax.Array) -> "Cache":
        return cls(jnp.zeros_like(key), jnp.zeros_like(value), jnp.zeros((), jnp.int32))

    def step(
        self, query: jax.Array, key: jax.Array, value: jax.Array, options: Keywords
    ) -> tuple["Cache", Keywords]:
        """The cache with the new tokens, and the options for attending to it.

        `query_seq_lengths` count the call's real tokens, and `key_value_seq_lengths` the cache's
        once it has them. Either makes the later tokens padding, which takes no position.
        """
        T = query.shape[-3]
        S = self.cached_key.shape[-3]
        self._check(T, key, value, options)
        lengths = {
            name: _lengths(name, options[name], most, query.shape[:-3])
            for name, most in ((_OF_QUERIES, T), (_OF_KEYS, S))
            if name in options
        }
        self._check_room(T, lengths)
        start = jnp.asarray(self.cache_index)
        stop = _stop(start, T, S, lengths)
        is_even = not lengths and not start.ndim
        write = _written_alike if is_even else _written_by_row
        cache = Cache(
            write(self.cached_key, key, start), write(self.cached_value, value, start), stop
        )
        if not (is_even and T == S):
            options = rows_from(start, options, query, S)
        # As a column, it can be added to `jnp.arange(T)` like a scalar.
        offset = start[..., None] if start.ndim else start
        return cache, with_defaults(options) | {"query_offset": offset, _OF_KEYS: stop}

    def _check(self, T: int, key: jax.Array, value: jax.Array, options: Keywords) -> None:
        if "query_offset" in options:
            raise ValueError("query_offset cannot be given with decode=True: the cache decides it")
        trees.check_reads_no_distance(options)
        for name, old, new in zip(self._fields, self, (key, value), strict=False):
            if new.shape != (wanted := (*old.shape[:-3], T, *old.shape[-2:])):
                raise ValueError(
                    f"with decode=True, {name} of shape {old.shape} takes {wanted} for {T} "
                    f"queries, but the inputs give {new.shape}"
                )
            if new.dtype != old.dtype:
                raise TypeError(f"{name} must have the layer's dtype, {new.dtype}, not {old.dtype}")
        _checks.check_per_row("cache_index", self.cache_index, key.shape[:-3])

    def _check_room(self, T: int, lengths: Keywords) -> None:
        """As far as the values are known."""
        S = self.cached_key.shape[-3]
        if is_symbolic(T, S):
            return
        needed = T
        if all(map(_checks.is_concrete, [self.cache_index, *lengths.values()])):
            start, known = jax.tree.map(
                lambda x: np.asarray(x, np.int64), (self.cache_index, lengths)
            )
            stop = start + known.get(_OF_QUERIES, T)
            total = known.get(_OF_KEYS, stop)
            adds_nothing = _OF_QUERIES not in known and T and total.size and (total == start).all()
            if adds_nothing or (total < start).any():
                raise ValueError(
                    f"{_OF_KEYS} is {total}, but the cache already holds {start} tokens. It "
                    "counts those and the call's, and a padded prompt needs its lengths too. For a "
                    f"call that is all padding, give {_OF_QUERIES}"
                )
            needed = max(needed, np.minimum(stop, total).max(initial=0))
        if needed > S:
            raise ValueError(
                f"with decode=True, a cache of {S} tokens cannot hold {needed}: first make one as "
                "long as the whole text, by init or init_cache"
            )


def with_defaults(options: Keywords) -> Keywords:
    """Those of a layer that decodes."""
    return {"is_causal": not _masks.widens_causal(options.get("mask"))} | options


def _stop(start: jax.Array, T: int, S: int, lengths: Keywords) -> jax.Array:
    """The index after a call. What `_check_room` would refuse puts it past the cache for good.

    As the keys' length, that makes `attention` give NaN.
    """
    count, total = (opaque(as_int32(lengths[x])) if x in lengths else None for x in _LENGTHS)
    stop = start + T
    faults = []
    if count is not None:
        stop = start + count
        faults = [count < 0, count > T]
    if total is not None:
        stop = jnp.minimum(opaque(stop), total)
        faults = [*faults, total < start, total > S]
        faults += [(total == start).all()] if count is None and T != 0 else []
    return functools.reduce(lambda x, is_wrong: jnp.where(is_wrong, S + 1, x), faults, stop)


def _lengths(name: str, x: Any, most: int, batch: tuple[int, ...]) -> Any:
    """Without the axis of 1 that unbatched input may have, which the index would take on."""
    x = parse_lengths(name, x, most, batch)
    return x.reshape(batch if x.ndim else ())


def _written_alike(cached: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(cached, new, start, cached.ndim - 3)


def _written_by_row(cached: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
    """Each row from its own start. Padding may reach past the end, where it is dropped."""

    def write(cached: jax.Array, new: jax.Array, start: jax.Array) -> jax.Array:
        if cached.ndim > 3:
            return jax.vmap(write)(cached, new, jnp.broadcast_to(start, cached.shape[:-3]))
        return cached.at[start + jnp.arange(len(new), dtype=start.dtype)].set(new, mode="drop")

    cached, sharding = jnp.asarray(cached), jax.typeof(cached).sharding
    if axes := sharding.mesh.explicit_axes:  # A scatter has no rule for them.
        return auto_axes(write, axes=axes, out_sharding=sharding)(cached, new, start)
    return write(cached, new, start)


def position_in(mask: Any, batch: tuple[int, ...]) -> jax.Array:
    """The last key that each batch row's one query sees, under booleans [..., N, 1, S]."""
    S = mask.shape[-1]
    seen = jnp.asarray(mask).reshape((1,) * (len(batch) + 3 - mask.ndim) + mask.shape)
    last = jnp.where(seen, lax.broadcasted_iota(jnp.int32, seen.shape, seen.ndim - 1), 0)
    last = last.max((-3, -2, -1)).clip(0, S)
    return last.reshape(()) if last.size == 1 else jnp.broadcast_to(last, batch)


class _Step(NamedTuple):
    """A `DecodingStep`.

    Attributes:
      positions: Of its queries: [T], or [..., T] if each batch row has its own.
      S: The cache's length.
    """

    positions: jax.Array
    S: int

    def covers(self, x: Any, axis: int, block: int = 1) -> bool:
        has_axis = isinstance(x, _checks.ARRAY_TYPES) and x.ndim >= -axis
        return has_axis and x.shape[axis] == ceil_div(self.S, block)

    def rows(self, x: Any, axes: int, axis: int, block: int = 1) -> jax.Array:
        *batch, T = self.positions.shape
        rank = max(x.ndim, len(batch) + axes)
        shape = [1] * (rank - axes - len(batch)) + batch + [1] * axes
        shape[axis] = T
        x = jnp.asarray(x).reshape((1,) * (rank - x.ndim) + x.shape)
        rows = self.positions if block == 1 else self.positions // block
        return jnp.take_along_axis(x, rows.reshape(shape), axis, mode="clip")


def rows_from(start: jax.Array, options: Keywords, query: jax.Array, S: int) -> Keywords:
    """For queries from `start` on. Arrays with a row for each of S positions keep only theirs."""
    T = query.shape[-3]
    step = _Step(start[..., None] + jnp.arange(T).reshape(*[1] * start.ndim, T), S)
    options = dict(options)
    if "mask" in options:
        options["mask"] = _masks.as_mask("mask", options["mask"]).at_step(step)
    if step.covers(options.get("bias"), -2):
        options["bias"] = step.rows(options["bias"], 3, -2)
    if "segment_ids" in options:
        segments = as_segments(options["segment_ids"], query.shape[:-3])
        if not step.covers(ids := segments.of_keys(), -1):
            raise ValueError(f"segment_ids must cover the cache's {S} tokens, got {ids.shape}")
        options["segment_ids"] = segments.at_step(step).sides()
    return options
