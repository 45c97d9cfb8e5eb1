"""Keys and values with a large mean, which biased projections and similar tokens give.

A row of dS must have the right sum, because dQ gets what it misses times the keys' mean. So delta
must not magnify a rounding by the values' mean.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jflash._backends import xla
from jflash._backends.base import Device
from jflash._dispatch import devices
from tests.support import ring
from tests.support.cases import CASES
from tests.support.means import (
    assert_dq_is_as_good_as_jax_nns,
    assert_parts_cancel,
    assert_tf32_costs_one_mean,
    with_one_sink_token,
)
from tests.support.oracle import assert_accurate, check, draw, run, with_means
from tests.support.term_cases import TERM_CASES, dropout


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("H", "Hv"), [(64, 64), (128, 128), (256, 256), (192, 72)])
def test_in_16_bits(H, Hv, kind, implementation):
    for mean in (4, 32):
        check(with_means(draw(kind, T=300, H=H, Hv=Hv), mean), implementation)


@pytest.mark.parametrize("options", [dropout(1e-4), {"sinks": np.float32([-4, -9])}])
def test_with_a_term_that_changes_the_sum_of_the_weights(options, implementation):
    check(with_means(draw(jnp.bfloat16, T=300, H=64), 16), implementation, **options)


def test_a_few_queries_on_many_keys(implementation):
    check(with_means(draw(jnp.bfloat16, T=8, S=2100, N=4, K=1, H=64), 32), implementation)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("T", "N"), [(2304, 1), (100, 3)], ids=["stream_k", "heads"])
def test_parts_of_dv_that_cancel(T, N, kind, implementation):
    assert_parts_cancel(functools.partial(run, implementation=implementation), kind, T, N)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_a_rings_parts_of_dv_that_cancel(kind, implementation):
    around = functools.partial(ring.run, shards=3, implementation=implementation)
    assert_parts_cancel(around, kind, T=300, N=1)


def test_keys_alone(implementation):
    inputs = draw(jnp.bfloat16, T=2100, N=1, H=64)
    inputs = with_means(inputs, 64)._replace(value=inputs.value)
    assert_dq_is_as_good_as_jax_nns(inputs, implementation, float(jnp.finfo(jnp.bfloat16).eps))


def with_sink_tokens(dtype, H, seed):
    """Three of the keys share a component that lifts their logits by 60."""
    inputs = draw(dtype, T=1024, S=4096, N=1, H=H, seed=seed)
    inputs.query[..., 0], inputs.key[:, :3, :, 0] = 8, 60 * H**0.5 / 8
    return inputs._replace(d_lse=0 * inputs.d_lse)


@pytest.mark.parametrize(
    ("kind", "H"),
    [(jnp.bfloat16, 64), (jnp.bfloat16, 128), (jnp.bfloat16, 256), (jnp.float16, 256)],
)
def test_sink_tokens(kind, H, implementation):
    if kind == jnp.float16 and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12):
        pytest.skip("jax.nn has no float16 gradient on a CPU before JAX 0.12")
    for seed in range(3):
        inputs, epsilon = with_sink_tokens(kind, H, seed), float(jnp.finfo(kind).eps)
        assert_dq_is_as_good_as_jax_nns(inputs, implementation, epsilon, is_causal=False)


@pytest.mark.parametrize("sinks", [{}, {"sinks": np.float32([100])}], ids=["token", "logit"])
@pytest.mark.parametrize("H", [64, 128, 160, 256])
def test_a_sink_that_leaves_the_other_keys_almost_nothing(H, sinks, implementation):
    check(with_one_sink_token(jnp.bfloat16, T=200, H=H), implementation, is_causal=True, **sinks)


def test_float32_at_the_default_precision(in_float32):
    inputs = with_means(draw(jnp.float32, T=300, H=64), 32)
    with jax.default_matmul_precision("default"):
        assert_dq_is_as_good_as_jax_nns(inputs, in_float32, float(jnp.finfo(jnp.float16).eps))


@pytest.mark.parametrize(("T", "S", "H"), [(70, 261, 64), (16, 2048, 64), (200, 40, 256)])
def test_large_scores_on_oblong_tiles(T, S, H):
    """In such shapes, a CPU may round Q·Kᵀ and K·Qᵀ differently."""
    inputs = draw(jnp.float32, T=T, S=S, H=H)
    inputs = inputs._replace(query=inputs.query - 6, key=inputs.key + 6, d_lse=0 * inputs.d_lse)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_dq_is_as_good_as_jax_nns(inputs, "xla", 32 * np.finfo(np.float32).eps, False)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """The XLA back end takes an accelerator's path, on any machine."""
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "an accelerator"))


@pytest.fixture
def products_that_round(as_on_an_accelerator, monkeypatch):
    """Operands are rounded as a GPU's are: to the narrower one's dtype, or to TF32."""
    product = xla.tiles.product

    def rounding(equation, *operands):
        bits = min(10, *(jnp.finfo(x.dtype).nmant for x in operands))
        wide = (lax.reduce_precision(x.astype(jnp.float32), 8, bits) for x in operands)
        return product(equation, *wide)

    monkeypatch.setattr(xla.tiles, "product", rounding)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_products_in_bfloat16(products_that_round):
    check(with_means(draw(jnp.bfloat16, T=300, H=64), 32), "xla")


def test_products_in_tf32(products_that_round):
    assert_tf32_costs_one_mean("xla")


def test_a_ring_with_products_that_round(products_that_round):
    inputs = with_means(draw(jnp.bfloat16, T=300, H=64), 32)
    assert_accurate(ring.run(inputs, implementation="xla"), inputs)
    assert_tf32_costs_one_mean("xla", ring.run)


def test_a_ring_in_tf32(in_float32):
    assert_tf32_costs_one_mean(in_float32, ring.run)


@pytest.mark.parametrize(
    "name",
    [
        "ragged_lengths_64",
        "bottom_right_empty_rows",
        "ragged_long_64",
        "ragged_blocks_16_by_256",
        "ragged_sinks",
        "ragged_dropout_64",
    ],
)
def test_an_accelerators_delta(name, as_on_an_accelerator):
    shape, options = (CASES | TERM_CASES)[name]
    check(draw(jnp.float32, **shape), "xla", **options)
