"""Bias, soft cap, ALiBi and sinks, on every back end."""

import contextlib
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jflash
from jflash._selfcheck.reference import reference, visible
from tests.support import with_reference
from tests.support.cases import calls, lengths
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    check,
    draw,
    plain_formula,
    run,
    with_gradients,
)
from tests.support.term_cases import TERM_CASES, alibi, dropout, everything, hidden
from tests.support.with_reference import normal


@pytest.mark.parametrize("name", TERM_CASES)
def test_case(name, implementation, dtype):
    shape, options = TERM_CASES[name]
    check(draw(dtype, **shape), implementation, **options)


@pytest.mark.parametrize("name", ["bias_by_head", "ragged_soft_cap_50.0", "ragged_dropout_128"])
def test_bfloat16(name, implementation):
    shape, options = TERM_CASES[name]
    check(draw(jnp.bfloat16, **shape), implementation, **options)


@pytest.mark.parametrize("part", range(3))  # In parts, as each example takes long to compile.
def test_random_terms(part, implementation, dtype):
    @hypothesis.seed(part)
    @hypothesis.settings(max_examples=3, deadline=None, database=None)
    @hypothesis.given(call=calls(), seed=st.integers(0, 2**32))
    def holds(call, seed):
        (shape, options), random = call, np.random.default_rng([part, seed])
        sizes = [shape[size] for size in "BNTS"]
        terms = everything(*sizes) | {"reproducible": True}
        terms["bias"] = normal(*(random.choice([1, x, x]) for x in sizes), dtype=dtype)
        terms["mask"] = with_reference.bare(
            with_reference.chance(0.7, *(random.choice([1, x]) for x in sizes))
        )
        chosen = {name: x for name, x in terms.items() if "_key" in name or random.random() < 0.5}
        check(draw(dtype, **shape), implementation, **options, **chosen)

    holds()


def test_bias_agrees_with_jax_nn(implementation, dtype):
    (q, k, v, *_), bias = draw(dtype, B=2, T=90, S=100, N=4, K=2), normal(2, 1, 90, 100)
    want = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in (q, k, v)), bias)
    assert_close(jflash.attention(q, k, v, bias, implementation=implementation), want, dtype)


@pytest.mark.parametrize(
    "own", [(2, 1, 3, 1, 40, 40), (3, 1, 2, 40, 40), (2, 1, 1, 1, 1, 40)], ids=str
)
def test_bias_broadcasts_over_any_batch_axes(own, implementation, dtype):
    inputs, bias = draw(dtype, B=18, T=40), normal(*own)
    nested = jax.tree.map(lambda x: x.reshape(2, 3, 3, *x.shape[1:]), inputs)
    *results, gradients = run(nested, implementation=implementation, bias=bias)

    def repeated(bias):
        return jnp.broadcast_to(bias, (2, 3, 3, *own[-3:])).reshape(18, *own[-3:])

    exact = reference(*inputs, bias=repeated(bias))
    assert_close([x.reshape(18, *x.shape[3:]) for x in results], exact[:5], dtype)
    (want,) = jax.vjp(repeated, bias)[1](exact.d_terms["bias"].astype(np.float32))
    assert_close(gradients["bias"], want, dtype)


def test_a_row_that_the_bias_hides_is_empty(implementation, dtype):
    bias = hidden(normal(150, 150), 0.2)
    out, lse, dq, *_, terms = run(draw(dtype, T=150), implementation=implementation, bias=bias)
    assert (lse[:, 1] == -np.inf).all()
    assert not any(x.any() for x in (out[:, 1], dq[:, 1], terms["bias"][bias == -np.inf]))


@pytest.mark.parametrize("shape", [(150, 150), (150, 1)], ids=str)
def test_a_row_of_huge_bias_has_even_weights(shape, implementation, dtype):
    """float32 absorbs the scores there, as in `jax.nn`, and lse cannot hold the weights' sum."""
    # Beside a light sink, a row's bias would have next to no gradient. The others tie or lead.
    sinks = np.float32([-np.inf, 5, -1e9, -3e38, -2.9e38, 3e38])
    inputs, arrays = draw(dtype, T=150, N=6), {"bias": normal(*shape), "sinks": sinks}
    arrays["bias"][:5] = [[-1e9], [-1e30], [-3e38], [1e9], [2.5e38]]
    arrays["alibi_slopes"] = np.zeros(6, np.float32)
    inputs = inputs._replace(d_lse=0 * inputs.d_lse)
    plain = functools.partial(plain_formula, seen=True, scale=32**-0.5)
    want = with_gradients(plain, jax.tree.map(np.float32, inputs), arrays)
    assert_close(run(inputs, implementation=implementation, **arrays), want, dtype)


