"""Sizes that only a large GPU holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._selfcheck.reference import reference
from tests.support import with_reference
from tests.support.oracle import Inputs, assert_accurate, draw, run, with_gradients, with_padding

pytestmark = pytest.mark.needs("large gpu")
one_at_a_time = pytest.mark.xdist_group("tens of gigabytes")


def on_device(B, T, S, N, H):
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))
    shapes = [(B, T, N, H), (B, S, N, H), (B, S, N, H), (B, T, N, H)]
    # One batch row at a time, as the generator's float32 would not fit.
    arrays = [
        jax.lax.map(
            functools.partial(jax.random.normal, shape=shape[1:], dtype=jnp.bfloat16),
            jax.random.split(next(keys), B),
        )
        for shape in shapes
    ]
    return Inputs(*arrays, jax.random.normal(next(keys), (B, T, N)))


def everything(implementation, **options):
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation, **options
    )
    return jax.jit(functools.partial(with_gradients, attend))


@one_at_a_time
@pytest.mark.parametrize(("T", "S"), [(10_496, 128), (128, 10_496)])
def test_more_than_2_to_the_31_elements(T, S, implementation):
    inputs = on_device(B=401, T=T, S=S, N=4, H=128)
    assert max(inputs.query.size, inputs.key.size) > 2**31
    results = everything(implementation)(inputs)
    for row in (0, 400):
        assert_accurate(
            *jax.tree.map(lambda x, row=row: np.asarray(x[row])[None], (results, inputs))
        )


@one_at_a_time
def test_a_million_tokens(implementation):
    if implementation == "xla":
        pytest.skip("takes minutes on the XLA back end")
    T, tail = 2**20, 8
    inputs = on_device(B=1, T=T, S=T, N=1, H=128)
    results = everything(implementation, is_causal=True)(inputs)
    assert all(jnp.isfinite(x).all() for x in results)
    assert_last_tokens_right(results, inputs, tail, is_causal=True)


@one_at_a_time
def test_documents_and_a_window_in_a_million_tokens(implementation):
    T, tail = 2**20, 1576  # The last two documents.
    inputs, ids = on_device(B=1, T=T, S=T, N=1, H=128), np.arange(T, dtype=np.int32) // 1000
    options = {"is_causal": True, "local_window_size": 700}
    results = everything(implementation, segment_ids=ids, **options)(inputs)
    last = jax.tree.map(lambda x: np.asarray(x[:, -tail:]), (results, inputs))
    assert_accurate(*last, segment_ids=ids[-tail:], **options)


@one_at_a_time
def test_a_boolean_mask_of_more_than_2_to_the_31_elements(implementation):
    def sees(b, n, row, i, j):
        return (j <= i) & ((7 * i + 3 * j) % 11 < 6)

    T, tail = 46_464, 64
    inputs, index = on_device(B=1, T=T, S=T, N=1, H=64), jnp.arange(T)
    mask = jax.jit(sees)(0, 0, 0, index[:, None], index)
    results = jax.jit(lambda x, mask: everything(implementation, mask=mask)(x))(inputs, mask)
    assert_last_tokens_right(results, inputs, tail, mask=sees)


@pytest.mark.parametrize(
    ("shape", "window", "term"),
    [
        (dict(N=64, K=8, H=64), 128, {"sinks": with_reference.normal(64) + 2}),
        (dict(N=16, K=8, H=256, spread=3), 4096, {"logits_soft_cap": 50.0}),
    ],
    ids=["gpt-oss", "Gemma-2"],
)
def test_a_packed_layer_of_a_real_model(shape, window, term, implementation):
    ids = with_reference.runs((0, 4500, *(x for n in range(1, 12) for x in (n, 50 * n)), -1, 392))
    masking = {"segment_ids": ids, "local_window_size": (window - 1, 0)}
    inputs = with_padding(draw(jnp.bfloat16, T=8192, **shape), np.nan, **masking)
    check_last_group(inputs, implementation, masking, term)


@pytest.mark.parametrize("group", [7, 8])
def test_groups_that_long_causal_rows_split(group, implementation):
    inputs = draw(jnp.bfloat16, B=2, T=2500, N=8 * group, K=8, H=128)
    check_last_group(inputs, implementation, {"is_causal": True}, {})


def check_last_group(inputs, implementation, masking, term):
    """Runs all heads. The reference takes only the last group."""
    N, K = inputs.query.shape[2], inputs.key.shape[2]
    results = jax.device_get(run(inputs, implementation=implementation, **masking, **term))

    def last(x):
        if np.ndim(x) > 1:
            return np.split(x, K, axis=2)[-1]
        return x[-N // K :] if np.ndim(x) else x

    results, inputs, term = jax.tree.map(last, (results, inputs, term))
    assert_accurate(results, inputs, **masking, **term)


@one_at_a_time
def test_a_bias_of_more_than_2_to_the_31_elements(implementation):
    T, tail = 46_464, 64
    inputs, index = on_device(B=1, T=T, S=T, N=1, H=64), jnp.arange(T)
    bias = jax.jit(lambda i, j: ((7 * i + 3 * j) % 11 / 4).astype(jnp.bfloat16))(
        index[:, None], index
    )
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation
    )
    out, _, dq, _, _, d_bias = jax.jit(functools.partial(with_gradients, attend))(inputs, bias)
    last = {name: getattr(inputs, name)[:, -tail:] for name in ("query", "d_out", "d_lse")}
    exact = reference(*inputs._replace(**last), bias=bias[-tail:])
    pairs = (
        (out[:, -tail:], exact.out),
        (dq[:, -tail:], exact.d_query),
        (d_bias[-tail:], exact.d_terms["bias"]),
    )
    for got, want in pairs:
        assert np.linalg.norm(np.asarray(got, np.float64) - want) < 2**-7 * np.linalg.norm(want)


def assert_last_tokens_right(results, inputs, tail, **masking):
    """For causal masks, under which only the last queries see the last keys."""
    inputs, results = jax.tree.map(np.asarray, (inputs, results))
    last = {name: getattr(inputs, name)[:, -tail:] for name in ("query", "d_out", "d_lse")}
    exact = reference(*inputs._replace(**last), query_offset=inputs.key.shape[1] - tail, **masking)
    for got, want in zip(results, exact[:5], strict=True):
        difference = got[:, -tail:].astype(np.float64) - want[:, -tail:]
        assert np.linalg.norm(difference) < 2**-7 * np.linalg.norm(want[:, -tail:])
