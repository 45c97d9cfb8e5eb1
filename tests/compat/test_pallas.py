"""`ragged_paged_attention` against the reference that JAX ships with its TPU kernel."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as original
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash._selfcheck.reference import reference
from jflash.compat import _ragged_paged
from jflash.compat.pallas import ragged_paged_attention
from tests.support import oracle, sequences
from tests.support.cases import ints
from tests.support.meshes import collectives, mesh_of
from tests.support.paged_cases import E4M3, INT8, eight_bits, left

SHAPE = dict(queries=(1, 70, 0, 9), keys=(200, 90, 30, 9), page=16, N=8, K=2, H=128)
TOKENS = sum(SHAPE["queries"])


@pytest.fixture
def each_back_end(each_default):
    _ragged_paged._attend.clear_cache()  # Its traces remember how the back end is chosen.
    yield each_default
    _ragged_paged._attend.clear_cache()


def arguments_of(drawn):
    """With room for two more sequences, whose entries hold garbage."""
    arrays = drawn.paged().arrays
    pool = np.stack([arrays["key_pages"], arrays["value_pages"]], 3)
    return {
        "q": arrays["query"],
        "kv_pages": pool.reshape(*pool.shape[:2], -1, pool.shape[-1]),
        "kv_lens": np.append(drawn.keys, ints(-5, 2**31 - 1)),
        "page_indices": np.pad(arrays["page_table"], ((0, 2), (0, 0)), constant_values=-7),
        "cu_q_lens": np.append(arrays["cu_seqlens_q"], ints(0, 10**6)),
        "num_seqs": ints(len(drawn.keys)),
    }


def by_the_original(arguments, **options):
    """That reads the slots behind a window too, so they must not hold NaN."""
    pool = arguments["kv_pages"]
    pool = np.nan_to_num(pool.astype(np.float32)).astype(pool.dtype)
    count = arguments["num_seqs"]
    table = arguments["page_indices"].clip(0, len(pool) - 1)

    def function(q, pool, table):
        lengths, boundaries = arguments["kv_lens"], arguments["cu_q_lens"]
        return original.ref_ragged_paged_attention(
            q, pool, lengths, table, boundaries, count, **options
        )

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(arguments["q"], pool, table)


def assert_as_the_original(arguments, dtype, **options):
    got = jax.jit(functools.partial(ragged_paged_attention, **options))(**arguments)
    assert (got.shape, got.dtype) == (arguments["q"].shape, arguments["q"].dtype)
    oracle.assert_close(got[:TOKENS], by_the_original(arguments, **options), dtype)
    assert not np.asarray(got[TOKENS:]).any()
    return got


#: Arguments of `sequences.draw`, the options, and what those mean to `paged_attention`.
CASES = {
    "defaults": ({"spread": 0.3}, {}, {"scale": 1.0}),
    "ragged_window_and_cap": (
        {"page": 3, "H": 40},
        {"sm_scale": 0.2, "sliding_window": 17, "soft_cap": -2.0, "mask_value": None},
        {"scale": 0.2, "logits_soft_cap": 2.0} | left(16),
    ),
    "ragged_e4m3": (
        eight_bits(E4M3, E4M3, 0.03, 0.02) | {"page": 64},
        {"sm_scale": 0.1, "k_scale": 0.03, "v_scale": 0.02, "mask_value": -1e30},
        {"scale": 0.1},
    ),
    "int8": (
        eight_bits(INT8, INT8, 0.03, None) | {"H": 64},
        {"sm_scale": 0.1, "k_scale": 0.03, "sliding_window": 1},
        {"scale": 0.1} | left(0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, each_back_end, dtype):
    shape, options, meaning = CASES[name]
    drawn = sequences.draw(dtype, meaning, **SHAPE | shape)
    out = assert_as_the_original(arguments_of(drawn), dtype, **options)
    exact = reference(*drawn.inputs, **drawn.as_batch_rows).out
    oracle.assert_close(drawn.paged().rows(out), exact, dtype)


def test_scales_of_a_wide_pool():
    arguments = arguments_of(sequences.draw(jnp.float32, **SHAPE))
    options = {"sm_scale": 0.1, "k_scale": -0.5, "v_scale": 3.0, "soft_cap": 2.0}
    assert_as_the_original(arguments, jnp.float32, **options)


def test_traced_scales_under_strict_promotion():
    arguments = arguments_of(sequences.draw(jnp.bfloat16, **SHAPE))
    scales = {"sm_scale": 0.125, "k_scale": 0.5, "v_scale": 3.0}
    traced = dict(zip(scales, jnp.array(list(scales.values()), jnp.bfloat16), strict=True))
    with jax.numpy_dtype_promotion("strict"):
        out = jax.jit(ragged_paged_attention)(**arguments, **traced)
    oracle.assert_close(out[:TOKENS], by_the_original(arguments, **scales), jnp.bfloat16)


def test_queries_that_are_wider_than_the_pool():
    arguments = arguments_of(sequences.draw(jnp.bfloat16, **SHAPE))
    arguments["q"] = arguments["q"].astype(np.float32)
    assert_as_the_original(arguments, jnp.bfloat16, sm_scale=0.1)


def test_the_signature_is_the_originals():
    def plain(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert plain(ragged_paged_attention) == plain(original.ragged_paged_attention)


def test_other_numbers_of_sequences_need_no_new_program(compiles):
    arguments = arguments_of(sequences.draw(jnp.float32, **SHAPE))
    tuning = {"num_kv_pages_per_block": 2, "num_queries_per_block": 8, "vmem_limit_bytes": 2**20}
    whole = np.asarray(ragged_paged_attention(**arguments))
    for count in (0, 2):
        attend = functools.partial(ragged_paged_attention, **arguments | {"num_seqs": ints(count)})
        assert not compiles(functools.partial(attend, **tuning))
        is_used = np.arange(len(whole)) < arguments["cu_q_lens"][count]
        np.testing.assert_array_equal(attend(), np.where(is_used[:, None, None], whole, 0))


def test_wrong_traced_values_give_nan():
    arguments = arguments_of(sequences.draw(jnp.float32, **SHAPE))
    attend = jax.jit(ragged_paged_attention)
    for count in (-1, 7):
        assert np.isnan(attend(**arguments | {"num_seqs": ints(count)})).all()
    for length in (10**6, 69):  # It has 70 queries.
        arguments["kv_lens"][1] = length
        is_nan = np.isnan(attend(**arguments)).all((1, 2))
        assert list(np.flatnonzero(is_nan)) == list(range(1, 71))


@pytest.mark.parametrize("stored", [jnp.bfloat16, E4M3])
def test_the_pool_is_not_copied(stored, each_back_end):
    pool = jax.ShapeDtypeStruct((2**14, 16, 4, 128), stored)
    integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(4,), (4, 64), (5,), (1,)])
    attend = jax.jit(functools.partial(ragged_paged_attention, k_scale=0.5, v_scale=2.0))
    lowered = attend.lower(jax.ShapeDtypeStruct((40, 8, 128), jnp.bfloat16), pool, *integers)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < pool.size // 8


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_heads_need_no_collective(kind):
    arguments = arguments_of(sequences.draw(jnp.float32, **SHAPE))
    specs = {"q": P(None, "model"), "kv_pages": P(None, None, "model")}
    placed = {
        name: jax.device_put(x, NamedSharding(mesh_of(kind), specs.get(name, P())))
        for name, x in arguments.items()
    }
    attend = jax.jit(functools.partial(ragged_paged_attention, sm_scale=0.1))
    compiled = attend.lower(**placed).compile()
    assert not collectives(compiled)
    out = np.asarray(compiled(**placed))[:TOKENS]
    oracle.assert_close(out, by_the_original(arguments, sm_scale=0.1), jnp.float32)


POOL = np.ones((6, 4, 4, 8), np.float32)
GOOD = {
    "q": np.ones((9, 4, 8), np.float32),
    "kv_pages": POOL,
    "kv_lens": [12, 5, -1],
    "page_indices": [[0, 1, 2], [3, 4, 5], [9, 9, 9]],
    "cu_q_lens": [0, 4, 9, 0],
    "num_seqs": [2],
}


def test_lists():
    np.testing.assert_allclose(ragged_paged_attention(**GOOD), GOOD["q"], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", GOOD["q"][0], ValueError),
        ("q", GOOD["q"].astype(int), TypeError),
        ("kv_pages", POOL[0], ValueError),
        ("kv_pages", POOL[:, :, :3], ValueError),
        ("kv_pages", np.ones((6, 4, 6, 8)), ValueError),
        ("kv_pages", POOL[..., :4], ValueError),
        ("kv_pages", POOL.astype(np.uint8), TypeError),
        ("kv_lens", [12, 5], ValueError),
        ("kv_lens", [13, 5, 0], ValueError),
        ("kv_lens", [3, 5, 0], ValueError),
        ("kv_lens", [12.0, 5.0, 0.0], TypeError),
        ("page_indices", [0, 1, 2], ValueError),
        ("cu_q_lens", [0, 4, 9], ValueError),
        ("cu_q_lens", [0, 4, 3, 9], ValueError),
        ("cu_q_lens", [0, 4, 10, 10], ValueError),
        ("num_seqs", 2, TypeError),
        ("num_seqs", [4], ValueError),
        ("sm_scale", None, TypeError),
        ("sliding_window", 0, ValueError),
        ("soft_cap", 0.0, ValueError),
        ("mask_value", -10.0, ValueError),
        ("mask_value", np.nan, ValueError),
        ("k_scale", np.ones(2), ValueError),
        ("v_scale", np.inf, ValueError),
    ],
)
def test_bad_argument(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        ragged_paged_attention(**GOOD | {name: value})
