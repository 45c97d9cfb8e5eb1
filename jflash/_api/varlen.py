"""`attention_varlen`: attention within sequences that are packed end to end."""

import inspect
from typing import Any, Literal, Unpack, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api import flax_caller
from jflash._api.call import parse
from jflash._api.operands import arrays_given
from jflash._api.options import Options, RowOptions, VarlenOptions, check_names, spelled_out
from jflash._api.serve import serve
from jflash._checks import Integers

#: `attention`'s options that are per batch row or token.
_NOT_TAKEN = ("bias", *RowOptions.__annotations__)


@overload
def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = ...,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    **options: Unpack[VarlenOptions],
) -> jax.Array: ...


@overload
def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = ...,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, ...]: ...


@overload
def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...


@spelled_out
def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, ...]:
    """`attention` within each of several sequences of different lengths, packed end to end.

    Positions restart in each sequence. Causal masks, windows and ALiBi align at the bottom right,
    as in FlashAttention: a sequence's last query stands at its last key. NaN in one sequence never
    reaches another's output.

    Args:
      query: [total queries, N, H].
      key: [total keys, K, H].
      value: [total keys, K, Hv], or None with the option `value_size`.
      cu_seqlens_q: Integers that rise from 0, and may be traced. Sequence b has the queries from
        `cu_seqlens_q[b]` up to `cu_seqlens_q[b + 1]`, which may be none. Later ones are padding.
      cu_seqlens_k: The same for the keys. The default is `cu_seqlens_q`.
      return_residual: Whether to return the logits' log-sum-exp too.
      return_max_logits: Whether to return each head's largest logit too, as QK-clip needs it.
      **options: Those of `attention` that are not per batch row or token. So `mask` holds no
        `Segments` or boolean arrays. `Blocks` applies within each sequence, and must cover the
        longest. For a mask function, `score_mod` and dropout, b is the sequence.

    Returns:
      The output, [total queries, N, Hv]. With `return_residual`, also lse, [total queries, N].
      With `return_max_logits`, last, float32 [N] for all sequences together.

    Examples:
      >>> import jax.numpy as jnp, jflash
      >>> x = jnp.ones((200, 2, 64))
      >>> jflash.attention_varlen(x, x, x, jnp.array([0, 70, 160]), is_causal=True).shape
      (200, 2, 64)
    """
    check_packed_options("attention_varlen", options)
    given: Options = {**options}
    given |= {"return_residual": return_residual, "return_max_logits": return_max_logits}
    stored = arrays_given(("key", key), ("value", value), given)
    for name, x in {"query": query, **stored}.items():
        _checks.check_array(name, x)
        if np.ndim(x) != 3:
            raise ValueError(f"{name} must be [tokens, heads, head size], got {np.shape(x)}")
    of_queries = parse_boundaries("cu_seqlens_q", cu_seqlens_q, query)
    if cu_seqlens_k is None:
        of_keys = parse_boundaries("cu_seqlens_q, which also serves the keys,", of_queries, key)
    else:
        of_keys = parse_boundaries("cu_seqlens_k", cu_seqlens_k, key)
    if of_keys.shape != of_queries.shape:
        raise ValueError(
            f"cu_seqlens_k must have cu_seqlens_q's shape, {of_queries.shape}, got {of_keys.shape}"
        )
    call = parse(query, key, value, given, boundaries=(of_queries, of_keys))
    return serve(flax_caller.checked(call, given, inspect.currentframe()))


def check_packed_options(function: str, options: VarlenOptions) -> None:
    check_names(function, options)
    for name in _NOT_TAKEN:
        if options.get(name) is not None:
            raise TypeError(f"{function} takes no {name}, which is per batch row or token")


def parse_boundaries(name: str, x: Any, tokens: Any) -> Any:
    x = _checks.integers(name, x, 0, tokens.shape[0])
    if np.ndim(x) != 1 or not x.size:
        raise ValueError(f"{name} must be [sequences + 1], got shape {np.shape(x)}")
    if _checks.is_concrete(x):
        values = np.asarray(x)
        if values[0] or (values[1:] < values[:-1]).any():
            raise ValueError(f"{name} must start at 0 and never fall, got {values}")
    return x
