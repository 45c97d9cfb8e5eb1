"""What programs that are compiled for an H200 keep in memory, which needs no GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support.h200_calls import arguments, everything
from tests.support.hopper.kernels import kernels
from tests.support.oracle import with_gradients
from tests.support.with_reference import normal

pytestmark = pytest.mark.needs("mosaic compiler")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (dict(T=64, S=32768), {"bias": normal(16, 1, 32768)}),
        ({}, {"mask": masks.Causal() & (masks.Window(256, 0) | masks.Prefix(4))}),
    ],
    ids=["a bias by head and key", "a global column"],
)
def test_pack_gqa_and_split_kv_take_little_memory(shape, options):
    inputs, _ = arguments(**shape)
    if "mask" in options:
        inputs = jax.tree.map(lambda x: x.update(shape=(1, 2**19, 1, *x.shape[3:])), inputs)
    compiled = jax.jit(functools.partial(everything, **options)).lower(inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * inputs.query.size + 2**25


@pytest.mark.parametrize(("T", "K", "bias"), [(64, 4, (4, 16, 1)), (8, 1, (4, 1, 8))])
def test_a_packed_bias_stays_smaller_than_the_cache(T, K, bias):
    (q, k, *_), lengths = arguments(T=T, S=32768, K=K)
    bias = lengths.update(shape=(*bias, 32768), dtype=jnp.float32)
    compiled = jax.jit(jflash.attention).lower(q, k, k, bias).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * k.size


@pytest.mark.parametrize("is_traced", [False, True])
def test_groups_stay_whole_on_more_keys_than_queries(is_traced):
    def chunk(inputs, offsets):
        return everything(
            inputs, is_causal=True, query_offset=offsets if is_traced else 2**17 - 4096
        )

    inputs, offsets = arguments(S=2**17, K=2)
    compiled = jax.jit(chunk).lower(inputs, offsets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * inputs.query.size


def test_few_queries_in_a_large_batch_take_little_memory():
    q, k, *_ = (x.update(shape=(4096, *x.shape[1:])) for x in arguments(T=64, S=512, H=64)[0])
    compiled = jax.jit(jflash.attention).lower(q, k, k).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.size / 4


def test_only_traced_lengths_are_checked_and_in_place():
    def attend(query, lengths):
        return jflash.attention(query, query, query, key_value_seq_lengths=lengths)

    (query, *_), lengths = arguments(T=1024, H=64)
    traced = jax.jit(attend).lower(query, lengths).compile()
    assert kernels(traced, without=()) == ["forward", "spoil"]
    assert traced.memory_analysis().temp_size_in_bytes < query.size // 8
    known = jax.jit(lambda query: attend(query, np.arange(4))).lower(query)
    assert "jflash_spoil" not in known.as_text(debug_info=True)


@pytest.mark.parametrize("first", [0, 1], ids=["learned", "fixed"])
def test_xla_does_not_transpose_a_whole_bias(first):
    def loss(bias, x):
        return jflash.attention(x, x, x, bias, implementation="xla").sum()

    x = arguments(T=8192, H=32)[0].query
    bias = jax.ShapeDtypeStruct((4, 16, 8192, 8192), x.dtype, sharding=x.sharding)
    compiled = jax.jit(jax.grad(loss, range(first, 2))).lower(bias, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < bias.size / 2


@pytest.mark.parametrize("implementation", ["hopper", "xla"])
@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", jnp.bfloat16)])
def test_the_search_for_idle_keys_copies_no_whole_matrix(name, dtype, implementation):
    def attend(x, matrix):
        return jflash.attention(x, x, x, **{name: matrix}, implementation=implementation)

    x = arguments(T=2**15, H=8)[0].query
    matrix = x.update(shape=(4, 1, 2**15, 2**15), dtype=dtype)
    compiled = jax.jit(attend).lower(x, matrix).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < matrix.size / 2


def test_layers_share_a_schedule_and_an_accumulator():
    def compiled(layers):
        def model(inputs, _):
            ids = inputs.d_lse[..., 0].astype(int)

            def stack(q, k, v):
                for _ in range(layers):
                    q, lse = jflash.attention(q, k, v, segment_ids=ids, return_residual=True)
                return q, lse

            return with_gradients(stack, inputs)

        return jax.jit(model).lower(*arguments(K=1)).compile()

    two, six = compiled(2), compiled(6)
    assert two.as_text().count(" sort(") == six.as_text().count(" sort(") > 0
    added = six.memory_analysis().temp_size_in_bytes - two.memory_analysis().temp_size_in_bytes
    output_bytes = 4 * 4096 * 16 * 128 * 2
    assert added < 4 * 2.5 * output_bytes  # A layer keeps its output and its correction.


@pytest.mark.parametrize(("names", "count"), [((), 2), (jflash.RESIDUAL_NAMES, 1)])
def test_named_residuals_save_a_kernel(names, count):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    attend = functools.partial(jflash.attention, is_causal=True, return_residual=True)
    function = functools.partial(with_gradients, jax.checkpoint(attend, policy=policy))
    assert kernels(jax.jit(function).lower(arguments()[0]).compile()).count("forward") == count
