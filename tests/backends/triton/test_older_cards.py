"""Runs the code and the tiles of Ampere and Ada on a later GPU, which takes their PTX too."""

import jax.numpy as jnp
import pytest

from jflash._backends.base import Device
from jflash._dispatch import devices
from tests.support.cases import CASES, KINDS, lengths
from tests.support.derivatives import cases as derivative_cases
from tests.support.derivatives import oracle as derivatives
from tests.support.derivatives import ways
from tests.support.large_logits import CALLS, of_every_size
from tests.support.oracle import check, draw
from tests.support.sparse import cases
from tests.support.term_cases import TERM_CASES

pytestmark = [
    pytest.mark.needs("triton"),
    pytest.mark.parametrize("implementation", ["triton"], indirect=True),
]


@pytest.fixture(params=[80, 86])
def older_card(request, implementation, monkeypatch):
    from jflash._backends.triton import launch

    capability = request.param
    runtime = launch.bridge().triton_lib.triton_kernel_call_lib
    own, usual = devices.device_of([]).capability, runtime.TritonKernel
    if capability == 80 and own not in (90, 100, 103):
        pytest.skip("needs a GPU with more shared memory than an A100")
    if capability > own:
        pytest.skip("needs a later GPU")
    monkeypatch.setattr(runtime, "TritonKernel", lambda *parts: usual(*parts[:-1], own))
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "older", capability, 80))


@pytest.mark.parametrize("name", ["ragged_lengths", "ragged_every_term"])
@pytest.mark.parametrize("H", [64, 128, 256])
@pytest.mark.parametrize("kind", KINDS)
def test_case(kind, H, name, older_card):
    (dtype, precision), (shape, options) = KINDS[kind], (CASES | TERM_CASES)[f"{name}_{H}"]
    check(draw(dtype, **shape), "triton", precision=precision, **options)


@pytest.mark.parametrize("name", ["ragged_lengths", "ragged_every_term"])
@pytest.mark.parametrize("kind", KINDS)
def test_wide_heads(kind, name, older_card):
    (dtype, precision), (shape, options) = KINDS[kind], (CASES | TERM_CASES)[f"{name}_256"]
    inputs = draw(dtype, **shape | {"H": 576, "Hv": 512})
    check(inputs, "triton", precision=precision, **options)


@pytest.mark.parametrize("name", ["ragged_lengths", "ragged_every_term"])
@pytest.mark.parametrize("H", [64, 128, 256])
def test_derivatives(H, name, older_card):
    given = derivative_cases.sample(f"{name}_{H}", ways.forward_over_reverse, jnp.bfloat16)
    derivatives.check(given, "triton")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_large_logits(dtype, older_card):
    """All kernels must order a score's sum alike."""
    shape, options = CALLS["bias"]
    check(of_every_size(dtype, **shape), "triton", **options, **lengths(keys=(170,)))


@pytest.mark.parametrize("name", ["blocks_of_16", "blocks_64_by_32", "blocks_of_128"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_sparse_case(dtype, name, older_card):
    for operation in cases.OPERATIONS:
        cases.check(operation, name, dtype)
