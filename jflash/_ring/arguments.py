"""Checks the arguments of a function that takes one device's share of the tokens."""

from collections.abc import Hashable
from types import FrameType
from typing import Any

import jax
from jax import lax

from jflash import _masks
from jflash._api import flax_caller, lookups, shard_axes
from jflash._api.call import Call, parse
from jflash._api.options import Options
from jflash._jax.numbers import INT32_MAX
from jflash._jax.sharding import varying_axes
from jflash._masks.function import QUERY
from jflash._ring.order import CHUNKS, Order


def parse_shares(
    function: str,
    query: Any,
    key: Any,
    value: Any,
    axis_name: Hashable,
    order: object,
    options: Options,
    frame: FrameType | None,
) -> tuple[Call, Hashable, Order]:
    """The call, the mesh axes and the order, for the function that has this name and frame."""
    if not isinstance(order, str) or order not in CHUNKS:
        raise ValueError(f"order must be one of {list(CHUNKS)}, got {order!r}")
    axis_name = _as_jax_takes(axis_name)
    tokens = Order(_shards(axis_name), CHUNKS[order])
    if options.get("bias") is not None:
        raise TypeError(f"{function} takes no bias: use alibi_slopes or score_mod")
    if value is None or options.get("value_size") is not None:
        raise TypeError(
            f"{function} takes no value_size, and value must be an array: for a latent, give "
            "key[..., :value_size]"
        )
    if (mask := options.get("mask")) is not None:  # Before an error about a refused mask's shape.
        _check_mask(_masks.as_mask("mask", mask), chunk=(0, 0))
    call = parse(query, key, value, options, shards=tokens.shards, ring=axis_name)
    _check(function, call, tokens)
    _check_keys_are_sharded(call, axis_name)
    call = flax_caller.checked(call, options, frame)
    visibility = call.visibility
    of_whole = jax.tree.leaves((visibility.query_offset, visibility.lengths, visibility.counts()))
    differences = (shard_axes.differs_along(axis_name, x) for x in of_whole)
    return call.spoiling(*differences), axis_name, tokens


def _as_jax_takes(axis_name: Any) -> Hashable:
    if isinstance(axis_name, set | frozenset):  # As `jax.shard_map` takes its `axis_names`.
        known = [name for name in jax.sharding.get_abstract_mesh().axis_names if name in axis_name]
        return (*known, *axis_name.difference(known))
    return tuple(axis_name) if isinstance(axis_name, list) else axis_name


def _shards(axis_name: Hashable) -> int:
    try:
        shards = lax.axis_size(axis_name)
    except (NameError, TypeError, ValueError):
        raise ValueError(
            f"axis_name must name an axis of a surrounding jax.shard_map, got {axis_name!r}"
        ) from None
    # `ppermute` numbers the devices in the mesh's order, and `axis_index` in the order given.
    sizes = jax.sharding.get_abstract_mesh().shape
    given = [name for name in jax.tree.leaves(axis_name) if sizes.get(name, 1) > 1]
    if given != (ordered := [name for name in sizes if name in given]):
        raise ValueError(
            f"axis_name must list its axes in the mesh's order, {tuple(ordered)}, and the tokens "
            f"must be sharded in that order, got {axis_name!r}"
        )
    return shards


def _check(function: str, call: Call, order: Order) -> None:
    counts = call.sizes.lengths
    if call.forward_mode:
        raise ValueError(f"{function} has only reverse mode: forward_mode must be False")
    if call.batch_invariant:
        raise ValueError(f"{function} sums by device: batch_invariant must be False")
    if call.kv.is_quantised(call.query.dtype):
        raise TypeError(
            f"{function} takes key and value in query's dtype, {call.query.dtype}, and no "
            "key_scale or value_scale"
        )
    if call.symbolic_size:
        return
    for name, count in zip(("query", "key"), counts, strict=True):
        if count % order.chunks:
            raise ValueError(f'with order="zigzag", {name} needs an even length here, got {count}')
        if count * order.shards > INT32_MAX:
            raise ValueError(f"{name} must have fewer than 2**31 tokens on all devices together")
    for name, traced, first in call.functions if order.shards > 1 else ():
        lookups.check_ring_tokens(name, traced, first + QUERY, counts)
    queries, keys = (count // order.chunks for count in counts)
    _check_mask(call.visibility.mask, (queries, keys))


def _check_mask(mask: _masks.Mask, chunk: tuple[int, int]) -> None:
    for part in _masks.atoms(mask):
        part.check_ring(chunk)


def _check_keys_are_sharded(call: Call, axis_name: Hashable) -> None:
    """Copies of them would pass for the shards of a longer sequence."""
    sharded = varying_axes(call.query).intersection(jax.tree.leaves(axis_name))
    of_queries = [axis for axis in shard_axes.manual_axes() if axis in sharded]
    for name, x in (("key", call.key), ("value", call.kv.value)):
        if copied := [axis for axis in of_queries if axis not in varying_axes(x)]:
            raise ValueError(
                f"{name} must be sharded by token as query is, but it is the same on all devices "
                f"along {copied[0]!r}. For keys that each device holds whole, call jflash.attention"
            )
