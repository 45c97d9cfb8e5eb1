"""`weights`, against the float64 softmax and against `attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jflash
from jflash import masks
from jflash._selfcheck.reference import reference
from tests.support import large_logits, logits, meshes, oracle
from tests.support.cases import CASES, CAUSAL, ints
from tests.support.oracle import assert_close, draw
from tests.support.term_cases import TERM_CASES, everything
from tests.support.with_reference import normal

EVERY_CASE = CASES | TERM_CASES


def assert_weights(got, want):
    assert (got.shape, got.dtype) == (want.shape, np.float32)
    np.testing.assert_allclose(got, want, rtol=2e-4, atol=1e-7)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_case(name):
    shape, options = EVERY_CASE[name]
    shape = shape | {"spread": min(shape.get("spread", 1), 2)}
    inputs = oracle.with_padding(draw(jnp.float32, **shape), np.nan, **options)
    T = inputs.query.shape[1]
    rows = np.random.default_rng(0).integers(-T, T, 40)
    run = functools.partial(jflash.weights, **logits.as_given(options))
    got = jax.jit(run)(*inputs[:2], rows=rows)
    want = logits.weights(inputs, **options)[:, :, rows]
    assert_weights(got, want)
    assert not np.asarray(got)[want == 0].any()


def test_they_give_the_output_of_attention(implementation, dtype):
    inputs = draw(dtype, B=2, T=70, S=90, N=4, K=2)
    options = logits.as_given(everything(2, 4, 70, 90)) | CAUSAL
    options["implementation"] = implementation
    found = np.asarray(jflash.weights(*inputs[:2], **options), np.float64)
    mixed = np.einsum("bnts,bsnh->btnh", found, inputs.value.astype(np.float64).repeat(2, 2))
    assert_close(jflash.attention(*inputs[:3], **options), mixed, dtype)


def test_rows_of_huge_logits_add_up_to_one():
    inputs = large_logits.of_every_size(jnp.float32, T=200)
    np.testing.assert_allclose(jflash.weights(*inputs[:2], **CAUSAL).sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_gradients_in_a_scan(dtype):
    options = CAUSAL | {"bias": normal(2, 30, 30), "sinks": normal(2)}
    options |= {"key_value_seq_lengths": 25, "query_seq_lengths": 28}
    clean = draw(dtype, B=2, T=30, K=1)
    inputs = oracle.with_padding(clean, np.nan, **options)
    learned = {"bias": options["bias"], "sinks": options["sinks"], "scale": np.float32(0.3)}

    def loss(query, key, learned):
        def layer(total, row):
            query, key, value, d_out = row
            found = jflash.weights(query, key, **options | learned)
            return total + jnp.einsum("nts,sh,tnh", found, value[:, 0], d_out), None

        return jax.lax.scan(layer, 0.0, (query, key, clean.value, clean.d_out))[0]

    d_query, d_key, d_learned = jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs[:2], learned)
    exact = reference(*inputs[:4], scale=0.3, **options)
    by_scale = (exact.d_query * clean.query).sum() / 0.3
    want = exact.d_query, exact.d_key, exact.d_terms | {"scale": by_scale}
    assert_close((d_query, d_key, d_learned), want, dtype)


@pytest.mark.parametrize(
    "rows",
    [None, 3, -1, [4, 0, 4], (1, 2), [], range(2, 9, 3), slice(-3, None), slice(None, None, -4)],
    ids=str,
)
def test_ways_to_name_rows(rows):
    inputs = draw(jnp.float32, T=9)
    places = np.arange(9)[list(rows) if isinstance(rows, tuple) else rows].ravel()
    got = jflash.weights(inputs.query[0], inputs.key[0], rows=rows, **CAUSAL)
    assert_weights(got, logits.weights(inputs, **CAUSAL)[0][:, places])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rows": 9}, ValueError, "rows must lie between -9 and 8"),
        ({"rows": [0, -10]}, ValueError, "rows must lie between -9 and 8"),
        ({"rows": [[0]]}, ValueError, "rows must be an int or have one axis"),
        ({"rows": np.ones(9, bool)}, TypeError, "rows must be an int or an integer array"),
        ({"rows": slice(0.5, 3)}, TypeError, "rows"),
        ({"return_residual": True}, TypeError, "weights takes no return_residual"),
        ({"row": 1}, TypeError, "unexpected keyword argument 'row'"),
    ],
    ids=str,
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jflash.weights(*draw(jnp.float32, T=9)[:2], **arguments)


def test_wrong_traced_values_give_nan_and_new_ones_compile_nothing(compiles):
    run = functools.partial(jax.jit(jflash.weights), *draw(jnp.float32, B=2, T=9)[:2])
    got = run(rows=ints(-10, 8, 9), key_value_seq_lengths=ints(9, 10))
    want = np.array([[True, False, True], [True] * 3])[:, None, :, None]
    np.testing.assert_array_equal(np.isnan(got), np.broadcast_to(want, got.shape))
    assert not compiles(lambda: run(rows=ints(0, 1, 2), key_value_seq_lengths=ints(3, 4)))


def test_keys_in_8_bits_and_the_options_of_a_latent():
    inputs = draw(jnp.float32, T=20)
    stored = (inputs.key * 20).astype(np.int8)
    got = jflash.weights(inputs.query, stored, key_scale=0.05, value_size=8)
    assert_weights(got, logits.weights(inputs._replace(key=stored * 0.05)))


@pytest.mark.parametrize("zero", ["B", "T", "S", "H"])
def test_zero_sizes(zero):
    sizes = dict(B=2, T=3, S=4, H=8) | {zero: 0}
    got = jflash.weights(*draw(jnp.float32, **sizes)[:2])
    np.testing.assert_array_equal(got, np.full((sizes["B"], 2, sizes["T"], sizes["S"]), 0.25))


def test_each_mapped_row_has_rows_of_its_own():
    inputs, options = draw(jnp.float32, B=2, T=20), CAUSAL | {"bias": normal(20, 20)}
    rows = ints([0, 19], [7, 3])
    got = jax.vmap(functools.partial(jflash.weights, **options))(*inputs[:2], rows=rows)
    want = np.take_along_axis(logits.weights(inputs, **options), rows[:, None, :, None], 2)
    assert_weights(got, want)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded(kind):
    inputs, options = draw(jnp.float32, B=2, T=40, N=4, K=2), everything(2, 4, 40, 40)
    sharding = NamedSharding(meshes.mesh_of(kind), meshes.BY_BATCH_AND_HEAD)
    arrays = jax.device_put(inputs[:2], sharding)
    run = functools.partial(jflash.weights, rows=[5, 39], **logits.as_given(options))
    compiled = jax.jit(run).lower(*arrays).compile()
    assert not meshes.collectives(compiled)
    assert_weights(compiled(*arrays), logits.weights(inputs, **options)[:, :, [5, 39]])


@pytest.mark.parametrize(
    "mask",
    [masks.Causal(), masks.FromFunction(lambda b, n, i, j: (i - j) % 3 == 0)],
    ids=["causal", "function"],
)
def test_memory_follows_the_rows(mask):
    x = jax.ShapeDtypeStruct((1, 2**17, 2, 16), jnp.float32)
    run = functools.partial(jflash.weights, rows=range(8), mask=mask)
    memory = jax.jit(run).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**28  # One bit for each score would take 2**31 bytes.
