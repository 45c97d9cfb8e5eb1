"""Dense attention and its gradients in float64 NumPy, to check the back ends against.

It shares no code with them: not the masks, not the schedule, not JAX's differentiation.
"""

from typing import Any, NamedTuple

import numpy as np


class Reference(NamedTuple):
    out: np.ndarray
    lse: np.ndarray
    d_query: np.ndarray
    d_key: np.ndarray
    d_value: np.ndarray
    largest_logit: float


def visible(
    B: int,
    T: int,
    S: int,
    N: int = 1,
    *,
    mask: Any = None,
    segment_ids: Any = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    query_offset: Any = 0,
) -> np.ndarray:
    """Whether each query sees each key, [B, 1 or N, T, S].

    `mask` is a function of batch row, head, query row, query position and key.
    """

    def per_row(x: Any) -> np.ndarray:
        return np.asarray(x, np.int64).reshape(-1, 1, 1, 1)

    row, j = np.arange(T)[:, None], np.arange(S)
    i = row + per_row(query_offset)
    seen = np.ones((B, 1, T, S), bool)
    if is_causal:
        seen &= j <= i
    window = local_window_size
    left, right = window if np.ndim(window) else (window, window)
    if left is not None:
        seen &= j >= i - per_row(left)
    if right is not None:
        seen &= j <= i + per_row(right)
    if query_seq_lengths is not None:
        seen &= row < per_row(query_seq_lengths)
    if key_value_seq_lengths is not None:
        seen &= j < per_row(key_value_seq_lengths)
    if segment_ids is not None:
        ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        ids = ids[..., None, :, None]
        seen &= (ids == key_ids[..., None, None, :]) & (ids >= 0)
    if mask is not None:
        seen = seen & mask(per_row(range(B)), np.arange(N)[:, None, None], row, i, j)
    return seen


def reference(
    query: Any, key: Any, value: Any, d_out: Any, d_lse: Any = 0, scale: Any = None, **masking: Any
) -> Reference:
    """Attention on [B, T, N, H] arrays, and the gradients for the cotangents of out and lse."""
    q, k, v, do = (np.asarray(x).astype(np.float64) for x in (query, key, value, d_out))
    (B, T, N, H), (_, S, K, _) = q.shape, k.shape
    d_lse = np.broadcast_to(np.asarray(d_lse, np.float64), (B, T, N))
    scale = 1 / np.sqrt(H) if scale is None else float(scale)
    seen = np.broadcast_to(visible(B, T, S, N, **masking), (B, N, T, S))

    out, lse = np.zeros_like(do), np.full((B, T, N), -np.inf)
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    largest = 0.0
    for b, n in np.ndindex(B, N):
        # Tokens that take no part are never read, so they may hold anything.
        i, j = np.flatnonzero(seen[b, n].any(1)), np.flatnonzero(seen[b, n].any(0))
        if not len(i):
            continue
        rows, keys, mask = (b, i, n), (b, j, n // (N // K)), seen[b, n][np.ix_(i, j)]
        logits = scale * q[rows] @ k[keys].T
        largest = max(largest, np.abs(logits).max(where=mask, initial=0))
        logits[~mask] = -np.inf
        top = logits.max(1, keepdims=True)
        p = np.exp(logits - top)
        total = p.sum(1, keepdims=True)
        p /= total
        out[rows], lse[rows] = p @ v[keys], (top + np.log(total))[:, 0]
        dp = do[rows] @ v[keys].T
        ds = scale * p * (dp - (p * dp).sum(1, keepdims=True) + d_lse[rows][:, None])
        dq[rows] = ds @ k[keys]
        dk[keys] += ds.T @ q[rows]
        dv[keys] += p.T @ do[rows]
    return Reference(out, lse, dq, dk, dv, float(largest))
