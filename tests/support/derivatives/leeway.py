"""How far the roundings that docs/guarantees.md allows can move tangents and second derivatives.

It takes the steps of the exact formulas on magnitudes, as the reference does for the gradients.
A name that begins with `t_` is a tangent, and one that begins with `e_` bounds an error.
"""

import numpy as np

from jflash._selfcheck.reference import _ROUNDING, _ExactTerms, _moved, _wide

_TERMS = "bias", "alibi_slopes", "sinks"


def leeway(inputs, tangents, options, plain_options, delta_error, d_scores_error=None):
    """By name: for the tangents of out and lse, and for the curvature by each array.

    `tangents` has an entry for every array and cotangent, and no NaN is among them or the inputs.
    The options are the two that `oracle.meaning` returns. The errors are as in `reference`.
    """
    arrays = dict(zip(inputs._fields, map(_wide, inputs), strict=True))
    tangents = {name: _wide(x) for name, x in tangents.items()}
    (B, T, N, _), (_, S, K, _) = inputs.query.shape, inputs.key.shape
    seen, gains = (np.broadcast_to(plain_options[x], (B, N, T, S)) for x in ("seen", "dropout"))
    offsets = np.broadcast_to(plain_options["offset"], B).astype(np.int64)
    found = {name: np.zeros_like(x) for name, x in tangents.items()}
    found["out"], found["lse"] = found.pop("d_out"), found.pop("d_lse")
    for b, n in np.ndindex(B, N):
        rows, keys = (b, slice(None), n), (b, slice(None), n // (N // K))
        places = {name: keys if name in ("key", "value") else rows for name in arrays}
        own, t_own = ([x[name][at] for name, at in places.items()] for x in (arrays, tangents))
        where = b, n, np.arange(T)[:, None], int(offsets[b]), np.arange(S)[None]
        with np.errstate(all="ignore"):
            logits = _Logits(own, t_own, tangents, options, plain_options["scale"], where)
            head = _of_one_head(
                logits, own, t_own, seen[b, n], gains[b, n], found, delta_error, d_scores_error
            )
        for name, x in head.items():
            found[name][places.get(name, rows)] += x
    return found


class _Logits:
    """One head's logits and their tangents, with the sink as a last column."""

    def __init__(self, own, t_own, tangents, options, scale, where):
        (q, k, *_), (t_q, t_k, *_) = own, t_own
        scores, t_scores = scale * q @ k.T, scale * (t_q @ k.T + q @ t_k.T)

        def after(step):
            given = {name: options.get(name) for name in _TERMS}
            terms = _ExactTerms(options.get("logits_soft_cap"), options.get("score_mod"), **given)
            terms.arrays = {name: x + step * tangents[name] for name, x in terms.arrays.items()}
            return terms.logits(scores + step * t_scores, *where)

        logits, slopes = after(0)
        # An allowance needs few digits, so a difference serves for the tangents of the slopes.
        step = 1e-3 / max(np.abs(t_scores).max(), 1)
        _, later = after(step)
        t_reads = {x: (at, (later.reads[x][1] - by) / step) for x, (at, by) in slopes.reads.items()}
        self.slopes, self.scale, self.head = slopes, scale, where[1]
        self.t_slopes = type(slopes)((later.by_score - slopes.by_score) / step, t_reads)

        parts = [by * tangents[name][at] for name, (at, by) in slopes.reads.items()]
        gain, aq, ak = np.abs(slopes.by_score * scale), np.abs(q), np.abs(k)
        t_sizes = gain * (np.abs(t_q) @ ak.T + aq @ np.abs(t_k).T) + sum(map(np.abs, parts))
        self.has_sink = "sinks" in options
        sink, t_sink = -np.inf, 0
        if self.has_sink:
            sink, t_sink = _wide(options["sinks"])[self.head], tangents["sinks"][self.head]
        self.values = _with_column(logits, sink)
        self.tangents = _with_column(slopes.by_score * t_scores + sum(parts), t_sink)
        self.sizes = _with_column(np.abs(logits) + gain * (aq @ ak.T), 0)
        self.t_sizes = _with_column(t_sizes, abs(t_sink))


def _of_one_head(logits, own, t_own, seen, gains, of_terms, delta_error, d_scores_error):
    """Adds to the terms' leeway, and returns that of the other results."""
    (_, _, v, do, d_lse), (_, _, t_v, t_do, t_d_lse) = own, t_own
    (aq, ak, av, ado, _), (t_aq, t_ak, t_av, t_ado, _) = map(np.abs, own), map(np.abs, t_own)

    def total(x):
        return x.sum(1, keepdims=True)

    def by_key(x):
        return gains * x[:, :-1]

    def with_values(rows, values):
        return _with_column(gains * (rows @ values.T), 0)

    shown = _with_column(seen, True) & (logits.values > -np.inf)
    values = np.where(shown, logits.values, -np.inf)
    values = values - np.nan_to_num(values.max(1, keepdims=True))
    log_p = np.where(shown, values - np.log(total(np.exp(values))), -np.inf)
    p, t_logits = np.exp(log_p), np.where(shown, logits.tangents, 0)
    e_p = _moved(log_p, np.where(shown, _ROUNDING * logits.sizes, 0))
    e_t_logits = np.where(shown, _ROUNDING * logits.t_sizes, 0)

    centred = t_logits - total(p * t_logits)
    e_t_lse = total(e_p * np.abs(centred) + (p + e_p) * e_t_logits)
    t_p, e_t_p = p * centred, e_p * np.abs(centred) + (p + e_p) * (e_t_logits + e_t_lse)

    dp, e_dp = with_values(do, v), _ROUNDING * with_values(ado, av)
    t_dp = with_values(t_do, v) + with_values(do, t_v)
    e_t_dp = _ROUNDING * (with_values(t_ado, av) + with_values(ado, t_av))
    e_out = delta_error(by_key(p) @ v)
    # `gap` is dP - delta.
    gap = dp - total(p * dp) + d_lse[:, None]
    t_gap = t_dp - total(t_p * dp + p * t_dp) + t_d_lse[:, None]
    e_gap = e_dp + total(e_p * np.abs(dp) + p * e_dp) + total(ado * e_out)
    e_gap += _ROUNDING * np.abs(d_lse[:, None])
    e_t_gap = e_t_dp + total(e_t_p * np.abs(dp) + np.abs(t_p) * e_dp)
    e_t_gap += total(e_p * np.abs(t_dp) + p * e_t_dp) + total(t_ado * e_out)
    e_t_gap += _ROUNDING * np.abs(t_d_lse[:, None])

    e_dl = e_p * np.abs(gap) + (p + e_p) * e_gap
    e_t_dl = e_t_p * np.abs(gap) + (np.abs(t_p) + e_t_p) * e_gap
    e_t_dl += e_p * np.abs(t_gap) + (p + e_p) * e_t_gap
    if logits.has_sink:
        of_terms["sinks"][logits.head] += e_t_dl[:, -1].sum()

    def to_scores(slopes, d_logits, of_terms=None):
        slopes = slopes if of_terms else slopes._replace(reads={})
        return slopes.pull_back(d_logits[:, :-1], of_terms)

    slopes, t_slopes, scale = logits.slopes, logits.t_slopes, abs(logits.scale)
    e_ds = to_scores(slopes.magnitudes(), e_dl)
    e_t_ds = to_scores(slopes.magnitudes(), e_t_dl, of_terms)
    e_t_ds += to_scores(t_slopes.magnitudes(), e_dl, of_terms)
    query, key = e_t_ds @ ak + e_ds @ t_ak, e_t_ds.T @ aq + e_ds.T @ t_aq
    if d_scores_error is not None:
        ds = to_scores(slopes, p * gap)
        t_ds = to_scores(slopes, t_p * gap + p * t_gap) + to_scores(t_slopes, p * gap)
        squares, t_squares = (
            np.where(p[:, :-1] > 0, d_scores_error(x), 0) ** 2 for x in (ds, t_ds)
        )
        query += np.sqrt(t_squares @ ak**2 + squares @ t_ak**2)
        key += np.sqrt(t_squares.T @ aq**2 + squares.T @ t_aq**2)
    return {
        "out": by_key(e_t_p) @ av + by_key(e_p) @ t_av,
        "lse": e_t_lse[:, 0],
        "query": scale * query,
        "key": scale * key,
        "value": by_key(e_t_p).T @ ado + by_key(e_p).T @ t_ado,
    }


def _with_column(x, value):
    return np.pad(x, ((0, 0), (0, 1)), constant_values=value)
