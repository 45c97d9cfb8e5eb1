"""`paged_attention`: attention over a cache whose keys and values lie in pages."""

from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api.call import Call, parse_with
from jflash._api.operands import paged_key_values
from jflash._api.options import DEFAULTS, Function, Options, VarlenOptions, spelled_out
from jflash._api.serve import serve
from jflash._api.varlen import check_packed_options, parse_boundaries
from jflash._checks import Integers
from jflash._jax.numbers import INT32_MAX, is_symbolic
from jflash._problem.key_values import TOO_MANY_SLOTS


def _causal_by_default(function: Function) -> Function:
    return spelled_out(function, DEFAULTS | {"is_causal": True})


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    cu_seqlens_q: Integers | None = ...,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    **options: Unpack[VarlenOptions],
) -> jax.Array: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    cu_seqlens_q: Integers | None = ...,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    cu_seqlens_q: Integers | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, ...]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    cu_seqlens_q: Integers | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...


@_causal_by_default
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    cu_seqlens_q: Integers | None = None,
    *,
    return_residual: bool = False,
    return_max_logits: bool = False,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, ...]:
    """`attention_varlen` for serving: each sequence's keys and values lie in pages of a pool.

    A sequence's queries are its last positions. Decoding steps, prompts and chunks of prompts mix
    in one call. New values in the table, the lengths and the boundaries never recompile. It has no
    gradient.

    Args:
      query: [tokens, N, H].
      key_pages: [pages, page size, K, H], in the queries' dtype or in 8 bits. Any page size works.
        Multiples of 16 are the fastest. A GPU pads a copy of the pool unless H is a multiple of 8,
        or in 8 bits of 16.
      value_pages: [pages, page size, K, Hv]. None, with the option `value_size`, if the values
        are the first columns of `key_pages`. That one pool is then read in place.
      page_table: Integers [sequences, most pages]. Key j of sequence b is in slot `j % page size`
        of the page `page_table[b, j // page size]`. Sequences may share pages. Slots that no query
        sees may hold anything, and so may the entries for pages with only such slots. Any other
        entry outside the pool makes that sequence's output NaN.
      key_value_seq_lengths: Integers [sequences]. The keys of each, with those of its queries.
        A query that this puts before the first key sees none, and its output is 0.
      cu_seqlens_q: Integers [sequences + 1], as in `attention_varlen`. None gives each sequence
        one query, and is the fastest way to decode.
      return_residual: Whether to return the logits' log-sum-exp too.
      return_max_logits: Whether to return each head's largest logit too, as QK-clip needs it.
      **options: Those of `attention_varlen`, but `is_causal` is True unless it is given.
        `key_scale` and `value_scale` broadcast to [pages, page size, K].

    Returns:
      The output, [tokens, N, Hv]. With `return_residual`, also lse, [tokens, N]. With
      `return_max_logits`, last, float32 [N] for all sequences together.

    Examples:
      >>> import jax.numpy as jnp, jflash
      >>> query, pool = jnp.ones((2, 8, 64)), jnp.ones((10, 16, 2, 64))
      >>> table = jnp.array([[7, 2, 5], [3, -1, -1]])
      >>> jflash.paged_attention(query, pool, pool, table, jnp.array([40, 9])).shape
      (2, 8, 64)
    """
    check_packed_options("paged_attention", options)
    given: Options = {"is_causal": True, **options}
    given |= {"return_residual": return_residual, "return_max_logits": return_max_logits}
    pools = key_pages, value_pages
    return serve(parse_paged(query, pools, page_table, key_value_seq_lengths, cu_seqlens_q, given))


def parse_paged(
    query: Any,
    pools: tuple[Any, Any],
    page_table: Any,
    key_value_seq_lengths: Any,
    cu_seqlens_q: Any,
    options: Options,
    *,
    is_joint: bool = False,
) -> Call:
    """With `is_joint`, each key in the first pool is followed by its value. The second is None."""
    table = parse_page_table("page_table", page_table)
    kv = paged_key_values(query, *pools, table, options, is_joint)
    sequences = table.shape[0]
    capacity = kv.sizes(query).S
    if not is_symbolic(capacity) and capacity >= TOO_MANY_SLOTS:
        raise ValueError(f"page_table must give a sequence fewer than 2**30 keys, got {capacity}")
    name = "key_value_seq_lengths"
    lengths = _checks.integers(name, key_value_seq_lengths, 0, capacity)
    if np.shape(lengths) != (sequences,):
        raise ValueError(
            f"{name} must have a length for each of page_table's {sequences} sequences, "
            f"got shape {np.shape(lengths)}"
        )
    if cu_seqlens_q is None:
        if query.shape[0] != sequences:
            raise ValueError(
                f"without cu_seqlens_q, query must have one token for each of page_table's "
                f"{sequences} sequences, got {query.shape[0]}"
            )
    else:
        cu_seqlens_q = parse_boundaries("cu_seqlens_q", cu_seqlens_q, query)
        if cu_seqlens_q.shape != (sequences + 1,):
            raise ValueError(
                f"cu_seqlens_q must have one more entry than page_table's {sequences} sequences, "
                f"got {cu_seqlens_q.shape[0]}"
            )
    return parse_with(query, kv, options, boundaries=(cu_seqlens_q, None), paged_lengths=lengths)


def parse_page_table(name: str, given: Any) -> Any:
    table = _checks.array_of(name, given, "an integer array", jnp.integer)
    if table.ndim != 2:
        raise ValueError(f"{name} must be [sequences, most pages], got shape {table.shape}")
    if isinstance(table, np.ndarray) and not np.can_cast(table.dtype, np.int32):
        # JAX would drop the upper bits, which could bring a wrong entry into the pool.
        return np.where((table < 0) | (table > INT32_MAX), INT32_MAX, table).astype(np.int32)
    return table
