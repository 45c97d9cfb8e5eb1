"""`ring_attention`: attention on a sequence whose tokens are spread over devices."""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
from jax import lax
from jax.typing import ArrayLike

from jflash._api.call import Call
from jflash._api.options import Options, RingOptions, check_names, spelled_out
from jflash._api.serve import serve
from jflash._jax.sharding import vary_alike
from jflash._masks import Mask as Mask
from jflash._ring.arguments import parse_shares
from jflash._ring.derivatives import differentiated
from jflash._ring.order import Order
from jflash._ring.passes import Ring
from jflash._ring.results import finished


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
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
    return_max_logits: Literal[False] = ...,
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
    return_residual: bool = ...,
    return_max_logits: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, ...]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...


@spelled_out
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    order: Literal["contiguous", "zigzag"] | str = "contiguous",
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, ...]:
    """`attention` inside `jax.shard_map`, on a sequence that is sharded along `axis_name`.

    Keys and values pass from device to device while the kernels run, forward and backward. A
    device's memory follows its own share of the tokens. Each query stays on its device, whereas
    `context_parallel_attention` may move it to save bytes or to balance the work.

    Args:
      query: This device's queries, [..., T / shards, N, H].
      key: Its keys, [..., S / shards, K, H].
      value: Its values, [..., S / shards, K, Hv].
      axis_name: The mesh axis that the tokens are sharded along, or several in the mesh's order.
      order: "contiguous" if the sequence was sharded as it stands. "zigzag" if it went through
        `to_zigzag` first, which gives each device the same work under a causal mask.
      return_residual: Whether to return the logits' log-sum-exp too.
      return_max_logits: Whether to return each head's largest logit too, as QK-clip needs it.
      **options: Those of `attention`, apart from `bias`, boolean arrays, `forward_mode`,
        `batch_invariant`, `value_size` and the scales of 8-bit keys. Segment ids are this device's
        own. Positions, lengths and layouts are those of the whole sequence.

    Returns:
      This device's share of what `attention` returns for the whole sequence. The largest logits
      are those of the whole sequence, and the same on all devices.

    Examples:
      >>> import functools, jax, jflash
      >>> mesh, spec = jax.make_mesh((jax.device_count(),), ("tokens",)), jax.P(None, "tokens")
      >>> ring = functools.partial(jflash.ring_attention, axis_name="tokens", is_causal=True)
      >>> x = jax.device_put(jax.numpy.ones((1, 384, 2, 64)), jax.NamedSharding(mesh, spec))
      >>> jax.jit(jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec))(x, x, x).shape
      (1, 384, 2, 64)
    """
    check_names("ring_attention", options)
    given: Options = {**options}
    given |= {"return_residual": return_residual, "return_max_logits": return_max_logits}
    call, axis_name, tokens = parse_shares(
        "ring_attention", query, key, value, axis_name, order, given, inspect.currentframe()
    )
    return finished(around_a_ring(call, axis_name, tokens), call, axis_name)


def around_a_ring(call: Call, axis_name: Hashable, order: Order) -> Any:
    """`serve`, for a call on one device's tokens whose lengths are those of the whole sequence."""
    device = lax.axis_index(axis_name)
    queries, keys = map(order.share, call.visibility.lengths, (device, device), call.sizes.lengths)
    visibility = dataclasses.replace(call.visibility, lengths=(queries, keys))
    call, _ = vary_alike((dataclasses.replace(call, visibility=visibility), device))
    return serve(call, differentiated(Ring, axis_name=axis_name, order=order))
