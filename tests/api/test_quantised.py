"""Keys and values in 8 bits, in all three calls."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._selfcheck.reference import reference
from tests.support import oracle, paged_cases, sequences
from tests.support.paged_cases import E4M3, E5M2, INT8, MIXED, eight_bits, left, terms
from tests.support.sequences import CALLS, Stored

#: Keys and values each get every dtype, and every shape of scale.
STORAGE = {
    "ragged_e4m3_by_token": eight_bits(E4M3, E4M3, "bsk", "bs"),
    "e5m2_by_head": eight_bits(E5M2, E5M2, "k", "bk"),
    "int8_by_number": eight_bits(INT8, INT8, 0.03, ""),
    "ragged_two_dtypes": eight_bits(INT8, E5M2, "bs", "bsk"),
    "keys_alone": eight_bits(E4M3, None, "bk", None),
    "values_alone": eight_bits(None, INT8, None, "k"),
    "no_scale": eight_bits(E5M2, E4M3, None, None),
}


@pytest.mark.parametrize("name", STORAGE)
@pytest.mark.parametrize("call", CALLS)
def test_case(call, name, implementation, dtype):
    drawn = sequences.draw(dtype, left(90), **MIXED, **STORAGE[name], N=6, K=2, H=72, Hv=128)
    drawn.check(implementation, call)


@pytest.mark.parametrize("name", ["ragged_decode_e4m3", "long_e4m3_with_a_mean"])
def test_decoding_without_pages(name, implementation, dtype):
    paged_cases.draw(name, dtype).check(implementation, "attention")


@pytest.mark.parametrize("stored", [E4M3, E5M2, INT8])
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_every_bit_pattern(kind, stored, implementation):
    """Each sequence has one key, so its output is its value, and its lse a score. NaN stays NaN."""
    patterns = np.arange(256, dtype=np.uint8).view(stored)
    pool = np.zeros((256, 16, 1, 64), stored)
    places = np.arange(256), 0, 0, np.arange(256) % 64
    pool[places] = patterns
    zeros, query = np.zeros_like(pool), np.ones((256, 1, 64), kind)
    scale, table, lengths = np.float32(0.7), np.arange(256)[:, None], np.ones(256, int)
    options = {"key_scale": scale, "value_scale": scale, "scale": 1.0, "return_residual": True}
    options["implementation"] = implementation
    exact = patterns.astype(np.float64) * float(scale)
    # One rounding to the queries' dtype is allowed.
    close = {"rtol": float(jnp.finfo(kind).eps), "atol": float(jnp.finfo(kind).smallest_subnormal)}

    out, _ = jflash.paged_attention(query, zeros, pool, table, lengths, **options)
    got = np.asarray(out, np.float64)[np.arange(256), 0, places[3]]
    is_finite = np.isfinite(exact)
    np.testing.assert_allclose(got[is_finite], exact[is_finite], **close)
    assert not np.isfinite(got[~is_finite]).any()

    out, lse = jflash.paged_attention(query, pool, zeros, table, lengths, **options)
    np.testing.assert_allclose(np.asarray(lse)[is_finite, 0], exact[is_finite], close["rtol"], 1e-6)
    assert np.isnan(np.asarray(out, np.float64)[np.isnan(exact)]).all()


def test_a_scale_that_float16_cannot_hold(implementation):
    """The product fits, though the scale would underflow, and the unscaled scores overflow."""
    drawn = sequences.draw(jnp.float16, keys=(200, 33), N=2, K=1, H=64)
    key, value = (
        Stored((x.numbers.astype(np.float32) * 10_000).astype(E5M2), np.float32(scale))
        for x, scale in ((drawn.key, 1e-4), (drawn.value, 2e-8))
    )
    drawn.replace(key=key, value=value).check(implementation)


@pytest.mark.parametrize("name", ["ragged_two_dtypes", "e5m2_by_head", "ragged_e4m3_by_token"])
def test_gradients(name, implementation, dtype):
    """By the queries, the terms and the scales, with NaN in the slots that no query sees."""
    shape = dict(queries=(70, 9), keys=(150, 40), N=4, K=2, H=64)
    drawn = sequences.draw(dtype, terms(4) | left(50), **shape, **STORAGE[name])
    arrays, attend = drawn.dense().arrays, drawn.function("attention", implementation)
    learned = {x: arrays[x] for x in ("query", "key_scale", "value_scale")}
    learned |= {x: drawn.options[x] for x in ("alibi_slopes", "sinks")}
    inputs = drawn.inputs

    @jax.jit
    def both_passes(learned, arrays):
        results, pull_back = jax.vjp(lambda x: attend(arrays | x), learned)
        return results, *pull_back((inputs.d_out, inputs.d_lse))

    results, got = both_passes(learned, arrays)
    drawn.assert_accurate(results)
    exact = reference(*inputs, **drawn.as_batch_rows)
    want = {"query": exact.d_query} | exact.d_terms
    for side, gradient in (("key", exact.d_key), ("value", exact.d_value)):
        numbers, scale = getattr(drawn, side)
        by_token = (gradient * numbers.astype(np.float64)).sum(-1)
        sizes = (1,) * (3 - scale.ndim) + scale.shape
        summed = by_token.sum(tuple(axis for axis in range(3) if sizes[axis] == 1))
        want[f"{side}_scale"] = summed.reshape(scale.shape)
    for name in want:
        oracle.assert_close(got[name], want[name], dtype)


def test_vmap_over_scales_alone():
    drawn = sequences.draw(jnp.float32, **MIXED, **STORAGE["e5m2_by_head"], N=4, K=2, H=16)
    scales = np.stack([drawn.key.scale, 2 * drawn.key.scale[::-1]])
    for call in CALLS:
        arguments, attend = drawn.arguments(call), drawn.function(call, "xla")
        mapped = jax.vmap(lambda x, arrays, f=attend: f(arrays | {"key_scale": x}), (0, None))
        results = jax.jit(mapped)(scales, arguments.arrays)
        for i, scale in enumerate(scales):
            own = drawn.replace(key=drawn.key._replace(scale=scale))
            own.assert_accurate(arguments.rows(x[i]) for x in results)


X = np.ones((2, 9, 2, 8), np.float32)


def test_scales_as_users_write_them():
    stored = np.arange(X.size).reshape(X.shape).astype(np.int8)
    want = np.broadcast_to(2 * stored.mean(1, keepdims=True), X.shape)
    for scale in (2, 2.0, np.float64(2), [2, 2], (2.0, 2.0), np.int64([[2]]), jnp.bfloat16(2)):
        oracle.assert_close(jflash.attention(X, X, stored, value_scale=scale), want, jnp.float32)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *itertools.product(["key_scale", "value_scale"], [np.ones(9), X, X[None]], [ValueError]),
        *itertools.product(["key_scale"], [True, "1", 1j, np.ones(2, bool)], [TypeError]),
        ("key", X, TypeError),
        ("value", X.astype(np.uint8), TypeError),
        ("value", X.astype(jnp.int4), TypeError),
        ("query", X.astype(np.int8), TypeError),
        ("query", X.astype(E4M3), TypeError),
    ],
)
def test_bad_argument(name, value, error):
    good = {"query": X, "key": X.astype(np.int8), "value": X.astype(np.int8), "key_scale": 0.5}
    with pytest.raises(error, match=name):
        jflash.attention(**good | {name: value})
