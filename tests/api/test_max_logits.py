"""`return_max_logits`, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jflash
from tests.support import large_logits, logits, meshes, paged_cases, sequences
from tests.support.cases import CASES, CAUSAL, ints
from tests.support.gather_cases import GATHER_CASES
from tests.support.logits import assert_largest, check_largest, check_largest_of_sequences
from tests.support.oracle import assert_close, draw, with_spikes
from tests.support.term_cases import TERM_CASES, dropout
from tests.support.wide_cases import WIDE_CASES
from tests.support.with_reference import normal

#: Between them, these reach each kernel that ends a row, and each way to merge parts of one.
NAMES = [
    *("ragged_lengths_64", "ragged_every_term_128", "ragged_sinks", "ragged_soft_cap_2"),
    *("ragged_decode_unequal_rows", "ragged_decode_every_term", "ragged_few_queries"),
    *("ragged_odd_group_with_terms", "ragged_single_keys", "ragged_every_term_576_512"),
]
EVERY_CASE = CASES | TERM_CASES | GATHER_CASES | WIDE_CASES


def of_heads(inputs, **options):
    return logits.logits(inputs, **options).max((2, 3))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_case(name, is_training, implementation, dtype):
    shape, options = EVERY_CASE[name]
    check_largest(draw(dtype, **shape), implementation, is_training, **options)


@pytest.mark.parametrize("is_training", [False, True])
def test_long_rows_whose_logits_rise(is_training, implementation, dtype):
    inputs = with_spikes(draw(dtype, T=140, S=9001, N=1, H=64))
    check_largest(inputs, implementation, is_training, **dropout(0.5))


@pytest.mark.parametrize("name", ["head_128", "stream_k", "pack_gqa"])
def test_logits_of_every_size(name, implementation, dtype):
    shape, options = large_logits.CALLS[name]
    inputs = large_logits.of_every_size(dtype, **shape)
    attend = functools.partial(jflash.attention, implementation=implementation, **options)
    with logits.by_row():
        _, got = attend(*inputs[:3], return_max_logits=True)
    # A small maximum may be what is left of large products.
    sizes = np.linalg.norm(inputs.query.astype(np.float64), axis=-1) * 1e4
    want = logits.logits(inputs, **options).max(-1).mT
    np.testing.assert_allclose(got / sizes, want / sizes, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["ragged_long_decode", "ragged_mixed_terms", "ragged_long_batch_invariant"]
)
def test_pages(name, implementation, dtype):
    check_largest_of_sequences(paged_cases.draw(name, dtype), implementation)


@pytest.mark.parametrize("call", ["attention_varlen", "paged_attention"])
def test_packed_sequences_share_one_maximum(call, implementation, dtype):
    drawn = paged_cases.draw("ragged_mixed", dtype)
    attend = drawn.function(call, implementation, return_max_logits=True)
    *_, got = jax.jit(attend)(drawn.arguments(call).arrays)
    assert_largest(got, of_heads(drawn.inputs, **drawn.as_batch_rows).max(0))


def test_it_changes_no_other_bit(implementation, dtype):
    inputs = with_spikes(draw(dtype, T=300, S=700, H=128))
    attend = functools.partial(
        jflash.attention, *inputs[:3], implementation=implementation, return_residual=True
    )
    sequences.assert_same_bits(attend(return_max_logits=True)[:2], attend())


def test_a_sink_is_no_logit_and_an_empty_row_has_none(implementation, dtype):
    inputs = draw(dtype, B=2, T=40)
    options = {"sinks": np.full(2, 50, np.float32), "key_value_seq_lengths": ints(0, 30)}
    _, got = jflash.attention(
        *inputs[:3], implementation=implementation, return_max_logits=True, **options
    )
    assert (got[0] == -np.inf).all()
    assert_largest(got, of_heads(inputs, **options))


def test_nan_shows_in_its_own_head_and_a_wrong_length_in_its_row(implementation, dtype):
    query, key, value, *_ = draw(dtype, B=2, T=40)
    key[0, 3, 1, 0] = np.nan
    attend = functools.partial(jflash.attention, implementation=implementation)
    run = jax.jit(functools.partial(attend, return_max_logits=True))
    _, got = run(query, key, value, key_value_seq_lengths=ints(40, 41))
    np.testing.assert_array_equal(np.isnan(got), [[False, True], [True, True]])


@pytest.mark.parametrize(("T", "S"), [(0, 5), (5, 0)])
def test_no_tokens(T, S):
    _, got = jflash.attention(*draw(jnp.float32, T=T, S=S)[:3], return_max_logits=True)
    np.testing.assert_array_equal(got, np.full((1, 2), -np.inf))


@pytest.mark.parametrize("route", ["plain", "learned_sinks", "forward_mode"])
def test_in_a_scan_with_a_gradient(route, implementation, dtype):
    """The maxima come out of training as an aid to it, and take no part in the gradient."""
    inputs = draw(dtype, B=2, T=150, N=4, K=2, H=64)
    options = CAUSAL | {"implementation": implementation, "forward_mode": route == "forward_mode"}
    terms = {"sinks": normal(4)} if route == "learned_sinks" else {}

    def loss(arrays, terms, wanted):
        def layer(total, row):
            found = jflash.attention(*row, return_max_logits=wanted, **options, **terms)
            out, largest = found if wanted else (found, jnp.zeros(4))
            return total + (out.astype(jnp.float32) ** 2).sum() + largest.sum(), largest

        return jax.lax.scan(jax.checkpoint(layer), 0.0, arrays)

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    got, largest = gradient(inputs[:3], terms, True)
    assert_largest(largest, of_heads(inputs, **CAUSAL))
    assert_close(got, gradient(inputs[:3], terms, False)[0], dtype)


def test_under_higher_derivatives(implementation, dtype):
    inputs = draw(dtype, T=70, H=64)
    query, key, value = inputs[:3]

    def attend(query, wanted):
        found = jflash.attention(
            query, key, value, implementation=implementation, forward_mode=True, **wanted
        )
        return found if wanted else (found, jnp.zeros((1, 2)))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(is_wanted):
        function = functools.partial(
            attend, wanted={"return_max_logits": True} if is_wanted else {}
        )
        (_, largest), tangents = jax.jvp(function, [query], [inputs.d_out])

        def gradient(query):
            _, pull_back, largest = jax.vjp(function, query, has_aux=True)
            return pull_back(inputs.d_out)[0], largest

        _, product, again = jax.jvp(gradient, [query], [inputs.d_out], has_aux=True)
        _, pull_back, once_more = jax.vjp(gradient, query, has_aux=True)
        return (tangents, product, pull_back(inputs.d_out)), (largest, again, once_more)

    got, maxima = derivatives(True)
    assert_close(got, derivatives(False)[0], dtype)
    for largest in maxima:
        assert_largest(largest, of_heads(inputs))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_mapped_and_sharded(kind):
    inputs = draw(jnp.float32, B=2, T=40, N=4, K=2)
    sharding = NamedSharding(meshes.mesh_of(kind), meshes.BY_BATCH_AND_HEAD)
    attend = functools.partial(jflash.attention, return_max_logits=True, **CAUSAL)
    arrays = jax.device_put(inputs[:3], sharding)
    compiled = jax.jit(jax.vmap(attend)).lower(*arrays).compile()
    assert not meshes.collectives(compiled)
    assert_largest(compiled(*arrays)[1], of_heads(inputs, **CAUSAL))


def test_the_flag_must_be_one():
    with pytest.raises(TypeError, match="return_max_logits"):
        jflash.attention(*draw(jnp.float32)[:3], return_max_logits="no")
