"""`ring_attention`: attention on a sequence whose tokens are spread over devices."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
from jax import lax
from jax.typing import ArrayLike

from jflash import _masks
from jflash._api import flax_caller, lookups, shard_axes
from jflash._api.call import Call, parse
from jflash._api.options import Options, RingOptions, check_names, spelled_out
from jflash._api.serve import serve
from jflash._jax.numbers import INT32_MAX
from jflash._jax.sharding import vary_alike
from jflash._masks import Mask as Mask
from jflash._masks.function import QUERY
from jflash._ring.derivatives import DifferentiatedRing
from jflash._ring.order import CHUNKS, Order


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: Literal[False] = ...,
    **options: Unpack[RingOptions],
) -> jax.Array: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: bool,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@spelled_out
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = "contiguous",
    return_residual: bool = False,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`attention` inside `jax.shard_map`, on a sequence that is sharded along `axis_name`.

    Keys and values pass from device to device while the kernels run, forward and backward. A
    device's memory follows its own share of the tokens.

    Args:
      query: This device's queries, [..., T / shards, N, H].
      key: Its keys, [..., S / shards, K, H].
      value: Its values, [..., S / shards, K, Hv].
      axis_name: The mesh axis that the tokens are sharded along, or several in the mesh's order.
      order: "contiguous" if the sequence was sharded as it stands. "zigzag" if it went through
        `to_zigzag` first, which gives each device the same work under a causal mask.
      return_residual: Whether to return the logits' log-sum-exp too.
      **options: Those of `attention`, apart from `bias`, boolean arrays, `forward_mode`,
        `batch_invariant`, `value_size` and the scales of 8-bit keys. Segment ids are this device's
        own. Positions, lengths and layouts are those of the whole sequence.

    Returns:
      This device's share of what `attention` returns for the whole sequence.

    Examples:
      >>> import functools, jax, jflash
      >>> mesh, spec = jax.make_mesh((jax.device_count(),), ("tokens",)), jax.P(None, "tokens")
      >>> ring = functools.partial(jflash.ring_attention, axis_name="tokens", is_causal=True)
      >>> x = jax.device_put(jax.numpy.ones((1, 384, 2, 64)), jax.NamedSharding(mesh, spec))
      >>> jax.jit(jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec))(x, x, x).shape
      (1, 384, 2, 64)
    """
    if not isinstance(order, str) or order not in CHUNKS:
        raise ValueError(f"order must be one of {list(CHUNKS)}, got {order!r}")
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    try:
        tokens = Order(lax.axis_size(axis_name), CHUNKS[order])
    except NameError:
        raise ValueError(
            f"axis_name must name an axis of a surrounding jax.shard_map, got {axis_name!r}"
        ) from None
    check_names("ring_attention", options)
    given: Options = {**options, "return_residual": return_residual}
    if given.get("bias") is not None:
        raise TypeError("ring_attention takes no bias: use alibi_slopes or score_mod")
    if value is None or given.get("value_size") is not None:
        raise TypeError(
            "ring_attention takes no value_size, and value must be an array: for a latent, give "
            "key[..., :value_size]"
        )
    call = parse(query, key, value, given, shards=tokens.shards, ring=axis_name)
    _check(call, tokens)
    call = flax_caller.checked(call, given, inspect.currentframe())

    device = lax.axis_index(axis_name)
    visibility = call.visibility
    of_whole = jax.tree.leaves((visibility.query_offset, visibility.lengths, visibility.counts()))
    call = call.spoiling(*(shard_axes.differs_along(axis_name, x) for x in of_whole))
    pairs = zip(visibility.lengths, call.sizes.lengths, strict=True)
    lengths: Any = tuple(None if x is None else tokens.share(x, device, n) for x, n in pairs)
    call = dataclasses.replace(call, visibility=dataclasses.replace(visibility, lengths=lengths))
    passes = functools.partial(DifferentiatedRing, axis_name=axis_name, order=tokens)
    return serve(vary_alike((call, device))[0], passes)


def _check(call: Call, order: Order) -> None:
    counts = call.sizes.lengths
    if call.forward_mode:
        raise ValueError("ring_attention has only reverse mode: forward_mode must be False")
    if call.batch_invariant:
        raise ValueError("ring_attention sums by device: batch_invariant must be False")
    if call.kv.is_quantised(call.query.dtype):
        raise TypeError(
            f"ring_attention takes key and value in query's dtype, {call.query.dtype}, and no "
            "key_scale or value_scale"
        )
    if call.symbolic_size:
        return
    for name, count in zip(("query", "key"), counts, strict=True):
        if count % order.chunks:
            raise ValueError(f'with order="zigzag", {name} needs an even length here, got {count}')
        if count * order.shards > INT32_MAX:
            raise ValueError(f"{name} must have fewer than 2**31 tokens on all devices together")
    for name, function, first in call.functions if order.shards > 1 else ():
        lookups.check_ring_tokens(name, function, first + QUERY, counts)
    queries, keys = (count // order.chunks for count in counts)
    for part in _masks.atoms(call.visibility.mask):
        part.check_ring((queries, keys))
