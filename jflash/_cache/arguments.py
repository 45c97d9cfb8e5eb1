"""Checks of `KVCache`'s arguments. Known values raise, and traced ones become `Faults`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks, _masks
from jflash._cache.ledger import Faults, Ledger, any_of
from jflash._cache.pool import Pool
from jflash._jax.numbers import INT32_MAX, as_int32
from jflash._jax.opaque import opaque
from jflash._problem.key_values import QUANTISED, is_pool_dtype


def raise_known(method: str, faults: Faults) -> None:
    if not all(map(_checks.is_concrete, faults.values())):
        return
    for message, flags in jax.device_get(faults).items():
        if flags.any():
            raise ValueError(f"{method} refuses sequences {np.flatnonzero(flags)}, as {message}")


def int32s(name: str, x: Any, least: int = 0, most: int = INT32_MAX) -> jax.Array:
    x = _checks.integers(name, x, least, most)
    return opaque(as_int32(np.int32(x) if isinstance(x, int) else x))


def per_sequence(name: str, x: Any, ledger: Ledger, among: jax.Array | None = None) -> jax.Array:
    """With the flags `among`, a single int is only for those sequences, and the others get 0."""
    x = int32s(name, x)
    if x.shape not in ((), (ledger.sequences,)):
        raise ValueError(
            f"{name} must be an int, or one for each of the cache's {ledger.sequences} sequences, "
            f"got shape {x.shape}"
        )
    if among is not None and not x.ndim:
        return jnp.where(among, x, 0)
    return jnp.broadcast_to(x, ledger.sequences)


def chosen(x: Any, ledger: Ledger) -> tuple[jax.Array, Faults]:
    """Flags for `sequences`, which are flags or numbers."""
    S = ledger.sequences
    if not isinstance(x, int):
        x = _checks.array_of("sequences", x, "ints or booleans", jnp.integer, jnp.bool_)
        if x.dtype == bool:
            if x.shape != (S,):
                raise ValueError(f"sequences must have {S} booleans, got shape {x.shape}")
            return jnp.asarray(x), {}
    numbers = int32s("sequences", x, -1, S - 1).ravel()
    return _matches(numbers, S).any(1), _unknown("sequences", numbers, S)


def sharing(
    source: Any, target: Any, length: Any, ledger: Ledger
) -> tuple[jax.Array, jax.Array | None, jax.Array, Faults]:
    """For each sequence: its source, its length, and whether it is a target."""
    S = ledger.sequences
    given = [int32s("source", source, -1, S - 1), int32s("target", target, -1, S - 1)]
    given += [] if length is None else [int32s("length", length)]
    if len({x.shape for x in given} - {()}) > 1 or any(x.ndim > 1 for x in given):
        raise ValueError(
            "source, target and length must be ints, or lists that are equally long, got shapes "
            f"{[x.shape for x in given]}"
        )
    sources, targets, *lengths = (x.ravel() for x in jnp.broadcast_arrays(*given))
    matches = _matches(targets, S)

    def by_target(x: jax.Array) -> jax.Array:
        return jnp.where(matches, x[None], 0).sum(1, dtype=jnp.int32)

    sources = by_target(sources)
    faults = _unknown("target", targets, S) | {
        "target names it twice": matches.sum(1) > 1,
        "its source is no sequence": (sources < 0) | (sources >= S),
    }
    is_target = matches.any(1) & ~any_of(faults)
    return sources.clip(0, S - 1), by_target(lengths[0]) if lengths else None, is_target, faults


def path(x: Any, ledger: Ledger) -> jax.Array:
    """[sequences, D]. What lies past a sequence's count may be anything."""
    S = ledger.sequences
    if x is None:
        return jnp.zeros((S, 0), jnp.int32)
    x = int32s("path", x, -INT32_MAX - 1)
    if x.ndim == 0 or x.shape[:-1] not in ((), (S,)):
        raise ValueError(f"path must be [{S}, D] or [D], got shape {x.shape}")
    return jnp.broadcast_to(x, (S, x.shape[-1]))


def layer(x: Any, ledger: Ledger, is_stacked: bool) -> Any:
    """An int, or for stacked pools perhaps a traced one."""
    if x is None:
        if ledger.layers > 1:
            raise TypeError(f"layer must say which of the cache's {ledger.layers} layers is meant")
        return 0
    x = _checks.integers("layer", x, 0, ledger.layers - 1)
    _checks.check_per_row("layer", x, None)
    if _checks.is_concrete(x):
        return int(x)
    if not is_stacked:
        raise TypeError("layer can be traced only in a cache that was made with stacked=True")
    return opaque(as_int32(x))


def token_shape(name: str, shape: tuple[int, ...], ledger: Ledger) -> tuple[int, ...]:
    if not shape or shape[:-1] not in ((), (1,), (ledger.sequences,)):
        raise ValueError(
            f"{name} must have the step's tokens packed, as [tokens], or in a row for each "
            f"sequence, as [{ledger.sequences}, T], but its tokens have the shape {shape}"
        )
    return shape


def check_tokens(name: str, x: Any, pool: Pool) -> None:
    _checks.check_float_array(name, x)
    heads = pool.pages.shape[2:]
    if x.shape[-2:] != heads:
        raise ValueError(
            f"{name} must end in the cache's heads and head size, {heads}, got shape {x.shape}"
        )
    stored = pool.pages.dtype
    if stored not in QUANTISED and jax.dtypes.canonicalize_dtype(x.dtype) != stored:
        raise TypeError(
            f"{name} must have the cache's dtype, {stored}, got {x.dtype}: give KVCache.create the "
            "dtype in which the layer computes"
        )


