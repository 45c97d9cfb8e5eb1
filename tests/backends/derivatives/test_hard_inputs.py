"""Inputs on which a tangent is the small difference of large terms.

With Ṡ for the logits' tangent, the output's is (P ∘ Ṡ)·V + P·V̇ - lsė O. A mean of the keys or of
their tangents adds a constant to each row of Ṡ, which must cancel. So must all of Ṡ where one key
takes all the weight. A mean of the values magnifies whatever is left.
"""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jflash._backends.xla import tiles
from jflash._dispatch import devices
from tests.support.derivatives import cases, ways
from tests.support.derivatives.oracle import check, check_each, run, sample
from tests.support.means import assert_dq_is_as_good_as_jax_nns
from tests.support.oracle import draw, with_means, with_spikes

ON_THIS_DEVICE = {"rounds_ds": jax.default_backend() == "gpu"}


@pytest.mark.parametrize("way", [ways.meanflow, *ways.SECOND_ORDER])
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("H", [64, 128, 256])
def test_in_16_bits(H, kind, way, implementation):
    samples = cases.hard_samples(way, kind, T=140, S=400, N=1, H=H)
    check_each(samples, implementation, **ON_THIS_DEVICE)


def test_xla_with_products_that_round_as_on_a_gpu(monkeypatch):
    usual = tiles.product

    def product(equation, *operands):
        return usual(equation, *(lax.reduce_precision(x, 8, 7) for x in operands))

    monkeypatch.setattr(tiles, "product", product)
    jax.clear_caches()
    try:
        check_each(cases.hard_samples(ways.jvp, jnp.bfloat16, T=20, S=300, N=1, H=64), "xla")
    finally:
        jax.clear_caches()


@pytest.mark.parametrize("way", [ways.jvp, ways.forward_over_reverse])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_in_float32(precision, way, in_float32):
    samples = cases.hard_samples(way, jnp.float32, T=140, S=400, N=1, H=64)
    check_each(samples, in_float32, precision=precision, **ON_THIS_DEVICE)


@pytest.mark.parametrize("way", [ways.meanflow, ways.forward_over_reverse])
def test_a_bias_of_minus_a_billion(way, implementation, dtype):
    check_each(cases.additive_masks(way, dtype, T=290, S=300, H=64), implementation)


@pytest.mark.parametrize("way", ways.FIRST_ORDER)
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_a_bias_whose_tangent_is_the_least_float_too(kind, way, implementation):
    check(cases.with_a_gain_on_its_mask(way, kind, T=300, N=1, H=64), implementation)


@pytest.fixture
def two_multiprocessors(monkeypatch):
    """With more, a few rows might be cut into short splits."""
    device = dataclasses.replace(devices.device_of([]), cores=2)
    monkeypatch.setattr(devices, "device_of", lambda _: device)


@pytest.mark.parametrize("way", [ways.meanflow, ways.forward_over_reverse])
@pytest.mark.parametrize("H", [64, 128])
def test_long_rows(H, way, implementation, two_multiprocessors):
    shape = dict(T=130, S=4300, N=1, H=H)
    each = {
        "spikes": with_spikes(draw(jnp.float16, **shape)),
        "means": with_means(draw(jnp.float16, **shape), 4),
    }
    samples = {name: sample(way, inputs, {}) for name, inputs in each.items()}
    check_each(samples, implementation, **ON_THIS_DEVICE)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("kind", "H"), [(jnp.bfloat16, 64), (jnp.float16, 72), (jnp.float16, 128)])
def test_meanflow_on_very_long_rows_with_a_mean(kind, H, implementation, two_multiprocessors):
    """Tensor cores lose a share of a long sum, which must not reach delta."""
    inputs, epsilon = with_means(draw(kind, T=128, S=32768, H=H), 4), float(jnp.finfo(kind).eps)
    ours = run(sample(ways.meanflow, inputs, {}), implementation=implementation).gradients["query"]
    assert_dq_is_as_good_as_jax_nns(inputs, implementation, epsilon, is_causal=False, ours=ours)
