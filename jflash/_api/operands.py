"""Checks a call's queries, keys and values against each other, with the scales of the latter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks
from jflash._api.options import Options
from jflash._jax.numbers import is_symbolic
from jflash._problem.key_values import QUANTISED, TOO_MANY_SLOTS, KeyValues


def key_values(query: Any, key: Any, value: Any, options: Options) -> KeyValues:
    """For keys and values with the queries' batch axes."""
    _checks.check_float_array("query", query)
    value_size = options.get("value_size")
    if value_size is not None:
        return KeyValues(key, None, options.get("key_scale"), value_size=value_size)
    for name, x in (("query", query), ("key", key), ("value", value)):
        _check_dtype(name, x, query)
        if x.ndim < 3:
            raise ValueError(f"{name} must be [..., length, heads, head size], got {x.shape}")
    named = {"key": key, "value": value}
    if key.shape[:-3] != query.shape[:-3]:
        raise _mismatch("key must have query's batch shape", query, named)
    _check_heads(query, named)
    return KeyValues(key, value, *_scales(named, options))


def paged_key_values(query: Any, key: Any, value: Any, table: Any, options: Options) -> KeyValues:
    """`value` is None if each key is followed by its value."""
    _checks.check_float_array("query", query)
    if query.ndim != 3:
        raise ValueError(f"query must be [tokens, heads, head size], got {query.shape}")
    value_size = options.get("value_size")
    if value_size is not None:
        scale = _scale("key_scale", options.get("key_scale"), "key_pages", key)
        return KeyValues(key, None, scale, table=table, value_size=value_size)
    half = None if value is not None else jax.eval_shape(lambda x: jnp.split(x, 2, -1)[0], key)
    named = {"key_pages": half or key, "value_pages": half or value}
    for name, x in named.items():
        _check_dtype(name, x, query)
        if x.ndim != 4 or not x.shape[1]:
            raise ValueError(f"{name} must be [pages, page size, heads, head size], got {x.shape}")
    slots = key.shape[0] * key.shape[1]
    if not is_symbolic(slots) and slots >= TOO_MANY_SLOTS:
        raise ValueError(f"key_pages must hold fewer than 2**30 tokens, got {slots}")
    _check_heads(query, named)
    return KeyValues(key, value, *_scales(named, options), table=table)


def _check_dtype(name: str, x: Any, query: Any) -> None:
    _checks.check_array(name, x)
    own, wanted = (jax.dtypes.canonicalize_dtype(each.dtype) for each in (x, query))
    if own == wanted or (own in QUANTISED and wanted.itemsize > 1):
        return
    narrow = " or one of float8_e4m3fn, float8_e5m2 and int8," if wanted.itemsize > 1 else ""
    raise TypeError(f"{name} must have query's dtype, {query.dtype},{narrow} got {x.dtype}")


def _check_heads(query: Any, named: dict[str, Any]) -> None:
    (key_name, key), (value_name, value) = named.items()
    N, K = query.shape[-2], key.shape[-2]
    if key.shape[-1] != query.shape[-1]:
        raise _mismatch(f"{key_name} must have query's head size", query, named)
    if value.shape[:-1] != key.shape[:-1]:
        rule = f"{value_name} must have {key_name}'s shape, apart from the head size"
        raise _mismatch(rule, query, named)
    if N % K if K else N:
        raise _mismatch(f"query's heads must be a multiple of {key_name}'s", query, named)


def _mismatch(rule: str, query: Any, named: dict[str, Any]) -> ValueError:
    shapes = ", ".join(f"{name} {x.shape}" for name, x in named.items())
    return ValueError(f"{rule}: query is {query.shape}, {shapes}")


def _scales(named: dict[str, Any], options: Options) -> tuple[Any, Any]:
    key, value = named.items()
    return (
        _scale("key_scale", options.get("key_scale"), *key),
        _scale("value_scale", options.get("value_scale"), *value),
    )


def _scale(name: str, scale: Any, owner: str, stored: Any) -> Any:
    if scale is None:
        return None
    if stored.dtype not in QUANTISED:
        raise TypeError(
            f"{name} is for float8_e4m3fn, float8_e5m2 and int8, and {owner} is {stored.dtype}"
        )
    is_number = isinstance(scale, int | float) and not isinstance(scale, bool)
    scale = np.asarray(float(scale)) if is_number else scale
    scale = _checks.array_of(name, scale, "a number or an array of them", jnp.floating, jnp.integer)
    target = stored.shape[:-1]
    pairs = zip(scale.shape[::-1], target[::-1], strict=False)
    if scale.ndim > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to {target}, the shape of {owner} without its last axis, "
            f"got shape {scale.shape}"
        )
    return scale
