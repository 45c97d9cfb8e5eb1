"""How the temporary memory of a compiled call grows with its length."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash import masks
from jflash._selfcheck.timing import forward_and_backward
from tests.support.oracle import Inputs, with_gradients


def temporary_bytes(implementation, dtype, T, mask):
    x = jax.ShapeDtypeStruct((1, T, 4, 64), dtype)
    inputs = Inputs(x, x, x, x, jax.ShapeDtypeStruct((1, T, 4), jnp.float32))
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation
    )
    function = jax.jit(lambda x, mask: with_gradients(functools.partial(attend, mask=mask), x))
    return function.lower(inputs, mask).compile().memory_analysis().temp_size_in_bytes


def booleans(*shape):
    return jax.ShapeDtypeStruct(shape, bool)


def documents(T):
    return masks.Segments(jax.ShapeDtypeStruct((1, T), jnp.int32))


LINEAR = {
    "causal": lambda T: masks.Causal(),
    "window": lambda T: masks.Window(512, 512),
    "segments": lambda T: documents(T) & masks.Window(512, 0),
    "unions": lambda T: masks.Causal() & (masks.Window(512, 0) | masks.Prefix(4)) | documents(T),
    "keys": lambda T: booleans(1, 1, 1, T),
}


@pytest.mark.parametrize("name", LINEAR)
def test_memory_is_linear(name, implementation, dtype):
    small, large = (
        temporary_bytes(implementation, dtype, T, LINEAR[name](T)) for T in (2**14, 2**20)
    )
    assert large <= 1.06 * 64 * small


@pytest.mark.parametrize(
    ("mask", "bits"),
    [
        (booleans(2**15, 2**15), 2.1),
        (masks.FromFunction(lambda b, n, i, j: (i - j) % 3 == 0), 2.2),
        (masks.Blocks(booleans(2**15, 2048), (1, 16)), 0.15),
        (masks.Blocks(booleans(33, 33), 1021), 0.01),
        (masks.Blocks(booleans(256, 256), 128), 0.05),
        (masks.Blocks(booleans(2048, 128), (16, 256)), 0.15),
    ],
    ids=str,
)
def test_bits_a_score_of_both_passes(mask, bits, implementation, dtype):
    if implementation == "triton":
        # A schedule holds an int32 for each tile, and these tiles can be as small as 64 by 32.
        bits = max(bits, 32 / (64 * 32))
    plain, masked = (temporary_bytes(implementation, dtype, 2**15, x) for x in (None, mask))
    assert 8 * (masked - plain) <= bits * 2**30


def test_a_mask_by_head_repeats_no_shared_keys(implementation, dtype):
    mask = masks.FromFunction(lambda b, n, i, j: (i + j + n) % 3 == 0)
    attend = functools.partial(jflash.attention, mask=mask, implementation=implementation)
    query, key = (jax.ShapeDtypeStruct((16, *x, 64), dtype) for x in ((8, 32), (2**15, 1)))
    memory = jax.jit(attend).lower(query, key, key).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.argument_size_in_bytes


def test_memory_on_a_cpu_is_under_a_200th_of_jax_nns():
    def temporary_bytes(attend):
        cpu = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "x"), jax.P())
        x = jax.ShapeDtypeStruct((1, 32_768, 4, 64), jnp.float32, sharding=cpu)
        function = jax.jit(forward_and_backward(functools.partial(attend, is_causal=True)))
        with jax.default_device(jax.devices("cpu")[0]):
            return function.lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert 200 * temporary_bytes(jflash.attention) < temporary_bytes(jax.nn.dot_product_attention)
