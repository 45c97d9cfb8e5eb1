"""Dense attention and its gradients in float64 NumPy, to check the back ends against.

It shares no code with them: not the masks, not the schedule, not JAX's differentiation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: A float32 sum may miss by this share of its terms' sizes.
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


class Reference(NamedTuple):
    out: np.ndarray
    lse: np.ndarray
    d_query: np.ndarray
    d_key: np.ndarray
    d_value: np.ndarray
    d_terms: dict[str, np.ndarray]
    #: Given `delta_error`: how far float32's roundings may move each element of each result.
    leeway: "Reference | None" = None


class ScoreMod(NamedTuple):
    """`function(score, b, n, i, j, *values)`, with a value from each of `arrays`.

    `places` has a function of (b, n, i, j) for each array, which says where to read it.
    """

    function: Callable[..., Any]
    arrays: dict[str, Any]
    places: dict[str, Callable[..., Any]]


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

    `mask` is a function of batch row, head, query row, query position and key. Its attribute
    `padding`, if it has one, tells the queries that it makes padding.
    """

    def per_row(x: Any) -> np.ndarray:
        return np.asarray(x, np.int64).reshape(-1, 1, 1, 1)

    row = np.arange(T)[:, None]
    j = np.arange(S)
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
    query: Any,
    key: Any,
    value: Any,
    d_out: Any,
    d_lse: Any = 0,
    scale: Any = None,
    *,
    bias: Any = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: Any = None,
    score_mod: ScoreMod | None = None,
    sinks: Any = None,
    dropout: Any = 1,
    delta_error: Callable[[np.ndarray], np.ndarray] | None = None,
    d_scores_error: Callable[[np.ndarray], np.ndarray] | None = None,
    **masking: Any,
) -> Reference:
    """Attention on [B, T, N, H] arrays, and the gradients for the cotangents of out and lse.

    `dropout` multiplies the weights, [B, N, T, S]. `delta_error` asks for the leeway: it says how
    far from the true output the one may be that delta is made from. `d_scores_error` adds to it
    errors in dS that are independent of each other, as roundings are.
    """
    q, k, v, do = map(_wide, (query, key, value, d_out))
    B, T, N, H = q.shape
    _, S, K, _ = k.shape
    d_lse = np.broadcast_to(_wide(d_lse), (B, T, N))
    scale = 1 / np.sqrt(H) if scale is None else float(scale)
    seen = visible(B, T, S, N, **masking) & (bias is None or _wide(bias) != -np.inf)
    seen, dropout = (np.broadcast_to(x, (B, N, T, S)) for x in (seen, dropout))
    offsets = np.broadcast_to(masking.get("query_offset", 0), B).astype(np.int64)
    terms = _ExactTerms(
        logits_soft_cap, score_mod, bias=bias, alibi_slopes=alibi_slopes, sinks=sinks
    )
    is_real = _real_queries(B, T, **masking)

    def zeros() -> Reference:
        d_terms = {name: np.zeros_like(x) for name, x in terms.arrays.items()}
        out, dq, dk, dv = map(np.zeros_like, (do, q, k, v))
        return Reference(out, np.zeros((B, T, N)), dq, dk, dv, d_terms)

    exact, leeway = zeros(), zeros()
    exact.lse[...] = -np.inf
    for b, n in np.ndindex(B, N):
        # Tokens that take no part are never read, so they may hold anything.
        i, j = np.flatnonzero(seen[b, n].any(1)), np.flatnonzero(seen[b, n].any(0))
        sink = -np.inf if sinks is None else terms.arrays["sinks"][n]
        exact.lse[b, is_real[b], n] = sink
        rows = b, i, n
        keys = b, j, n // (N // K)
        mask = seen[b, n][np.ix_(i, j)]
        scores = scale * q[rows] @ k[keys].T
        gains = dropout[b, n][np.ix_(i, j)]
        with np.errstate(all="ignore"):
            logits, slopes = terms.logits(scores, b, n, i[:, None], int(offsets[b]), j[None])
            logits = np.where(mask, logits, -np.inf)
            top = logits.max(1, keepdims=True, initial=sink)
            top[top == -np.inf] = 0
            total = np.exp(logits - top).sum(1, keepdims=True) + np.exp(sink - top)
            p = np.exp(logits - top) / np.where(total == 0, 1, total)
            exact.out[rows] = (p * gains) @ v[keys]
            exact.lse[rows] = (top + np.log(total))[:, 0]
            dp = gains * (do[rows] @ v[keys].T)
            delta = (p * dp).sum(1, keepdims=True) - d_lse[rows][:, None]
            ds = scale * slopes.pull_back(p * (dp - delta), exact.d_terms)
        exact.d_query[rows] = ds @ k[keys]
        exact.d_key[keys] += ds.T @ q[rows]
        exact.d_value[keys] += (p * gains).T @ do[rows]
        if sink > -np.inf:
            real = b, is_real[b], n
            d_sink = d_lse[real] - (exact.out[real] * do[real]).sum(1)
            exact.d_terms["sinks"][n] += np.exp(sink - exact.lse[real]) @ d_sink
        if delta_error is None or not mask.size:
            continue
        if d_scores_error is not None:
            squares = np.where(p > 0, scale * d_scores_error(ds / (scale or 1)), 0) ** 2
            leeway.d_query[rows] = np.sqrt(squares @ k[keys] ** 2)
            leeway.d_key[keys] += np.sqrt(squares.T @ q[rows] ** 2)

        # The same steps on magnitudes, from the errors of the logits and of dP - delta.
        aq, ak, av, ado = (np.abs(x) for x in (q[rows], k[keys], v[keys], do[rows]))
        with np.errstate(all="ignore"):
            sizes = np.abs(logits) + np.abs(slopes.by_score * scale) * (aq @ ak.T)
            errors = np.where(logits > -np.inf, _ROUNDING * sizes, 0)
            sinks_too = np.pad(logits, ((0, 0), (0, 1)), constant_values=sink) - top
            moved = _moved(sinks_too - np.log(total), np.pad(errors, ((0, 0), (0, 1))))
            moved, of_sink = moved[:, :-1], moved[:, -1]
            dp_sizes = _ROUNDING * gains * (ado @ av.T)
            missed = (moved * np.abs(dp) + p * dp_sizes).sum(1) + _ROUNDING * np.abs(d_lse[rows])
            missed += (ado * delta_error(exact.out[rows])).sum(1)
            d_logits = moved * np.abs(dp - delta) + (p + moved) * (dp_sizes + missed[:, None])
            ds = abs(scale) * slopes.magnitudes().pull_back(d_logits, leeway.d_terms)
        leeway.out[rows] = (moved * gains) @ av
        leeway.lse[rows] = ((p + moved) * errors).sum(1)
        leeway.d_query[rows] += ds @ ak
        leeway.d_key[keys] += ds.T @ aq
        leeway.d_value[keys] += (moved * gains).T @ ado
        if sink > -np.inf:
            weights = np.exp(sink - exact.lse[rows])
            leeway.d_terms["sinks"][n] += of_sink @ np.abs(delta[:, 0]) + weights @ missed
    return exact._replace(leeway=None if delta_error is None else leeway)