def check_value(value: Any, pool: Pool | None, tokens: tuple[int, ...]) -> None:
    """A cache of latents has no pool for it."""
    if pool is None:
        if value is not None:
            raise TypeError(
                "value must be None, since the cache was made with latent=True: its values are the "
                "keys' first columns"
            )
        return
    if value is None:
        raise TypeError("value can be None only in a cache that was made with latent=True")
    check_tokens("value", value, pool)
    if value.shape[:-2] != tokens:
        raise ValueError(f"value must have key's tokens, {tokens}, got shape {value.shape}")


def check_latent(head_size: int, value_size: int | None, value_scale: Any) -> None:
    if value_size is None:
        raise TypeError("with latent=True, value_size must say how many columns are the values")
    if value_size > head_size:
        raise ValueError(
            f"with latent=True, value_size cannot exceed head_size, {head_size}, got {value_size}"
        )
    if value_scale is not None:
        raise TypeError("with latent=True, key_scale serves the values too: give no value_scale")


def for_attention(options: dict[str, Any], window: int | None) -> tuple[dict[str, Any], Any]:
    """`attend`'s options with the cache's window, and whether a traced window is wider."""
    for name in ("key_scale", "value_scale", "value_size", "query_offset"):
        if name in options:
            raise TypeError(f"attend takes no {name}: the cache decides it")
    if window is None:
        return options, False
    advice = f"but the cache keeps only a window of {window}: make it with a wider one"
    if (mask := options.get("mask")) is not None:
        mask = _masks.as_mask("mask", mask)
        lefts = [sides[0] for x in _masks.atoms(mask) if (sides := x.window())]
        if any(isinstance(x, int) for x in lefts) and mask.reach()[0] > window:
            raise ValueError(f"mask {mask} reaches further back, {advice}")
    if (size := options.get("local_window_size")) is None:
        return options | {"local_window_size": (window, None)}, False
    left = next(iter(size), None) if isinstance(size, tuple | list) or np.ndim(size) else size
    left = _checks.reach("local_window_size", left)
    if left is None or (_checks.is_concrete(left) and np.asarray(left) > window):
        raise ValueError(f"local_window_size is {size}, {advice}")
    return options, not _checks.is_concrete(left) and opaque(as_int32(left)) > window


def pool_dtype(dtype: Any) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not is_pool_dtype(dtype):
        raise TypeError(
            "dtype must be a float of 16 bits or more, float8_e4m3fn, float8_e5m2 or int8, got "
            f"{dtype}"
        )
    return dtype


def fixed_scales(name: str, x: Any, dtype: np.dtype, shape: tuple[int, int]) -> jax.Array | None:
    """[layers, K]."""
    if x is None:
        return None
    if dtype not in QUANTISED:
        raise ValueError(f"{name} is for a cache in 8 bits, but dtype is {dtype}")
    x = np.asarray(x) if isinstance(x, int | float) else x
    x = _checks.array_of(name, x, "real numbers", jnp.floating, jnp.integer)
    if x.ndim == 1 and shape[0] == shape[1] > 1 and x.size > 1:
        raise ValueError(f"{name} could be by layer or by head: give it two axes, [layers, K]")
    _checks.check_broadcasts(name, x.shape, shape[:1], shape[1:])
    limits = np.finfo(np.float32)
    if _checks.is_concrete(x):
        values = np.asarray(x, np.float64)
        if not ((limits.tiny <= values) & (values <= limits.max)).all():
            raise ValueError(f"{name} must be positive and finite in float32, got {x}")
    x = jnp.asarray(x, jnp.float32)
    is_valid = (limits.tiny <= x) & (x <= limits.max)
    return jnp.broadcast_to(x if _checks.is_concrete(x) else jnp.where(is_valid, x, np.nan), shape)


def shardings(given: Any, K: int) -> tuple[Any, Any, Any, Any]:
    """Those of the pages, of their scales, of fixed scales, and of all else."""
    if given is None:
        return None, None, None, None
    if not isinstance(given, jax.NamedSharding):
        raise TypeError(f"sharding must be a jax.NamedSharding, got {given!r}")
    spec = (*given.spec, None, None, None)
    if len(given.spec) > 4 or any(spec[:2] + spec[3:]):
        raise ValueError(
            f"sharding can split only the heads of [pages, page size, K, H], got {given.spec}"
        )
    heads = spec[2]
    names = (heads,) if isinstance(heads, str) else heads or ()
    if K % (shards := int(np.prod([given.mesh.shape[name] for name in names]))):
        raise ValueError(f"sharding cannot split {K} key/value heads into {shards} shards")
    specs = jax.P(None, None, heads, None), jax.P(None, None, heads), jax.P(None, heads), jax.P()
    pages, scales, fixed, rest = (given.update(spec=x) for x in specs)
    return pages, scales, fixed, rest


def _matches(numbers: jax.Array, sequences: int) -> jax.Array:
    """[sequences, numbers]."""
    return jnp.arange(sequences)[:, None] == numbers[None]


def _unknown(name: str, numbers: jax.Array, sequences: int) -> Faults:
    """A number that is no sequence's may have been meant for any."""
    is_unknown = ((numbers < -1) | (numbers >= sequences)).any()
    return {f"{name} holds a number that is no sequence's": jnp.broadcast_to(is_unknown, sequences)}
