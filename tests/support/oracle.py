"""Inputs for the tests, and the accuracy contract that every back end is held to."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash._selfcheck.reference import reference, visible
from tests.support import with_reference

MASKING = (
    *("mask", "segment_ids", "is_causal", "local_window_size"),
    *("query_seq_lengths", "key_value_seq_lengths", "query_offset"),
)


class Inputs(NamedTuple):
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    d_out: np.ndarray
    d_lse: np.ndarray


def draw(dtype, B=1, T=64, S=None, N=2, K=None, H=32, Hv=None, seed=0, spread=1.0):
    S, K, Hv = T if S is None else S, N if K is None else K, H if Hv is None else Hv
    normal = np.random.default_rng(seed).standard_normal
    return Inputs(
        (spread * normal((B, T, N, H))).astype(dtype),
        (spread * normal((B, S, K, H))).astype(dtype),
        normal((B, S, K, Hv)).astype(dtype),
        normal((B, T, N, Hv)).astype(dtype),
        normal((B, T, N), np.float32),
    )


def with_means(inputs, mean):
    key, value = ((x + mean).astype(x.dtype) for x in (inputs.key, inputs.value))
    return inputs._replace(key=key, value=value, d_lse=0 * inputs.d_lse)


def with_padding(inputs, filler, **options):
    """The inputs with `filler` in all their padding, and in all other tokens that take no part."""
    (B, T, N, _), S = inputs.query.shape, inputs.key.shape[1]
    masking = {name: x for name, x in options.items() if name in MASKING}
    seen = np.broadcast_to(visible(B, T, S, N, **masking), (B, N, T, S))
    is_shown = np.asarray(options.get("bias", 0), np.float32) != -np.inf
    is_padding = np.arange(T) >= np.broadcast_to(options.get("query_seq_lengths", T), B)[:, None]
    if (ids := options.get("segment_ids")) is not None:
        is_padding = is_padding | ((ids[0] if isinstance(ids, tuple) else ids) < 0)
    queries, keys = ~seen.any((1, 3)), ~(seen & is_shown).any((1, 2))

    def fill(x, where):
        x = x.copy()
        x[where] = filler
        return x

    return Inputs(*map(fill, inputs, (queries, keys, keys, is_padding, is_padding)))


def with_gradients(attend, inputs, *more):
    """out, lse, dq, dk and dv of a function that returns out and lse, and those of `more`."""
    results, pull_back = jax.vjp(attend, *inputs[:3], *more)
    return *results, *pull_back((inputs.d_out, inputs.d_lse))


def learned(options):
    """The terms' arrays, as the last argument of `with_gradients` if there are any."""
    arrays = {name: options[name] for name in ("bias", "alibi_slopes", "sinks") if name in options}
    arrays |= options["score_mod"].arrays if "score_mod" in options else {}
    return [arrays] if arrays else []


def attend(query, key, value, arrays=(), **options):
    """`jflash.attention` on the options of `with_reference`, with the arrays of `learned`."""
    options |= {name: arrays[name] for name in options if name in arrays}
    if "score_mod" in options:
        options["score_mod"] = with_reference.closure(options["score_mod"], arrays)
    return jflash.attention(query, key, value, return_residual=True, **options)


def run(inputs, **options):
    """jflash's out, lse and gradients under jit, with all array options traced."""
    options = options | ({"mask": options["mask"].mask} if "mask" in options else {})
    arrays = {
        name: x
        for name, x in options.items()
        if isinstance(x, np.ndarray) or name in ("mask", "segment_ids")
    }

    @jax.jit
    def everything(inputs, arrays, more):
        return with_gradients(functools.partial(attend, **(options | arrays)), inputs, *more)

    return everything(inputs, arrays, learned(options))


