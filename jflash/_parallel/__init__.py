"""`context_parallel_attention`: attention on sharded tokens, by the strategy that costs least."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias, Unpack, overload

import jax
from jax.typing import ArrayLike

from jflash._api.call import Call
from jflash._api.options import Options, RingOptions, check_names, spelled_out
from jflash._jax.debugging import checked, unchecked
from jflash._jax.sharding import vary_alike
from jflash._masks import Mask as Mask
from jflash._parallel.agreement import agreed
from jflash._parallel.choice import STRATEGIES, choose
from jflash._parallel.moves import Devices
from jflash._parallel.strategies import Strategy
from jflash._ring.arguments import parse_shares

#: Editors offer these names. A `str` from a configuration passes too, and is checked in the call.
StrategyName: TypeAlias = Literal["ring", "all_to_all", "all_gather"] | str


@overload
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: StrategyName | None = ...,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    **options: Unpack[RingOptions],
) -> jax.Array: ...


@overload
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: StrategyName | None = ...,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: StrategyName | None = ...,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: bool = ...,
    return_max_logits: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, ...]: ...


@overload
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: StrategyName | None = ...,
    order: Literal["contiguous", "zigzag"] | str = ...,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...


@spelled_out
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    strategy: StrategyName | None = None,
    order: Literal["contiguous", "zigzag"] | str = "contiguous",
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, ...]:
    """`attention` inside `jax.shard_map`, on a sequence that is sharded along `axis_name`.

    The devices share the work evenly, under a causal mask too. All strategies compute the same.

    Args:
      query: This device's queries, [..., T / shards, N, H].
      key: Its keys, [..., S / shards, K, H].
      value: Its values, [..., S / shards, K, Hv].
      axis_name: The mesh axis that the tokens are sharded along, or several in the mesh's order.
      strategy: "all_to_all" (Ulysses) gives each device all tokens of some heads, and needs N to
        be a multiple of the shards. "all_gather" gives each device all keys at once, and "ring"
        one shard's at a time. None takes the cheapest that can serve, by the guide's cost model.
      order: "contiguous" if the sequence was sharded as it stands. "zigzag" if it went through
        `to_zigzag` first, which spares "ring" and "all_gather" a transfer under a causal mask.
      return_residual: Whether to return the logits' log-sum-exp too.
      return_max_logits: Whether to return each head's largest logit too, as QK-clip needs it.
      **options: Those of `attention`, apart from `bias`, boolean arrays, `forward_mode`,
        `batch_invariant`, `value_size` and the scales of 8-bit keys. Segment ids are this device's
        own. All others describe the whole sequence, and give NaN if they differ between the
        devices. The first device's `dropout_key` serves all.

    Returns:
      This device's share of what `attention` returns for the whole sequence. The largest logits
      are those of the whole sequence, and the same on all devices.

    Raises:
      TypeError: An argument has the wrong type or dtype.
      ValueError: An argument has a wrong shape or value, or the named strategy cannot serve.

    Examples:
      >>> import jax, jflash
      >>> mesh, spec = jax.make_mesh((jax.device_count(),), ("tokens",)), jax.P(None, "tokens")
      >>> @jax.jit
      ... @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
      ... def attend(q, k, v):
      ...     return jflash.context_parallel_attention(q, k, v, axis_name="tokens", is_causal=True)
      >>> x = jax.device_put(jax.numpy.ones((1, 384, 8, 64)), jax.NamedSharding(mesh, spec))
      >>> attend(x, x, x).shape
      (1, 384, 8, 64)
    """
    name = "context_parallel_attention"
    check_names(name, options)
    if strategy is not None and not (isinstance(strategy, str) and strategy in STRATEGIES):
        raise ValueError(f"strategy must be None or one of {list(STRATEGIES)}, got {strategy!r}")
    given: Options = {**options}
    given |= {"return_residual": return_residual, "return_max_logits": return_max_logits}
    call, axis_name, tokens = parse_shares(
        name, query, key, value, axis_name, order, given, inspect.currentframe()
    )
    chosen = choose(strategy, call, Devices(axis_name, tokens))
    with unchecked():
        results = _run(chosen, agreed(call, axis_name))
    (out, *others), structure = jax.tree.flatten(results)
    return jax.tree.unflatten(structure, [checked(out, "jflash's attention"), *others])


@functools.partial(jax.jit, static_argnums=0)
def _run(strategy: Strategy, call: Call) -> Any:
    call, _ = vary_alike((call, strategy.devices.index()))
    return strategy.serve(call)
