"""Sizes that only a large GPU holds, and how memory grows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._selfcheck.reference import reference
from jflash._selfcheck.timing import forward_and_backward
from tests.support import with_reference
from tests.support.oracle import Inputs, assert_accurate, draw, run, with_gradients, with_padding

one_at_a_time = pytest.mark.xdist_group("tens of gigabytes")


def on_device(B, T, S, N, H):
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))
    shapes = [(B, T, N, H), (B, S, N, H), (B, S, N, H), (B, T, N, H)]
    # One batch row at a time, as the generator's float32 would not fit.
    arrays = [
        jax.lax.map(
            functools.partial(jax.random.normal, shape=shape[1:], dtype=jnp.bfloat16),
            jax.random.split(next(keys), B),
        )
        for shape in shapes
    ]
    return Inputs(*arrays, jax.random.normal(next(keys), (B, T, N)))


def everything(implementation, **options):
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation, **options
    )
    return jax.jit(functools.partial(with_gradients, attend))


@one_at_a_time
@pytest.mark.parametrize(("T", "S"), [(10_496, 128), (128, 10_496)])
def test_more_than_2_to_the_31_elements(T, S, implementation, big_gpu):
    inputs = on_device(B=401, T=T, S=S, N=4, H=128)
    assert max(inputs.query.size, inputs.key.size) > 2**31
    results = everything(implementation)(inputs)
    for row in (0, 400):
        assert_accurate(
            *jax.tree.map(lambda x, row=row: np.asarray(x[row])[None], (results, inputs))
        )


@one_at_a_time
def test_a_million_tokens(implementation, big_gpu):
    if implementation == "xla":
        pytest.skip("takes minutes on the XLA back end")
    T, tail = 2**20, 8
    inputs = on_device(B=1, T=T, S=T, N=1, H=128)
    results = everything(implementation, is_causal=True)(inputs)
    assert all(jnp.isfinite(x).all() for x in results)
    assert_last_tokens_right(results, inputs, tail, is_causal=True)


@one_at_a_time
def test_documents_and_a_window_in_a_million_tokens(implementation, big_gpu):
    T, tail = 2**20, 1576  # The last two documents.
    inputs, ids = on_device(B=1, T=T, S=T, N=1, H=128), np.arange(T, dtype=np.int32) // 1000
    options = {"is_causal": True, "local_window_size": 700}
    results = everything(implementation, segment_ids=ids, **options)(inputs)
    last = jax.tree.map(lambda x: np.asarray(x[:, -tail:]), (results, inputs))
    assert_accurate(*last, segment_ids=ids[-tail:], **options)


@one_at_a_time
def test_a_boolean_mask_of_more_than_2_to_the_31_elements(implementation, big_gpu):
    def sees(b, n, row, i, j):
        return (j <= i) & ((7 * i + 3 * j) % 11 < 6)

    T, tail = 46_464, 64
    inputs, index = on_device(B=1, T=T, S=T, N=1, H=64), jnp.arange(T)
    mask = jax.jit(sees)(0, 0, 0, index[:, None], index)
    results = jax.jit(lambda x, mask: everything(implementation, mask=mask)(x))(inputs, mask)
    assert_last_tokens_right(results, inputs, tail, mask=sees)


@pytest.mark.parametrize(
    ("shape", "window", "term"),
    [
        (dict(N=64, K=8, H=64), 128, {"sinks": with_reference.normal(64) + 2}),
        (dict(N=16, K=8, H=256, spread=3), 4096, {"logits_soft_cap": 50.0}),
    ],
    ids=["gpt-oss", "Gemma-2"],
)
def test_a_packed_layer_of_a_real_model(shape, window, term, implementation, big_gpu):
    ids = with_reference.runs((0, 4500, *(x for n in range(1, 12) for x in (n, 50 * n)), -1, 392))
    masking = {"segment_ids": ids, "local_window_size": (window - 1, 0)}
    inputs = with_padding(draw(jnp.bfloat16, T=8192, **shape), np.nan, **masking)
    check_last_group(inputs, implementation, masking, term)


@pytest.mark.parametrize("group", [7, 8])
def test_groups_that_long_causal_rows_split(group, implementation, big_gpu):
    inputs = draw(jnp.bfloat16, B=2, T=2500, N=8 * group, K=8, H=128)
    check_last_group(inputs, implementation, {"is_causal": True}, {})


def check_last_group(inputs, implementation, masking, term):
    """Runs all heads. The reference takes only the last group."""
    N, K = inputs.query.shape[2], inputs.key.shape[2]
    results = jax.device_get(run(inputs, implementation=implementation, **masking, **term))

    def last(x):
        if np.ndim(x) > 1:
            return np.split(x, K, axis=2)[-1]
        return x[-N // K :] if np.ndim(x) else x

    results, inputs, term = jax.tree.map(last, (results, inputs, term))
    assert_accurate(results, inputs, **masking, **term)


@one_at_a_time
def test_a_bias_of_more_than_2_to_the_31_elements(implementation, big_gpu):
    T, tail = 46_464, 64
    inputs, index = on_device(B=1, T=T, S=T, N=1, H=64), jnp.arange(T)
    bias = jax.jit(lambda i, j: ((7 * i + 3 * j) % 11 / 4).astype(jnp.bfloat16))(
        index[:, None], index
    )
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation
    )
    out, _, dq, _, _, d_bias = jax.jit(functools.partial(with_gradients, attend))(inputs, bias)
    last = {name: getattr(inputs, name)[:, -tail:] for name in ("query", "d_out", "d_lse")}
    exact = reference(*inputs._replace(**last), bias=bias[-tail:])
    pairs = (
        (out[:, -tail:], exact.out),
        (dq[:, -tail:], exact.d_query),
        (d_bias[-tail:], exact.d_terms["bias"]),
    )
    for got, want in pairs:
        assert np.linalg.norm(np.asarray(got, np.float64) - want) < 2**-7 * np.linalg.norm(want)


def assert_last_tokens_right(results, inputs, tail, **masking):
    """For causal masks, under which only the last queries see the last keys."""
    inputs, results = jax.tree.map(np.asarray, (inputs, results))
    last = {name: getattr(inputs, name)[:, -tail:] for name in ("query", "d_out", "d_lse")}
    exact = reference(*inputs._replace(**last), query_offset=inputs.key.shape[1] - tail, **masking)
    for got, want in zip(results, exact[:5], strict=True):
        difference = got[:, -tail:].astype(np.float64) - want[:, -tail:]
        assert np.linalg.norm(difference) < 2**-7 * np.linalg.norm(want[:, -tail:])


def temporary_bytes(implementation, dtype, T, mask):
    x = jax.ShapeDtypeStruct((1, T, 4, 64), dtype)
    inputs = Inputs(x, x, x, x, jax.ShapeDtypeStruct((1, T, 4), jnp.float32))
    function = jax.jit(lambda x, mask: everything(implementation, mask=mask)(x))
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
        (masks.Blocks(booleans(2**15, 2048), (1, 16)), 1.5),
        (masks.Blocks(booleans(33, 33), 1021), 0.01),
        (masks.Blocks(booleans(256, 256), 128), 0.05),
        (masks.Blocks(booleans(2048, 128), (16, 256)), 0.15),
    ],
    ids=str,
)
def test_bits_a_score_of_both_passes(mask, bits, implementation, dtype):
    plain, masked = (temporary_bytes(implementation, dtype, 2**15, x) for x in (None, mask))
    assert 8 * (masked - plain) <= bits * 2**30


def test_memory_on_a_cpu_is_under_a_200th_of_jax_nns():
    def temporary_bytes(attend):
        cpu = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "x"), jax.P())
        x = jax.ShapeDtypeStruct((1, 32_768, 4, 64), jnp.float32, sharding=cpu)
        function = jax.jit(forward_and_backward(functools.partial(attend, is_causal=True)))
        with jax.default_device(jax.devices("cpu")[0]):
            return function.lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert 200 * temporary_bytes(jflash.attention) < temporary_bytes(jax.nn.dot_product_attention)