def plain_formula(q, k, v, arrays=(), *, seen, scale, offset=0, dropout=1, cap=None, mod=None):
    """What `jax.nn` computes, in the inputs' dtype with a float32 softmax, and the score terms."""
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    wide = jnp.float64 if q.dtype == jnp.float64 else jnp.float32
    logits = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=wide) * scale
    b, n, i, j = jnp.indices(logits.shape, jnp.int32, sparse=True)
    i += jnp.reshape(offset, (-1, 1, 1, 1))
    if cap is not None:
        logits = cap * jnp.tanh(logits / cap)
    if "bias" in arrays:
        logits += arrays["bias"].astype(wide)
    if "alibi_slopes" in arrays:
        logits -= arrays["alibi_slopes"].astype(wide)[n] * jnp.abs(i - j)
    if mod is not None:
        function, places = mod
        values = [logits, *(arrays[name][place(b, n, i, j)] for name, place in places)]
        seen &= function(logits, b, n, i, j, *values[1:]) > -jnp.inf
        logits, *values = (jnp.where(seen, x, jax.lax.stop_gradient(x)) for x in values)
        logits = function(logits, b, n, i, j, *values)
    seen = jnp.broadcast_to(seen, logits.shape) & (logits > -jnp.inf)
    if "sinks" in arrays:
        sinks = jnp.broadcast_to(arrays["sinks"].astype(wide)[n], (*logits.shape[:3], 1))
        logits, seen = jnp.append(logits, sinks, 3), jnp.append(seen, sinks > -jnp.inf, 3)
    logits, sees_any = jnp.where(seen, logits, -jnp.finfo(wide).max), seen.any(-1).swapaxes(1, 2)
    weights = jax.nn.softmax(logits)[..., : k.shape[1]] * dropout
    out = jnp.einsum("bnts,bsnh->btnh", weights.astype(v.dtype), v)
    lse = jax.nn.logsumexp(logits, -1).swapaxes(1, 2)
    return jnp.where(sees_any[..., None], out, 0), jnp.where(sees_any, lse, -jnp.inf)


@functools.partial(jax.jit, static_argnames=("cap", "mod"))
def _plain_gradients(inputs, more, **options):
    return with_gradients(functools.partial(plain_formula, **options), inputs, *more)


def meaning(inputs, dropout_rate=0, dropout_key=None, reproducible=False, **options):
    """`attention`'s options as the reference takes them, and as the plain formula does."""
    (B, T, N, H), S = inputs.query.shape, inputs.key.shape[1]
    offset, scale, mod = (
        options.get("query_offset", 0),
        options.get("scale"),
        options.get("score_mod"),
    )
    if dropout_rate:
        kept = with_reference.kept(dropout_key, dropout_rate, B, N, T, S, offset)
        options["dropout"] = kept / (1 - dropout_rate)
    masking = {name: x for name, x in options.items() if name in MASKING}
    return options, {
        "seen": visible(B, T, S, N, **masking),
        "scale": H**-0.5 if scale is None else float(scale),
        "offset": offset,
        "dropout": options.get("dropout", 1),
        "cap": options.get("logits_soft_cap"),
        "mod": mod and (mod.function, tuple(mod.places.items())),
    }


def epsilon_of(dtype, precision=None):
    """The guarantee's ε."""
    if precision == "default":
        return float(np.finfo(np.float16).eps)
    return float(jnp.finfo(dtype).eps) * (32 if dtype == np.float32 else 1)


def seen_tokens(inputs, seen):
    """Which queries see a key, [B, T, N], and which keys are seen, [B, S, K]."""
    (B, T, N, _), (_, S, K, _) = inputs.query.shape, inputs.key.shape
    seen = np.broadcast_to(seen, (B, N, T, S))
    return seen.any(3).swapaxes(1, 2), seen.reshape(B, K, -1, S).any(2).swapaxes(1, 2)


def allowed_errors(dtype, epsilon, rounds_ds):
    """The arguments with which the reference computes its leeway."""
    limits = jnp.finfo(dtype)

    def delta_error(out):  # In 16 bits, that of the output with its correction.
        return float(limits.eps) ** 2 / 2 * np.abs(out) + float(limits.smallest_subnormal)

    def d_scores_error(x):  # Seven standard deviations of one rounding.
        return 1.5 * (epsilon * np.abs(x) + float(limits.smallest_subnormal))

    return {"delta_error": delta_error, "d_scores_error": d_scores_error if rounds_ds else None}


