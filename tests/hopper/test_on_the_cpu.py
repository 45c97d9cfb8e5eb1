"""A machine has a Hopper GPU, and the arrays are on its CPU all the same."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jflash
from jflash import _backends
from jflash._backends.base import Device
from tests.gpu import needs
from tests.oracle import check, draw
from tests.test_sharding import BY_BATCH_AND_HEAD, check_sharded, everything, mesh_of


@pytest.fixture(autouse=True)
def beside_a_gpu(monkeypatch):
    needs((0, 11, 2), "absl")
    monkeypatch.setattr(_backends, "device_of", lambda _: Device("gpu", "NVIDIA H100", 90, 132))
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("disable_jit", [False, True])
def test_the_xla_back_end_serves(disable_jit):
    inputs = draw(jnp.bfloat16, B=2, T=140, N=2, K=1)
    assert jflash.explain(*inputs[:3]).implementation == "hopper"
    with jax.disable_jit(disable_jit):
        check(inputs, None, is_causal=True)


def test_inside_shard_map():
    mesh, spec = mesh_of(), BY_BATCH_AND_HEAD
    function = jax.shard_map(everything, mesh=mesh, in_specs=(spec, P("data")), out_specs=spec)
    found, _ = check_sharded(function, mesh, draw(jnp.bfloat16, B=4, T=140, N=4, K=2), spec)
    assert not found


def test_asking_for_hopper_is_an_error():
    attend = jax.jit(functools.partial(jflash.attention, implementation="hopper"))
    with pytest.raises(ValueError, match="implementation='hopper' needs its arrays on a GPU"):
        attend(*draw(jnp.bfloat16, B=1, T=8, N=1, K=1)[:3])
