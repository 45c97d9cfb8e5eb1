"""Mosaic GPU takes the kernels of each kind of call, which needs no GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import h200, oracle, paged_cases, term_cases
from tests.support.cases import CASES
from tests.support.h200_calls import arguments, everything
from tests.support.hopper.kernels import BOTH_PASSES, WITH_REDUCTION, WITHOUT_FINISH, kernels
from tests.support.oracle import with_gradients
from tests.support.with_reference import modifier, normal

pytestmark = pytest.mark.needs("mosaic compiler")


@pytest.mark.parametrize("name", [x for x in CASES if "decode" in x or "few" in x])
def test_pack_gqa_and_split_kv_lower(name):
    assert_lowers(*CASES[name])


@pytest.mark.parametrize("name", term_cases.TERM_CASES)
def test_every_case_of_the_terms_lowers(name):
    """Each release of JAX refuses other operations, and a GPU may have only one of them."""
    assert_lowers(*term_cases.TERM_CASES[name])


def assert_lowers(shape, options):
    on_the_gpu = NamedSharding(arguments()[1].sharding.mesh, P())
    function = functools.partial(oracle.run, implementation="hopper", **options)
    lowered = jax.jit(function).lower(
        jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_the_gpu),
            oracle.draw(jnp.bfloat16, **shape),
        )
    )
    assert lowered.as_text().count("@mosaic_gpu") >= 2


@pytest.mark.parametrize("bias_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("H", [128, 256, 576])
def test_every_term_fits_into_shared_memory(H, bias_dtype):
    def many_tables(s, b, n, i, j):
        return sum((s * (i % m) + j % m for m in range(3, 7)), s)

    def function(inputs, arrays):
        options = term_cases.everything(4, 16, 256, 256) | {"reproducible": True}
        options |= {
            "score_mod": modifier(lambda _, *at: many_tables(*at)),
            "scale": arrays["sinks"][0],
        }
        return with_gradients(functools.partial(oracle.attend, **options), inputs, arrays)

    arrays = {"bias": normal(256, 256, dtype=jnp.dtype(bias_dtype)), "sinks": normal(16)}
    compiled = jax.jit(function).lower(arguments(T=256, H=H, Hv=min(H, 512))[0], arrays).compile()
    others = {128: WITHOUT_FINISH, 256: WITH_REDUCTION, 576: ["forward", *["reduction"] * 3]}
    assert kernels(compiled) == sorted([*others[H], "bias"])


@pytest.mark.parametrize(
    "setting",
    [
        jax.enable_x64,
        jax.checking_leaks,
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
    ids=["x64", "leaks", "rank", "dtype"],
)
@pytest.mark.parametrize("is_decoding", [False, True])
def test_under_a_setting_of_jax(setting, is_decoding):
    h200.forget_kernels()
    inputs, lengths = arguments(T=2 if is_decoding else 4096, S=4096, K=4, H=64)
    with setting():
        lowered = jax.jit(functools.partial(everything, is_causal=True)).lower(inputs, lengths)
    assert kernels(lowered.compile()) == (
        sorted([*BOTH_PASSES, "combine"]) if is_decoding else WITHOUT_FINISH
    )


@pytest.mark.parametrize("is_invariant", [False, True])
def test_a_mixed_batch_under_strict_promotion(is_invariant):
    drawn = paged_cases.draw("ragged_mixed", jnp.float16)
    function = jax.jit(drawn.function("paged_attention", "hopper", batch_invariant=is_invariant))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "jflash_forward" in h200.lower(function, [drawn.paged().arrays]).as_text()