def _moved(log_weights: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """How far each weight can move if each logit is off by its error: not at all if one wins."""
    is_top = np.arange(errors.shape[1]) == log_weights.argmax(1, keepdims=True)
    raised = log_weights + errors + errors[is_top][:, None]
    others = np.where(is_top, 0, np.nan_to_num(np.exp(raised.clip(max=0)) - np.exp(log_weights)))
    return np.where(is_top, others.sum(1, keepdims=True), others)


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def _real_queries(
    B: int,
    T: int,
    query_seq_lengths: Any = None,
    segment_ids: Any = None,
    mask: Any = None,
    **_: Any,
) -> np.ndarray:
    ids = segment_ids[0] if isinstance(segment_ids, tuple) else segment_ids
    length = np.reshape(T if query_seq_lengths is None else query_seq_lengths, (-1, 1))
    is_real = (np.arange(T) < length) & (ids is None or ids >= 0)
    return np.broadcast_to(is_real & np.logical_not(getattr(mask, "padding", False)), (B, T))


class _Slopes(NamedTuple):
    """The logits' derivative by the scores, and where each array is read with that by it."""

    by_score: Any
    reads: dict[str, tuple[Any, Any]]

    def magnitudes(self) -> "_Slopes":
        reads = {name: (at, np.abs(slope)) for name, (at, slope) in self.reads.items()}
        return _Slopes(np.abs(self.by_score), reads)

    def pull_back(self, d_logits: np.ndarray, gradients: dict[str, np.ndarray]) -> np.ndarray:
        """Adds to the arrays' gradients, and returns the scores' cotangent."""
        for name, (at, slope) in self.reads.items():
            total = gradients[name]
            part = np.where(d_logits == 0, 0, d_logits * slope)
            flat = np.broadcast_to(np.arange(total.size).reshape(total.shape)[at], part.shape)
            total += np.bincount(flat.ravel(), part.ravel(), total.size).reshape(total.shape)
        return np.where(d_logits == 0, 0, d_logits * self.by_score)


class _ExactTerms:
    """Turns one head's scores into logits."""

    def __init__(self, cap: float | None, score_mod: ScoreMod | None, **arrays: Any) -> None:
        self.cap, self.score_mod = cap, score_mod
        arrays |= score_mod.arrays if score_mod else {}
        self.arrays = {name: _wide(x) for name, x in arrays.items() if x is not None}

    def logits(self, scores: np.ndarray, b: int, n: int, row: Any, offset: int, j: Any) -> Any:
        """Also returns their `_Slopes`."""
        i = row + offset
        logits = scores
        by_score = 1.0
        reads: dict[str, tuple[Any, Any]] = {}  # Where each array is read, and the derivative.
        if self.cap is not None:
            logits = self.cap * np.tanh(scores / self.cap)
            by_score = np.cosh(scores / self.cap) ** -2
        if (bias := self.arrays.get("bias")) is not None:
            pairs = zip((b, n, row, j)[::-1], bias.shape[::-1], strict=False)
            reads["bias"] = tuple(at * (size > 1) for at, size in pairs)[::-1], 1.0
        if "alibi_slopes" in self.arrays:
            reads["alibi_slopes"] = (n,), -np.abs(i - j)
        logits = logits + sum(self.arrays[name][at] * slope for name, (at, slope) in reads.items())
        if self.score_mod is not None:
            function, _, places = self.score_mod
            where = {name: place(b, n, i, j) for name, place in places.items()}
            inputs = [logits, *(self.arrays[name][at] for name, at in where.items())]
            logits, by_logit, *by_value = _differenced(
                lambda logit, *values: function(logit, b, n, i, j, *values), inputs
            )
            by_score = by_score * by_logit
            reads = {name: (at, slope * by_logit) for name, (at, slope) in reads.items()}
            reads |= dict(zip(where, zip(where.values(), by_value, strict=True), strict=True))
        return logits, _Slopes(by_score, reads)


def _differenced(function: Callable[..., Any], inputs: list[Any]) -> list[Any]:
    """An elementwise function's value, and then its central differences in each input."""
    step = 1e-7
    results = [function(*inputs)]
    for place, x in enumerate(inputs):
        ahead, behind = (
            function(*inputs[:place], x + h, *inputs[place + 1 :]) for h in (step, -step)
        )
        results.append((ahead - behind) / (2 * step))
    return results
