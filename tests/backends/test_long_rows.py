"""Tensor cores lose a share of each sum that grows with its length, so kernels keep sums short."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash._dispatch import devices
from tests.support.cases import CAUSAL, Case, lengths
from tests.support.means import assert_dq_is_as_good_as_jax_nns
from tests.support.oracle import check, draw, run, with_means, with_spikes
from tests.support.term_cases import dropout
from tests.support.with_reference import array, normal

_LATE = array(np.arange(6200) >= 47 * np.arange(130)[:, None])
#: For `with_spikes`.
CASES = {
    "three_warpgroups": Case(dict(T=2101, S=4500, N=1, H=64), CAUSAL | {"query_offset": 2399}),
    "rows_that_start_late": Case(dict(T=130, S=6200, H=128), {"mask": _LATE, "sinks": normal(2)}),
    "ends_of_legs": Case(dict(B=4, T=70, S=4300, N=1, H=128), lengths(keys=(2176, 2177, 4224, 9))),
    "dropout": Case(dict(T=130, S=4300, H=256), dropout(0.2)),
    "bias": Case(dict(T=130, S=4300, H=72), {"bias": 3 * normal(4300)}),
    "pack_gqa": Case(dict(T=4, S=13000, N=4, K=1, H=64), {}),
    "wide": Case(dict(T=130, S=4300, K=1, H=576, Hv=512), {"sinks": normal(2)}),
}


@pytest.fixture(autouse=True)
def two_multiprocessors(monkeypatch):
    """With more, these few rows would be cut into short splits."""
    device = dataclasses.replace(devices.device_of([]), cores=2)
    monkeypatch.setattr(devices, "device_of", lambda _: device)


@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation):
    shape, options = CASES[name]
    check(with_spikes(draw(jnp.float16, **shape)), implementation, **options)


def test_dropout_that_keeps_next_to_nothing(implementation):
    """Where it drops both peaks, the first weights are subnormal and the others round to 0."""
    inputs = draw(jnp.float16, T=128, S=2048, H=64)
    inputs.query[..., 0], inputs.query[..., 1:] = 8, 0
    inputs.key[..., 0] = np.where(np.arange(2048) < 256, 0, 82)[:, None]
    inputs.key[:, 130, :, 0], inputs.key[:, 260, :, 0] = 50, 100
    results = run(inputs, implementation=implementation, **dropout(0.5))
    assert all(np.isfinite(x).all() for x in results)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(
    ("kind", "H"),
    [
        *[(jnp.bfloat16, 64), (jnp.float16, 72), (jnp.float16, 128), (jnp.float16, 256)],
        pytest.param(jnp.float16, 512, id="wide"),
    ],
)
def test_keys_and_values_with_a_mean(kind, H, implementation):
    inputs, epsilon = with_means(draw(kind, T=128, S=32768, H=H), 4), float(jnp.finfo(kind).eps)
    assert_dq_is_as_good_as_jax_nns(inputs, implementation, epsilon, is_causal=False)


@pytest.mark.needs("gpu")
def test_a_mean_in_tf32(in_float32):
    inputs, epsilon = with_means(draw(jnp.float32, T=128, S=32768, H=64), 4), np.finfo("f2").eps
    with jax.default_matmul_precision("default"):
        assert_dq_is_as_good_as_jax_nns(inputs, in_float32, float(epsilon), is_causal=False)
