"""The checks themselves: each passes a true result, and fails one with a planted fault."""

import jax.numpy as jnp
import numpy as np
import pytest

from jflash._selfcheck.reference import reference
from tests.support.oracle import assert_accurate, assert_close, draw, with_means
from tests.support.sparse.dense import assert_near

NAMES = "out", "lse", "dq", "dk", "dv"
DTYPES = jnp.bfloat16, jnp.float16, jnp.float32


def rounded_truth(inputs):
    out, lse, *gradients = reference(*inputs)[:5]
    dtype = inputs.query.dtype
    return [out.astype(dtype), lse.astype(np.float32), *(x.astype(dtype) for x in gradients)]


def with_fault(results, name, factor):
    at = NAMES.index(name)
    wrong = (results[at].astype(np.float64) * factor).astype(results[at].dtype)
    return [*results[:at], wrong, *results[at + 1 :]]


def assert_only_the_fault_fails(inputs, name, factor, **how):
    results = rounded_truth(inputs)
    assert_accurate(results, inputs, **how)
    with pytest.raises(AssertionError, match=f"^{name}, whose"):
        assert_accurate(with_fault(results, name, factor), inputs, **how)


@pytest.mark.parametrize("rounds_ds", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_small_result_that_is_a_little_off(dtype, name, rounds_ds):
    """On this many keys, every result but lse is far below 1."""
    inputs = draw(dtype, T=8, S=8192, N=1)
    factor = {jnp.bfloat16: 0.95, jnp.float16: 0.99, jnp.float32: 0.999}[dtype]
    assert_only_the_fault_fails(inputs, name, factor, rounds_ds=rounds_ds)


@pytest.mark.parametrize("name", ["out", "dv"])
@pytest.mark.parametrize("spread", [3e3, 3e4])
def test_large_logits_excuse_nothing(spread, name):
    assert_only_the_fault_fails(draw(jnp.bfloat16, T=100, H=128, spread=spread), name, 0.95)


def test_a_wrong_delta_is_no_rounding_of_ds():
    inputs = with_means(draw(jnp.bfloat16, T=100, S=1000, N=1), 8)
    results = rounded_truth(inputs)
    # As if delta came from the rounded output: each row of dS misses its sum by as much.
    lost = reference(*inputs).out - results[0].astype(np.float64)
    missed = (lost * inputs.d_out.astype(np.float64)).sum(-1, keepdims=True)
    results[2] = (results[2].astype(np.float64) + missed * 8 * 32**-0.5).astype(jnp.bfloat16)
    with pytest.raises(AssertionError, match=r"^dq, whose"):
        assert_accurate(results, inputs, rounds_ds=True)


@pytest.mark.parametrize("name", NAMES)
def test_one_nan(name):
    inputs = draw(jnp.bfloat16)
    results = rounded_truth(inputs)
    results[NAMES.index(name)].flat[77] = np.nan
    with pytest.raises(AssertionError, match=name):
        assert_accurate(results, inputs)


@pytest.mark.parametrize("compare", [assert_close, assert_near])
@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_scale_with_the_true_result(dtype, compare):
    want = np.random.default_rng(0).standard_normal(1000) / 100
    compare([want.astype(dtype)], [want], dtype)
    with pytest.raises(AssertionError):
        compare([(0.9 * want).astype(dtype)], [want], dtype)
