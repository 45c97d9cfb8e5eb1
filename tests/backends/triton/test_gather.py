"""The kernels that gather, in Triton's interpreter and its compiler."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash import masks
from jflash._selfcheck.timing import forward_and_backward
from tests.support import gather_cases, oracle
from tests.support.gather_cases import BY_KEY, BY_QUERY
from tests.support.triton.machine_code import MOST_SPILLED_BYTES, SHARED_MEMORY

pytestmark = pytest.mark.needs("triton package")

BY_KEY_KERNELS = {"jflash_by_key", "jflash_by_key_dkv", "jflash_merge_parts", "jflash_add_parts"}


@pytest.fixture
def launched(interpreted_triton, monkeypatch):
    """The names of the kernels that were traced, for 9.0."""
    from jflash._backends.triton import launch

    names, usual = set(), launch.bridge().triton_call

    def recording(*inputs, name, **more):
        names.add(name)
        return usual(*inputs, **more)

    monkeypatch.setattr(launch.bridge(), "triton_call", recording)
    interpreted_triton(90)
    return names


@pytest.mark.parametrize("name", BY_KEY)
def test_by_key(name, launched):
    shape, options = BY_KEY[name]
    oracle.check(oracle.draw(jnp.bfloat16, **shape), "triton", **options)
    assert launched == BY_KEY_KERNELS


@pytest.mark.parametrize("name", BY_QUERY)
def test_by_query(name, launched):
    shape, options = BY_QUERY[name]
    oracle.check(oracle.draw(jnp.bfloat16, **shape), "triton", **options)
    assert launched >= {"jflash_forward", "jflash_by_query_backward", "jflash_by_query_dq"}


@pytest.mark.parametrize("S", [2**16 - 1, 2**16])
def test_long_lists(S, launched, monkeypatch):
    gather_cases.check_long_lists(S, "triton", monkeypatch)


def test_a_latent_is_trained(launched):
    gather_cases.check_latent_training(jnp.bfloat16, "triton")
    assert "jflash_by_query_backward" in launched


@pytest.mark.parametrize("name", gather_cases.PAGED_GATHER_CASES)
def test_pages(name, launched):
    gather_cases.draw_paged(name, jnp.bfloat16).check("triton")


@pytest.mark.parametrize(("dtype", "precision"), [(jnp.float16, None), (jnp.float32, "default")])
def test_parts_in_float32(dtype, precision, launched):
    shape, options = BY_KEY["function_of_the_head"]
    oracle.check(oracle.draw(dtype, **shape), "triton", precision=precision, **options)


@pytest.mark.parametrize(("dtype", "cap"), [(jnp.bfloat16, 3.0), (jnp.float32, None)])
def test_idle_keys_in_a_strip_may_be_huge(dtype, cap, launched):
    """They are finite, but their products overflow."""
    shape, options = BY_KEY["function_of_the_head"]
    options = options | {"logits_soft_cap": cap}
    inputs = oracle.with_padding(oracle.draw(dtype, **shape), jnp.finfo(dtype).max, **options)
    results = oracle.run(inputs, implementation="triton", **options)
    oracle.assert_accurate(results, inputs, **options)
    assert launched == BY_KEY_KERNELS


def test_parts_in_16_bits_keep_delta_exact(launched):
    """An error in delta would reach dQ times the keys' mean. Rounding dS does too, but less."""
    shape, options = BY_KEY["ragged_nsa"]
    inputs = oracle.with_means(oracle.draw(jnp.bfloat16, **shape), 8)
    results = oracle.run(inputs, implementation="triton", **options)
    oracle.assert_accurate(results, inputs, rounds_ds=True, **options)


@pytest.mark.parametrize("name", ["ragged_odd_group_with_terms", "ragged_single_keys"])
def test_several_rounds(name, launched, stored_bytes, monkeypatch):
    """The last one overlaps the one before it. A row's parts take several steps too."""
    monkeypatch.setattr("jflash._backends.triton.gather_tuning._PARTS_AT_ONCE", 1)
    stored_bytes(150_000)
    shape, options = gather_cases.GATHER_CASES[name]
    oracle.check(oracle.draw(jnp.bfloat16, **shape), "triton", **options)


@pytest.mark.needs("triton compiler")
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("H", "block", "dtype"),
    [
        *((H, block, jnp.bfloat16) for H in (64, 128, 256) for block in (64, 512)),
        *((H, 512, jnp.float32) for H in (64, 128, 256)),
        (576, 1, jnp.bfloat16),
    ],
)
def test_the_kernels_fit_the_card(H, block, dtype, capability, kernels_of, tmp_path):
    N = 128 if block == 1 else 16
    query, key = (jax.ShapeDtypeStruct((1, 8192, heads, H), dtype) for heads in (N, 1))
    out, value = (x.update(shape=(*x.shape[:3], min(H, 512))) for x in (query, key))
    mask = masks.Selected(jax.ShapeDtypeStruct((8192, 2), jnp.int32), (1, block))

    def both(mask, *arrays):
        options = {"mask": mask, "implementation": "triton", "precision": "highest"}
        return forward_and_backward(functools.partial(jflash.attention, **options))(*arrays)

    kernels = kernels_of(capability, both, mask, query, key, value, out)
    assert any("_by_" in x.name for x in kernels)
    for kernel in kernels:
        assert kernel.shared_bytes <= 1024 * SHARED_MEMORY[capability], kernel.name
        assert kernel.spilled_bytes(tmp_path) <= MOST_SPILLED_BYTES, kernel.name