def assert_accurate(
    results, inputs, epsilon=None, precision=None, rounds_ds=False, unrounded=None, **options
):
    """The accuracy guarantee of docs/guarantees.md, for out and lse and any gradients after them.

    With `precision="default"` that formula gets its inputs in TF32, though a GPU would round more.
    On a GPU it rounds dS too, but not on the CPU, where it runs here. `rounds_ds` allows for that,
    which keys need that have a large part in common.

    If the inputs are a rounded copy, as of 8-bit keys times their scales, the truth comes from the
    `unrounded` ones. A gradient that is None was not taken.
    """
    dtype = inputs.query.dtype
    exact_options, plain_options = meaning(inputs, **options)
    exact = reference(*(unrounded or inputs), **exact_options)
    single = float(np.finfo(np.float32).eps)
    if epsilon is None or precision == "default":
        epsilon = epsilon_of(dtype, precision)
    rows, keys = seen_tokens(inputs, plain_options["seen"])
    takes_part = {"out": rows, "lse": exact.lse > -np.inf, "dq": rows, "dk": keys, "dv": keys}
    # Each result has the dtype of its cotangent or operand, except that lse is at least float32.
    lse = np.zeros((), jnp.float64 if dtype == jnp.float64 else jnp.float32)
    alike = inputs.d_out, lse, *inputs[:3], *learned(options)
    assert len(results) in (2, len(alike))

    @functools.cache
    def plain():
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            clean = with_padding(inputs, 0, **options)
            if precision == "default":
                rounded = (jax.lax.reduce_precision(x, 8, 10) for x in clean[:4])
                clean = Inputs(*rounded, clean.d_lse)
            return by_name(_plain_gradients(clean, learned(options), **plain_options))

    @functools.cache
    def leeway():
        errors = allowed_errors(dtype, epsilon, rounds_ds)
        return by_name(reference(*inputs, **exact_options, **errors).leeway)

    def by_name(results):
        return dict(zip(takes_part, results, strict=False)) | dict(*results[5:6])

    for name, got in by_name(results).items():
        if got is None:
            continue
        want = by_name(exact)[name]
        assert (got.shape, got.dtype) == (want.shape, jnp.result_type(by_name(alike)[name])), name
        own = jnp.finfo(got.dtype)
        got = np.asarray(got).astype(np.float64)
        part = takes_part.get(name, np.ones(want.shape, bool))
        np.testing.assert_array_equal(got[~part], -np.inf if name == "lse" else 0, err_msg=name)
        errors = np.abs(got[part] - want[part])
        size = np.abs(want[part]).max(initial=0)
        # lse is float32 whatever the inputs are. It is a logarithm, so its error is absolute.
        floor = 32 * single * max(size, 1) if name == "lse" else max(epsilon, float(own.eps)) * size
        if name == "lse" and dtype.itemsize == 2:  # The GPU's own tanh, where it may serve.
            floor += min(1e-5 * options.get("logits_soft_cap", 0), epsilon)
        # The bound has three parts. The later two are costly, and most results need neither.
        bound = floor + float(own.smallest_subnormal)
        if not errors.max(initial=0) <= bound:
            usual = np.asarray(plain()[name]).astype(np.float64)
            bound += 2 * np.abs(usual[part] - want[part]).max(initial=0)
        if not errors.max(initial=0) <= bound:
            excess = (errors - leeway()[name][part]).max()
            assert excess <= bound, f"{name}, whose largest true value is {size}"


def check(inputs, implementation, **options):
    """Runs jflash with NaN in all padding, and holds it to the contract."""
    inputs = with_padding(inputs, np.nan, **options)
    assert_accurate(run(inputs, implementation=implementation, **options), inputs, **options)


def check_inference(inputs, implementation, **options):
    """A call that is not differentiated gets a forward kernel of its own."""
    inputs = with_padding(inputs, np.nan, **options)
    given = options | ({"mask": options["mask"].mask} if "mask" in options else {})
    function = functools.partial(attend, implementation=implementation, **given)
    got = jax.jit(function)(*inputs[:3], *learned(options))
    assert_accurate(got, inputs, **options)


def assert_close(got, want, dtype):
    """For two ways to the same result, each within a few roundings of the truth."""
    tolerance = 1e-5 if dtype == jnp.float32 else 4 * float(jnp.finfo(dtype).eps)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        size = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=False)


def with_spikes(inputs):
    """A few keys stand out, more so for later queries, whose reference then moves between legs."""
    T, (_, S, _, H) = inputs.query.shape[1], inputs.key.shape
    inputs.query[..., 0], inputs.key[..., 0] = np.linspace(0, H**0.5, T)[:, None], 0
    for share, logit in [(0.2, 4), (0.45, 9), (0.6, 10), (0.8, 16)]:
        inputs.key[:, int(share * S), :, 0] = logit
    return inputs
