"""The contract of `attention`, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._schedule import conditions
from jflash._selfcheck.reference import reference
from tests.support import with_reference
from tests.support.cases import CASES, ints
from tests.support.oracle import (
    assert_accurate,
    assert_close,
    attend,
    check,
    check_inference,
    draw,
    run,
    with_padding,
)
from tests.support.term_cases import TERM_CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation, dtype):
    shape, options = CASES[name]
    check(draw(dtype, **shape), implementation, **options)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CASES
        if name.startswith(
            (
                "ragged_lengths",
                "ragged_documents_1",
                "logits",
                "whole",
                "grouped",
                "ragged_decode_2",
            )
        )
    ],
)
def test_bfloat16(name, implementation):
    shape, options = CASES[name]
    check(draw(jnp.bfloat16, **shape), implementation, **options)


@pytest.mark.parametrize(
    "name",
    [
        "ragged_long_64",
        "ragged_documents_long_64",
        "ragged_every_mask_64",
        "ragged_every_term_64",
        "ragged_few_queries",
        "ragged_decode_unequal_rows",
        "ragged_lengths_128",
        "ragged_256_causal",
        "gpt_oss",
    ],
)
def test_inference(name, implementation, dtype):
    shape, options = (CASES | TERM_CASES)[name]
    check_inference(draw(dtype, **shape), implementation, **options)


def test_inference_on_logits_that_keep_rising(implementation, dtype):
    inputs = draw(dtype, T=2100, N=1, H=64)
    rise = np.linspace(0, 4, 2100)[:, None, None]
    query, key = (x.astype(dtype) for x in (inputs.query / 4 + 1, inputs.key / 4 + rise))
    check_inference(inputs._replace(query=query, key=key), implementation, is_causal=True)


def test_xla_takes_head_sizes_that_no_kernel_does():
    check(draw(jnp.float32, T=70, H=1024), "xla", is_causal=True)


def test_unions_without_a_list_of_tiles(implementation, dtype, monkeypatch):
    monkeypatch.setattr(conditions, "MOST_LISTED", 0)
    ids = with_reference.runs((4, 300, 1, 500, 4, 100, -1, 111))
    mask = with_reference.causal() & (
        with_reference.window(150, 0)
        | with_reference.prefix(ints(140))
        | with_reference.segments(ids)
    )
    check(draw(dtype, T=1011, N=1), implementation, mask=mask)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"local_window_size": (20, 5)},
        {"query_seq_lengths": ints(40, 90), "key_value_seq_lengths": ints(70, 11)},
    ],
    ids=str,
)
def test_agrees_with_jax_nn(options, implementation, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=90, S=100, N=4, K=2)
    want = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in (q, k, v)), **options)
    got = jflash.attention(q, k, v, None, None, implementation=implementation, **options)
    assert_close(got, want, dtype)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 3)])
def test_any_batch_axes(batch, implementation, dtype):
    B = int(np.prod(batch))
    lengths = np.arange(30, 30 + B, dtype=np.int32)
    inputs = draw(dtype, B=B, T=40)
    nested = jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), inputs)
    # Unbatched, the lengths have shape [1], as in jax.nn.
    shaped = lengths.reshape(batch or 1)
    results = run(nested, implementation=implementation, key_value_seq_lengths=shaped)
    assert results[0].shape == nested.d_out.shape
    flat = [x.reshape(B, *x.shape[len(batch) :]) for x in results]
    assert_accurate(flat, inputs, key_value_seq_lengths=lengths)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_masks_broadcast_over_any_batch_axes(batch, implementation, dtype):
    B, ids = int(np.prod(batch)), np.arange(40, dtype=np.int32) // np.array([[7], [9], [40]])
    layout, keys = with_reference.chance(0.7, 2, 5, 5), with_reference.chance(0.8, 2, 1, 1, 1, 40)
    inputs, ids, keys = draw(dtype, B=B, T=40), ids if batch else ids[0], keys if batch else keys[0]
    nested = jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), inputs)

    def mask(keys):
        return with_reference.array(keys) & with_reference.blocks(
            layout, 8
        ) | with_reference.function(lambda b, n, i, j: i - j == b)

    results = run(nested, implementation=implementation, segment_ids=ids, mask=mask(keys))
    flat = [x.reshape(B, *x.shape[len(batch) :]) for x in results]
    if batch:
        ids, keys = np.tile(ids, (2, 1)), np.repeat(keys[:, 0], 3, axis=0)
    assert_accurate(flat, inputs, segment_ids=ids, mask=mask(keys))


@pytest.mark.parametrize("size", ["B", "T", "S", "N", "H", "Hv"])
def test_zero_sizes(size, implementation, dtype):
    inputs = draw(dtype, **{"B": 2, "T": 5, "S": 7, "Hv": 8, size: 0})
    options = {"scale": 1.0, "key_value_seq_lengths": np.full(len(inputs.key), inputs.key.shape[1])}
    (B, T, N, _), S = inputs.query.shape, inputs.key.shape[1]
    options["segment_ids"] = np.zeros((B, T), int), np.zeros((B, S), int)
    options["mask"] = with_reference.bare(np.ones((B, N, T, S), bool))
    results = run(inputs, implementation=implementation, **options)
    assert_close(results, reference(*inputs, **options)[:5], dtype)


def test_padding_changes_no_bit(implementation, dtype):
    shape, options = CASES["ragged_lengths_64"]
    inputs = draw(dtype, **shape)
    zero, infinite = (
        run(with_padding(inputs, filler, **options), implementation=implementation, **options)
        for filler in (0, np.inf)
    )
    for index in (0, 1, 3, 4):  # The order of dQ's sum may differ from run to run.
        np.testing.assert_array_equal(zero[index], infinite[index])
    assert_close(zero[2], infinite[2], dtype)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("rise", [3, 5, 40])
def test_logits_that_rise_from_tile_to_tile(rise, kind, implementation):
    """By a little less or more than a kernel lets pass before it rescales, and by far more."""
    inputs = draw(kind, T=140, S=1100, N=1, H=64)
    inputs.query[..., 0] = np.linspace(-8, 8, 140)[:, None]
    inputs.key[..., 0] = np.arange(1100)[:, None] * rise / 128
    check(inputs, implementation)


@pytest.mark.parametrize("T", [8, 130])
def test_other_queries_change_no_bit(T, implementation):
    """A query whose logits leap makes a kernel redo the tile for its neighbours too."""
    query, key, value, *_ = draw(jnp.bfloat16, T=T, S=640, N=2, K=1, H=128)
    function = jax.jit(functools.partial(attend, implementation=implementation))
    leaping = query.copy()
    leaping[:, 3] *= 100
    key, value = (np.tile(x, (140, 1, 1, 1)) for x in (key, value))  # Too many rows to split.
    before, after = (function(np.tile(x, (140, 1, 1, 1)), key, value) for x in (query, leaping))
    for a, b in zip(before, after, strict=True):
        np.testing.assert_array_equal(np.delete(a, 3, 1), np.delete(b, 3, 1))


def test_later_tokens_change_no_bit(implementation, dtype):
    inputs, other = draw(dtype, T=600, N=1), draw(dtype, T=600, N=1, seed=1, spread=9)
    changed = jax.tree.map(lambda x, y: np.concatenate([x[:, :403], y[:, 403:]], 1), inputs, other)
    first, second = (
        run(x, implementation=implementation, is_causal=True) for x in (inputs, changed)
    )
    for x, y in zip(first[:2], second[:2], strict=True):
        np.testing.assert_array_equal(x[:, :403], y[:, :403])


def test_scores_far_below_zero_beside_a_ragged_edge(implementation, dtype):
    """A key past the end scores 0, which would overflow against such an lse."""
    inputs = draw(dtype, T=70, S=261, H=64)
    check(inputs._replace(query=inputs.query - 6, key=inputs.key + 6), implementation)


def test_tiny_scale(implementation):
    """In bfloat16, as float16 cannot hold the inputs that such a scale needs."""
    check(draw(jnp.bfloat16, T=200, spread=1e15), implementation, is_causal=True, scale=1e-31)


def test_lse_is_a_natural_logarithm(implementation, dtype):
    q, k, v, *_ = draw(dtype, T=128)
    _, lse = jflash.attention(0 * q, k, v, return_residual=True, implementation=implementation)
    np.testing.assert_allclose(lse, np.log(128), rtol=1e-6)


def test_loss_on_lse_alone(implementation, dtype):
    inputs = draw(dtype, T=128, H=64)
    attend = functools.partial(
        jflash.attention, return_residual=True, implementation=implementation
    )
    gradients = jax.grad(lambda *qkv: attend(*qkv)[1].sum(), (0, 1, 2))(*inputs[:3])
    assert_close(gradients, reference(*inputs[:3], 0 * inputs.d_out, 1)[2:5], dtype)
    assert not gradients[2].any()


@pytest.mark.parametrize("scale", [0.25, -0.25, 0.0])
def test_gradient_of_scale(scale, implementation, dtype):
    options = {
        "is_causal": True,
        "query_seq_lengths": ints(50),
        "segment_ids": np.arange(60) % 7 - 1,
    }
    inputs = draw(dtype, T=60)
    q, k, v, d_out, _ = with_padding(inputs, np.nan, **options)

    def loss(scale):
        out = jflash.attention(q, k, v, scale=scale, implementation=implementation, **options)
        return jnp.sum(out.astype(jnp.float32) * inputs.d_out)

    ahead, behind = (reference(q, k, v, d_out, scale=scale + h, **options) for h in (1e-6, -1e-6))
    want = np.sum((ahead.out - behind.out) * inputs.d_out) / 2e-6
    assert jax.grad(loss)(scale) == pytest.approx(want, rel=1e-4 if dtype == jnp.float32 else 1e-2)


def test_decoding_equals_the_causal_pass(implementation, dtype):
    q, k, v, *_ = draw(dtype, T=6, S=16, H=8)
    attend = functools.partial(jflash.attention, is_causal=True, implementation=implementation)
    steps = [attend(q[:, t : t + 1], k, v, query_offset=t) for t in range(6)]
    assert_close(jnp.concatenate(steps, 1), attend(q, k, v), dtype)


def test_70000_batch_rows(implementation, dtype):
    inputs = draw(dtype, B=70_000, T=3, S=5, N=1, H=8)
    lengths = np.arange(70_000, dtype=np.int32) % 6
    results = run(inputs, implementation=implementation, key_value_seq_lengths=lengths)
    rows = np.r_[0:20, 65_530:65_545, 69_980:70_000]
    results, inputs = jax.tree.map(lambda x: np.asarray(x)[rows], (results, inputs))
    assert_accurate(results, inputs, key_value_seq_lengths=lengths[rows])
