"""Tangents and second derivatives of every kind of call, on every back end."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle
from tests.support.cases import CAUSAL, ints
from tests.support.derivatives import cases, ways
from tests.support.derivatives.cases import DERIVATIVE_CASES, TANGENT_CASES
from tests.support.derivatives.oracle import TENSORS, assert_accurate, check, run, sample
from tests.support.oracle import draw
from tests.support.term_cases import TERM_CASES, everything, slopes
from tests.support.with_reference import normal

EVERY_WAY = pytest.mark.parametrize("way", ways.WAYS.values())


def in_its_kernels(name, way, dtype):
    """Those for derivatives take float32 only up to a head size of 128."""
    shape = (DERIVATIVE_CASES | TANGENT_CASES)[name].shape
    return cases.sample(name, way, jnp.float16 if shape.get("H", 0) > 128 else dtype)


@pytest.mark.parametrize("name", DERIVATIVE_CASES | TANGENT_CASES)
def test_tangents(name, implementation, dtype):
    check(in_its_kernels(name, ways.jvp, dtype), implementation)


@pytest.mark.parametrize("name", DERIVATIVE_CASES | TANGENT_CASES)
def test_meanflow(name, implementation, dtype):
    """The kernel for tangents also leaves all that the backward pass reads."""
    check(in_its_kernels(name, ways.meanflow, dtype), implementation)


@pytest.mark.parametrize(
    ("name", "way"), list(zip(DERIVATIVE_CASES, itertools.cycle(ways.SECOND_ORDER)))
)
def test_second_derivatives(name, way, implementation, dtype):
    """The three orders share their kernels, so they take turns."""
    check(in_its_kernels(name, way, dtype), implementation)


@EVERY_WAY
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["ragged_small", "ragged_every_term_128"])
def test_in_16_bits(name, kind, way, implementation):
    check(cases.sample(name, way, kind), implementation)


@pytest.mark.parametrize("way", [ways.meanflow, ways.forward_over_reverse])
@pytest.mark.parametrize("H", [64, 128])
def test_in_tf32(H, way, in_float32):
    given = cases.sample(f"ragged_lengths_{H}", way, jnp.float32)
    check(given, in_float32, precision="default", rounds_ds=True)


@pytest.mark.parametrize(
    "along",
    [
        *(*TENSORS, "query key", "query value", "key value", "query key value"),
        *("bias", "alibi_slopes", "sinks", "value sinks", "key bias"),
    ],
)
@pytest.mark.parametrize("way", ways.FIRST_ORDER)
def test_some_tangents(way, along, implementation, dtype):
    shape, options = DERIVATIVE_CASES["ragged_small"]
    options = options | {"bias": normal(150, 170), "alibi_slopes": slopes(2)}
    check(sample(way, draw(dtype, **shape), options, along.split()), implementation)


@pytest.mark.parametrize(
    "along",
    [
        *TENSORS,
        "sinks",
        "d_out",
        "d_lse",
        "query key",
        "query value",
        "query key value",
        "value d_out",
    ],
)
@pytest.mark.parametrize("way", ways.SECOND_ORDER)
def test_second_derivatives_along_some_arrays(way, along, implementation, dtype):
    check(cases.sample("ragged_small", way, dtype, along=along.split()), implementation)


def test_one_tangent_on_each_side_of_square_tiles(implementation):
    """The tangents of the scores and of dP are then single products of operands of one shape."""
    inputs = draw(jnp.bfloat16, T=40, N=1, H=256)
    check(sample(ways.reverse_over_reverse, inputs, {}, ["query", "value"]), implementation)


@pytest.mark.parametrize("way", ways.FIRST_ORDER)
def test_batch_invariance_keeps_the_bits_of_the_output(way, implementation, dtype):
    given = cases.sample("ragged_small", way, dtype).with_padding(np.nan)
    how = {"implementation": implementation, "batch_invariant": True}
    found = run(given, **how)
    assert_accurate(found, given)
    np.testing.assert_array_equal(
        found.results[0], oracle.run(given.inputs, **given.options, **how)[0]
    )


@pytest.mark.parametrize("way", [ways.meanflow, *ways.SECOND_ORDER])
def test_by_the_arrays_of_every_term(way, implementation, dtype):
    options = everything(2, 2, 40, 40) | CAUSAL | {"query_offset": ints(-3, 0)}
    along = *TENSORS, *oracle.learned(options)[0]
    check(sample(way, draw(dtype, B=2, T=40), options, along), implementation, stays_on_xla=True)


def test_second_derivatives_of_a_score_mod_that_is_curved(implementation, dtype):
    shape, options = TERM_CASES["score_mod_of_many_operations"]
    given = sample(ways.forward_over_reverse, draw(dtype, **shape), options)
    check(given, implementation, stays_on_xla=True)


@pytest.mark.parametrize("way", [ways.meanflow, ways.reverse_over_reverse])
def test_wide_heads(way, implementation, dtype):
    H = 192 if dtype == jnp.float32 else 320
    check(sample(way, draw(dtype, T=70, N=1, H=H), CAUSAL), implementation, stays_on_xla=True)


def test_terms_that_fill_shared_memory(implementation, dtype):
    check(cases.in_one_stage(dtype, T=300, S=290), implementation)
