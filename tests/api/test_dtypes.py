"""Other dtypes than the usual ones, 64-bit mode, and JAX's strict rules of promotion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._selfcheck.reference import reference
from tests.support import with_reference
from tests.support.cases import CASES
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    check,
    draw,
    run,
)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("B", "T", "N", "H"), [(2, 128, 4, 64), (2, 20, 4, 8), (8, 256, 2, 32)])
def test_xla_takes_16_bits_with_several_rows_and_heads(B, T, N, H, kind):
    check(draw(kind, B=B, T=T, N=N, H=H), "xla")


@pytest.mark.parametrize("name", ["ragged_lengths_64", "ragged_every_mask_64"])
def test_under_jaxs_strict_settings(name, implementation):
    shape, options = CASES[name]
    inputs, options = draw(jnp.bfloat16, **shape), options | {"scale": np.array(0.1, np.float32)}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = run(inputs, implementation=implementation, **options)
        merged = jflash.merge(results[:1], results[1:2])
    assert_accurate((*merged, *results[2:]), inputs, **options)


@pytest.mark.parametrize("kind", [jnp.float16, jnp.float64, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_xla_takes_every_float(kind):
    with jax.enable_x64(kind == jnp.float64):
        inputs = draw(kind, T=300)
        results = run(inputs, implementation="xla", is_causal=True)
    exact = reference(*inputs, is_causal=True)
    for got, want in zip((results[0], *results[2:]), (exact.out, *exact[2:5]), strict=True):
        assert got.dtype == kind
        roundings = 64 if kind == jnp.float64 else 1
        bound = roundings * float(jnp.finfo(kind).eps) * np.abs(want).max()
        assert np.abs(np.asarray(got).astype(np.float64) - want).max() <= bound


def test_with_x64_enabled(implementation, dtype):
    with jax.enable_x64():
        check(
            draw(dtype, B=2, T=200),
            implementation,
            is_causal=True,
            query_offset=np.array([3, -9], np.int64),
            key_value_seq_lengths=np.array([200, 77], np.uint8),
            segment_ids=np.arange(-10, 190) // 80 * 2**32,
            mask=with_reference.blocks(with_reference.chance(0.8, 7, 7), 32)
            | with_reference.function(lambda b, n, i, j: j < 9),
        )


def test_x64_that_ends_before_the_program_is_lowered(implementation, dtype):
    qkv, ids = draw(dtype, T=16)[:3], np.arange(16) // 4
    attend = functools.partial(jflash.attention, implementation=implementation)

    def with_long_ids(*qkv):
        with jax.enable_x64():
            return attend(*qkv, segment_ids=jnp.arange(16) // 4 << 32)

    assert_close(jax.jit(with_long_ids)(*qkv), attend(*qkv, segment_ids=ids), dtype)
