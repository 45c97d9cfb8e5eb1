"""A layer's step through a `KVCache`, which its caller holds."""

from collections.abc import Sequence
from typing import Any

import jax

from jflash import _checks
from jflash._api.options import RowOptions
from jflash._cache.kv_cache import KVCache
from jflash.nn._cache import with_defaults
from jflash.nn._options import Keywords


def check(cache: object, layer: object, is_jflashs_function: bool) -> None:
    """For a call's `cache` and `layer`, which may be None."""
    if cache is None:
        if layer is not None:
            raise TypeError("layer numbers the layers of a KVCache, so it needs a cache")
    elif not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a jflash.KVCache, got {_checks.brief(cache)}")
    elif not is_jflashs_function:
        raise TypeError(
            "with a KVCache, attention_fn must be jflash's own, as the keys lie in pages. Give "
            "rotary embeddings as the layer's rotary"
        )


def step(
    cache: KVCache, layer: Any, projections: Sequence[jax.Array], options: Keywords
) -> tuple[jax.Array, KVCache]:
    """Attention's output, and the cache with the step's tokens."""
    if options.get("dropout_rate"):
        raise ValueError("with a KVCache, dropout must be off: pass deterministic=True")
    for name in ("bias", "query_offset", *RowOptions.__annotations__):
        if name in options:
            raise TypeError(
                f"{name} cannot be given with a KVCache, whose extend says where the tokens stand"
            )
    query, key, value = projections
    cache = cache.write(key, value, layer=layer)
    return cache.attend(query, layer=layer, **with_defaults(options)), cache
