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
    named = arrays_given(("key", key), ("value", value), options)
    for name, x in {"query": query, **named}.items():
        _check_dtype(name, x, query)
        if x.ndim < 3:
            raise ValueError(f"{name} must be [..., length, heads, head size], got {x.shape}")
    if key.shape[:-3] != query.shape[:-3]:
        raise _mismatch("key must have query's batch shape", query, named)
    _check_heads(query, named)
    return KeyValues(key, value, *_scales(named, options), value_size=_value_size(key, options))


def paged_key_values(
    query: Any, key: Any, value: Any, table: Any, options: Options, is_joint: bool
) -> KeyValues:
    """In a joint pool, each key is followed by its value, and `value` is None."""
    _checks.check_float_array("query", query)
    if query.ndim != 3:
        raise ValueError(f"query must be [tokens, heads, head size], got {query.shape}")
    pools = jax.eval_shape(lambda x: jnp.split(x, 2, -1), key) if is_joint else (key, value)
    named = arrays_given(("key_pages", pools[0]), ("value_pages", pools[1]), options)
    for name, x in named.items():
        _check_dtype(name, x, query)
        if x.ndim != 4 or not x.shape[1]:
            raise ValueError(f"{name} must be [pages, page size, heads, head size], got {x.shape}")
    slots = key.shape[0] * key.shape[1]
    if not is_symbolic(slots) and slots >= TOO_MANY_SLOTS:
        raise ValueError(f"key_pages must hold fewer than 2**30 tokens, got {slots}")
    _check_heads(query, named)
    return KeyValues(key, value, *_scales(named, options), table, _value_size(key, options))


def arrays_given(key: tuple[str, Any], value: tuple[str, Any], options: Options) -> dict[str, Any]:
    """The keys and the values by their arguments' names. Of a latent, there are only the keys."""
    (key_name, _), (value_name, values) = key, value
    is_latent = options.get("value_size") is not None
    if values is None and not is_latent:
        raise TypeError(
            f"{value_name} must be a JAX or NumPy array, got None. If the values are the first "
            f"columns of {key_name}, give their number as value_size"
        )
    if values is not None and is_latent:
        raise TypeError(
            f"value_size makes the first columns of {key_name} the values, so {value_name} must "
            "be None"
        )
    if is_latent and options.get("value_scale") is not None:
        raise TypeError("with value_size, key_scale serves the values too: give no value_scale")
    return dict([key] if is_latent else [key, value])


def _value_size(key: Any, options: Options) -> int | None:
    if (given := options.get("value_size")) is None:
        return None
    return int(_checks.static_int("value_size", given, 0, key.shape[-1]))


def _check_dtype(name: str, x: Any, query: Any) -> None:
    _checks.check_array(name, x)
    own, wanted = (jax.dtypes.canonicalize_dtype(each.dtype) for each in (x, query))
    if own == wanted or (own in QUANTISED and wanted.itemsize > 1):
        return
    narrow = " or one of float8_e4m3fn, float8_e5m2 and int8," if wanted.itemsize > 1 else ""
    raise TypeError(f"{name} must have query's dtype, {query.dtype},{narrow} got {x.dtype}")


def _check_heads(query: Any, named: dict[str, Any]) -> None:
    (key_name, key), *values = named.items()
    N, K = query.shape[-2], key.shape[-2]
    if key.shape[-1] != query.shape[-1]:
        raise _mismatch(f"{key_name} must have query's head size", query, named)
    for value_name, value in values:
        if value.shape[:-1] != key.shape[:-1]:
            rule = f"{value_name} must have {key_name}'s shape, apart from the head size"
            raise _mismatch(rule, query, named)
    if N % K if K else N:
        raise _mismatch(f"query's heads must be a multiple of {key_name}'s", query, named)


def _mismatch(rule: str, query: Any, named: dict[str, Any]) -> ValueError:
    shapes = ", ".join(f"{name} {x.shape}" for name, x in named.items())
    return ValueError(f"{rule}: query is {query.shape}, {shapes}")


def _scales(named: dict[str, Any], options: Options) -> tuple[Any, Any]:
    key, *value = named.items()
    return (
        _scale("key_scale", options.get("key_scale"), *key),
        _scale("value_scale", options.get("value_scale"), *value[0]) if value else None,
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
