"""The interface of JAX's TPU kernel `ragged_paged_attention`, on `paged_attention`'s kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api.options import Options
from jflash._api.paged import parse_page_table, parse_paged
from jflash._api.serve import serve
from jflash._api.varlen import parse_boundaries
from jflash._checks import Integers, Real
from jflash._jax.numbers import accumulator_dtype, as_int32
from jflash._jax.opaque import opaque
from jflash._problem.key_values import QUANTISED, is_pool_dtype
from jflash._static import StaticFloat, StaticInt

DEFAULT_MASK_VALUE = -0.7 * float(np.finfo(np.float32).max)
#: A `mask_value` above this is not just a way to write -inf: hidden keys could get some weight.
_GREATEST_MASK_VALUE = -1e4


def ragged_paged_attention(
    q: ArrayLike,
    kv_pages: ArrayLike,
    kv_lens: Integers,
    page_indices: Integers,
    cu_q_lens: Integers,
    num_seqs: Integers,
    *,
    sm_scale: ArrayLike = 1.0,
    sliding_window: int | None = None,
    soft_cap: Real | None = None,
    mask_value: Real | None = DEFAULT_MASK_VALUE,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> jax.Array:
    """Causal `paged_attention` over one pool that holds both the keys and the values.

    Args:
      q: [tokens, N, H]. It is cast to the pool's dtype, unless that has 8 bits.
      kv_pages: [pages, page size, 2 K, H]. Head 2 k holds keys, and head 2 k + 1 their values.
      kv_lens: Integers [sequences]. The keys of each, with those of its queries.
      page_indices: Integers [sequences, most pages], as `paged_attention`'s `page_table`.
      cu_q_lens: Integers [sequences + 1]. Where each sequence's queries start, and the last end.
      num_seqs: Integers [1]. How many sequences are in use. The later entries of the three arrays
        above may hold anything.
      sm_scale: Multiplies the scores. The default is 1, and not H ** -0.5.
      sliding_window: How many keys a query sees, its own included.
      soft_cap: Turns a logit x into `soft_cap * tanh(x / soft_cap)`.
      mask_value: None, or at most -10,000. A hidden key has no weight, whatever this is.
      k_scale: A scalar that multiplies the keys.
      v_scale: A scalar that multiplies the values.
      num_kv_pages_per_block: It tunes the TPU's kernel, and has no effect.
      num_queries_per_block: The same.
      vmem_limit_bytes: The same.

    Returns:
      The output, with the shape and dtype of `q`. It is 0 after the last sequence in use.
    """
    del num_kv_pages_per_block, num_queries_per_block, vmem_limit_bytes
    dtype = _check_tensors(q, kv_pages)
    table = parse_page_table("page_indices", page_indices)
    integers = _checked_integers(q, kv_pages, table, kv_lens, cu_q_lens, num_seqs)
    _check_mask_value(mask_value)
    options: Options = {
        "scale": _checks.factor("sm_scale", sm_scale, dtype),
        "local_window_size": _window(sliding_window),
        "logits_soft_cap": _soft_cap(soft_cap),
    }
    k_scale, v_scale = (
        None if x is None else _checks.factor(name, x, dtype)
        for name, x in (("k_scale", k_scale), ("v_scale", v_scale))
    )
    return _attend(q, kv_pages, table, *integers, k_scale, v_scale, options)


@jax.jit  # Outside a program, the reshape would copy the pool.
def _attend(
    q: jax.Array,
    kv_pages: jax.Array,
    table: jax.Array,
    kv_lens: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    k_scale: Any,
    v_scale: Any,
    options: Options,
) -> jax.Array:
    *slots, heads, H = kv_pages.shape
    # In two steps, which JAX can follow when the heads are sharded.
    pool = kv_pages.reshape(*slots, heads // 2, 2, H).reshape(*slots, heads // 2, 2 * H)
    count = as_int32(num_seqs)[0]
    sequences = len(table)
    place = jnp.arange(sequences + 1, dtype=jnp.int32)
    lengths = jnp.where(place[:-1] < count, as_int32(kv_lens), 0)
    boundaries = as_int32(cu_q_lens).at[jnp.minimum(place, count)].get(mode="clip")
    # A negative length makes its sequence's output NaN.
    lengths = jnp.where(opaque(jnp.diff(boundaries)) > lengths, -1, lengths)

    wide = accumulator_dtype(q.dtype)
    scale, k_scale, v_scale = jax.tree.map(
        lambda x: x.astype(wide), (options["scale"], k_scale, v_scale)
    )
    options = options | {"is_causal": True, "scale": scale}
    query = q
    if pool.dtype in QUANTISED:
        options |= {"key_scale": k_scale, "value_scale": v_scale}
        v_scale = None
    else:  # Only 8 bits take scales. Attention is linear in both, so they can move.
        query = q.astype(pool.dtype)
        if k_scale is not None:
            options["scale"] = scale * k_scale
    call = parse_paged(query, (pool, None), table, lengths, boundaries, options, is_joint=True)
    out = serve(call.spoiling((count < 0) | (count > sequences)))
    if v_scale is not None:
        out = out.astype(wide) * v_scale
    return out.astype(q.dtype)


def _check_tensors(q: Any, kv_pages: Any) -> jnp.dtype:
    """Returns the queries' dtype."""
    _checks.check_float_array("q", q)
    _checks.check_array("kv_pages", kv_pages)
    if not is_pool_dtype(kv_pages.dtype):
        wanted = "float8_e4m3fn, float8_e5m2, int8 or a float of 16 bits or more"
        raise TypeError(f"kv_pages must be {wanted}, got {kv_pages.dtype}")
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, head size], got shape {q.shape}")
    _, N, H = q.shape
    if kv_pages.ndim != 4 or kv_pages.shape[3] != H or not kv_pages.shape[1]:
        wanted = f"[pages, page size, 2 * key heads, {H}]"
        raise ValueError(f"kv_pages must be {wanted}, got shape {kv_pages.shape}")
    K, odd = divmod(kv_pages.shape[2], 2)
    if odd or not K or N % K:
        raise ValueError(
            f"kv_pages must have a head of keys and one of values for each group of q's {N} heads, "
            f"got shape {kv_pages.shape}"
        )
    return q.dtype


