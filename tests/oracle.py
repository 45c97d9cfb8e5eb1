"""Inputs for the tests, and the accuracy contract that every back end is held to."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash._reference import reference, visible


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


def with_padding(
    inputs, filler, query_seq_lengths=None, key_value_seq_lengths=None, segment_ids=None, **_
):
    """The inputs with `filler` in all their padding."""

    def fill(x, side):
        x, lengths = x.copy(), (query_seq_lengths, key_value_seq_lengths)[side]
        if lengths is not None:
            x[np.arange(x.shape[1]) >= np.broadcast_to(lengths, len(x))[:, None]] = filler
        if segment_ids is not None:
            ids = segment_ids[side] if isinstance(segment_ids, tuple) else segment_ids
            x[np.broadcast_to(ids < 0, x.shape[:2])] = filler
        return x

    return Inputs(*map(fill, inputs, (0, 1, 1, 0, 0)))


def with_gradients(attend, inputs):
    """out, lse, dq, dk and dv of a function that returns out and lse."""
    results, pull_back = jax.vjp(attend, *inputs[:3])
    return *results, *pull_back((inputs.d_out, inputs.d_lse))


def run(inputs, **options):
    """jflash's out, lse, dq, dk and dv under jit, with all array options traced."""
    options = options | ({"mask": options["mask"].mask} if "mask" in options else {})
    arrays = {
        name: x
        for name, x in options.items()
        if isinstance(x, np.ndarray) or name in ("mask", "segment_ids")
    }

    @jax.jit
    def everything(inputs, arrays):
        attend = functools.partial(jflash.attention, return_residual=True, **(options | arrays))
        return with_gradients(attend, inputs)

    return everything(inputs, arrays)


@jax.jit
def _plain_formula(inputs, seen, scale):
    """What `jax.nn` computes: the inputs' dtype with a float32 softmax."""

    def attend(q, k, v):
        k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
        wide = jnp.float64 if q.dtype == jnp.float64 else jnp.float32
        logits = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=wide) * scale
        logits = jnp.where(seen, logits, -1e30).astype(jnp.float32)
        sees_any = seen.any(-1).swapaxes(1, 2)
        out = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits).astype(v.dtype), v)
        lse = jax.nn.logsumexp(logits, -1).swapaxes(1, 2)
        return jnp.where(sees_any[..., None], out, 0), jnp.where(sees_any, lse, -jnp.inf)

    return with_gradients(attend, inputs)


def assert_accurate(results, inputs, scale=None, epsilon=None, **masking):
    """The largest error is at most twice the plain formula's, plus a floor."""
    *exact, largest_logit = reference(*inputs, scale=scale, **masking)
    (B, T, N, H), (_, S, K, _), dtype = inputs.query.shape, inputs.key.shape, inputs.query.dtype
    seen = visible(B, T, S, N, **masking)
    with jax.default_device(jax.devices("cpu")[0]):
        clean = with_padding(inputs, 0, **masking)
        plain = _plain_formula(clean, seen, H**-0.5 if scale is None else float(scale))

    single = float(np.finfo(np.float32).eps)
    if epsilon is None:
        epsilon = 32 * single if dtype == np.float32 else float(jnp.finfo(dtype).eps)
    floor = epsilon + 4 * single * largest_logit
    seen = np.broadcast_to(seen, (B, N, T, S))
    rows, keys = (x.swapaxes(1, 2) for x in (seen.any(3), seen.reshape(B, K, -1, S).any(2)))
    takes_part = {"out": rows, "lse": rows, "dq": rows, "dk": keys, "dv": keys}
    for name, got, want, usual in zip(takes_part, results, exact, plain, strict=True):
        assert got.shape == want.shape, name
        assert got.dtype == (np.float32 if name == "lse" else dtype), name
        got, usual, part = (
            np.asarray(got, np.float64),
            np.asarray(usual, np.float64),
            takes_part[name],
        )
        np.testing.assert_array_equal(got[~part], -np.inf if name == "lse" else 0, err_msg=name)
        error, usual_error = (np.abs(x[part] - want[part]).max(initial=0) for x in (got, usual))
        # lse is float32 whatever the inputs are, and is held to that.
        own_floor = (32 + 4 * largest_logit) * single if name == "lse" else floor
        assert error <= 2 * usual_error + own_floor * np.abs(want[part]).max(initial=1), name


def check(inputs, implementation, **options):
    """Runs jflash with NaN in all padding, and holds it to the contract."""
    inputs = with_padding(inputs, np.nan, **options)
    assert_accurate(run(inputs, implementation=implementation, **options), inputs, **options)


def assert_close(got, want, dtype):
    """For two ways to the same result, each within a few roundings of the truth."""
    tolerance = 1e-5 if dtype == jnp.float32 else 4 * float(jnp.finfo(dtype).eps)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        size = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=False)