@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks", "score_mod"])
def test_a_learned_layer_beside_a_frozen_one(name, implementation, dtype):
    (q, k, v, *_), fixed = draw(dtype, T=2, H=8), normal(2)

    def layer(q, x):
        term = (lambda s, b, n, i, j: s * jnp.asarray(x)[n]) if name == "score_mod" else x
        return jflash.attention(q, k, v, implementation=implementation, **{name: term}).sum()

    want = jax.grad(layer, 1)(q, fixed)
    both = jax.grad(lambda q, x: layer(q, x) + layer(q, fixed), (0, 1))
    assert want.any()
    assert_close(jax.jit(both)(q, fixed)[1], want, dtype)


def test_the_terms_may_hold_nan_in_padding(implementation, dtype):
    masking, inputs = lengths(queries=(150, 70), keys=(99, 150)), draw(dtype, B=2, T=150)
    seen = visible(2, 150, 150, **masking)

    def with_filler(filler):
        mod = with_reference.modifier(
            lambda xp, s, b, n, i, j, gate, key: s * xp.exp(gate / 4) + key**2,
            gate=(np.where(seen.any(3)[:, 0], normal(2, 150), filler), lambda b, n, i, j: (b, i)),
            key=(np.where(seen.any(2)[:, 0], normal(2, 150), filler), lambda b, n, i, j: (b, j)),
        )
        bias = np.where(seen, normal(2, 1, 150, 150), filler)
        return masking | {"bias": bias, "score_mod": mod}

    results = run(inputs, implementation=implementation, **with_filler(np.float32("nan")))
    assert_accurate(results, inputs, **with_filler(np.float32(0)))
    assert not results[5]["bias"][~seen].any()


@pytest.mark.parametrize("size", ["B", "T", "S"])
def test_zero_sizes(size, implementation, dtype):
    sizes = {"B": 2, "N": 2, "T": 5, "S": 7, size: 0}
    inputs = draw(dtype, **sizes)
    options = {"bias": normal(*(sizes[x] for x in "TS")), "sinks": normal(2), "score_mod": alibi(2)}
    results = run(inputs, implementation=implementation, **options, **dropout(0.5))
    assert_close(results, reference(*inputs, **options)[:6], dtype)


def test_merging_parts_of_which_one_has_the_sinks(implementation, dtype):
    (q, k, v, *_), sinks = draw(dtype, T=100), normal(2)
    attend = functools.partial(
        jflash.attention, q, return_residual=True, implementation=implementation
    )
    parts = attend(k[:, :30], v[:, :30], sinks=sinks), attend(k[:, 30:], v[:, 30:])
    assert_close(jflash.merge(*zip(*parts, strict=True)), attend(k, v, sinks=sinks), dtype)


@pytest.mark.parametrize("setting", ["strict", "x64"])
def test_under_a_setting_of_jax(setting, implementation):
    inputs, options = (
        draw(jnp.bfloat16, B=2, T=70),
        everything(2, 2, 70, 70),
    )
    with contextlib.ExitStack() as stack:
        if setting == "x64":
            stack.enter_context(jax.enable_x64())
        else:
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
        results = run(inputs, implementation=implementation, reproducible=True, **options)
    assert_accurate(results, inputs, **options)


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((1, 4, 2048, 2048), "learned"),
        ((2, 1, 4, 2048, 2048), "learned"),
        ((1, 4, 2048, 2048), "learned under vmap"),
        ((2, 32, 1, 1, 2048), "learned"),
        ((2, 32, 4, 2048, 2048), "fixed"),
    ],
    ids=str,
)
def test_no_buffer_is_as_large_as_the_scores(shape, how, implementation, dtype):
    x = jax.ShapeDtypeStruct((2, 32, 2048, 4, 32), dtype)

    def loss(bias, q, k, v, mask):
        def attend(q, k, v, mask):
            return jflash.attention(q, k, v, bias, mask, implementation=implementation)

        return (jax.vmap(attend) if "vmap" in how else attend)(q, k, v, mask).sum()

    gradient = jax.jit(jax.grad(loss, range(how == "fixed", 4)))
    bias, mask = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((2, 32, 1, 1, 2048), bool)
    compiled = gradient.lower(bias, x, x, x, mask).compile()
    limit = 2 * 32 * 4 * 2048**2 * x.dtype.itemsize / 2
    assert compiled.memory_analysis().temp_size_in_bytes < limit
    if "vmap" in how:
        assert "[2,1,4,2048,2048]" not in compiled.as_text()