def _checked_integers(
    q: Any, kv_pages: Any, table: Any, kv_lens: Any, cu_q_lens: Any, num_seqs: Any
) -> tuple[Any, Any, Any]:
    """The last three as arrays. Only the entries in use are checked, if they are known."""
    sequences, most_pages = table.shape

    def vector(name: str, x: Any, size: int) -> Any:
        x = _checks.array_of(name, x, "an integer array", jnp.integer)
        if x.shape != (size,):
            raise ValueError(f"{name} must have the shape ({size},), got {x.shape}")
        return x

    kv_lens = vector("kv_lens", kv_lens, sequences)
    cu_q_lens = vector("cu_q_lens", cu_q_lens, sequences + 1)
    num_seqs = _checks.integers("num_seqs", vector("num_seqs", num_seqs, 1), 0, sequences)
    if _checks.is_concrete(num_seqs):
        (count,) = np.asarray(num_seqs).tolist()
        if _checks.is_concrete(kv_lens):
            capacity = most_pages * kv_pages.shape[1]
            _checks.integers("kv_lens", np.asarray(kv_lens)[:count], 0, capacity)
        if _checks.is_concrete(cu_q_lens):
            parse_boundaries("cu_q_lens", np.asarray(cu_q_lens)[: count + 1], q)
        if _checks.is_concrete(kv_lens) and _checks.is_concrete(cu_q_lens):
            queries, keys = np.diff(np.asarray(cu_q_lens)[: count + 1]), np.asarray(kv_lens)[:count]
            if (queries > keys).any():
                raise ValueError(f"kv_lens must count the queries too, {queries}, got {keys}")
    return kv_lens, cu_q_lens, num_seqs


def _window(size: int | None) -> tuple[StaticInt, None] | None:
    if size is None:
        return None
    return StaticInt(_checks.static_int("sliding_window", size, 1) - 1), None


def _soft_cap(cap: Real | None) -> StaticFloat | None:
    if cap is None:
        return None
    size = abs(_checks.static_float("soft_cap", cap))  # Its sign cancels.
    if not 0 < size < np.inf:
        raise ValueError(f"soft_cap must be finite and not 0 (None is no cap), got {cap}")
    return StaticFloat(size)


def _check_mask_value(value: Real | None) -> None:
    if value is not None and not _checks.static_float("mask_value", value) <= _GREATEST_MASK_VALUE:
        raise ValueError(
            f"mask_value must be None or at most {_GREATEST_MASK_VALUE:g}, since a hidden key "
            f"never has a weight, got {value}"
        )
