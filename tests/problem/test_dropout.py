"""Which weights dropout drops, read from `attention`'s own output."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support import with_reference
from tests.support.oracle import assert_close, draw
from tests.support.term_cases import KEY

B, N, T, S = 4, 4, 512, 256


@functools.partial(jax.jit, static_argnums=(0, 2))
def kept(implementation, key, rate):
    """[B, N, T, S]. With equal scores and the identity as values, the output is the weights."""
    query, keys = (jnp.zeros((B, length, N, 8), jnp.float16) for length in (T, S))
    value = jnp.broadcast_to(jnp.eye(S, dtype=jnp.float16)[:, None], (B, S, N, S))
    options = {"dropout_rate": rate, "dropout_key": key, "implementation": implementation}
    return jflash.attention(query, keys, value, **options).swapaxes(1, 2) > 0


def standardised(mask, rate):
    return (np.asarray(mask) - (1 - rate)) / np.sqrt(rate * (1 - rate))


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.97])
def test_every_back_end_drops_the_same_share_and_entries(rate, implementation):
    mask = kept(implementation, KEY, rate)
    assert mask.mean() == pytest.approx(1 - rate, abs=0.002)
    np.testing.assert_array_equal(mask, with_reference.kept(KEY, rate, B, N, T, S))


@pytest.mark.parametrize("axis", range(5), ids=["keys", "batch", "heads", "rows", "columns"])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_independence(axis, rate, implementation):
    """Each pair of slices correlates as chance would have it, and so does each slice's mean."""
    keys = [KEY, KEY + np.uint32([0, 1]), KEY + np.uint32([1, 0]), 0 * KEY]
    masks = standardised([kept(implementation, key, rate) for key in keys], rate)
    slices = np.moveaxis(masks, axis, 0).reshape(masks.shape[axis], -1)
    pairs = (slices @ slices.T)[np.triu_indices(len(slices), 1)]
    sigmas = np.append(pairs, slices.sum(1)) / np.sqrt(slices.shape[1])
    assert np.abs(sigmas).max() < 5.5
    assert sigmas.std() < 1 + 3 / np.sqrt(len(sigmas))


def test_no_two_rows_or_columns_of_a_head_are_alike(implementation):
    """A sum or an xor of a row's word and a column's would fail this, and also the rectangles."""
    masks = standardised(kept(implementation, KEY, 0.5), 0.5)
    for x in (masks, masks.swapaxes(2, 3)):
        sigmas = np.triu(x @ x.swapaxes(2, 3), 1) / np.sqrt(x.shape[3])
        assert np.abs(sigmas).max() < 6
    corners = np.prod([masks[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=0)
    assert abs(corners.sum()) < 4 * np.sqrt(corners.size)


def test_every_style_of_key(implementation):
    old, new = jax.random.PRNGKey(3), jax.random.key(3)
    np.testing.assert_array_equal(kept(implementation, old, 0.1), kept(implementation, new, 0.1))
    words = jax.random.key_data(jax.random.key(3, impl="rbg"))
    keys = (jax.random.wrap_key_data(x, impl="rbg") for x in (words, words.at[3].add(1)))
    first, second = (standardised(kept(implementation, key, 0.1), 0.1) for key in keys)
    assert abs((first * second).mean()) < 0.005


@pytest.fixture
def attend(implementation):
    options = {"dropout_rate": 0.3, "is_causal": True, "implementation": implementation}
    return lambda q, k, v, key=KEY, **more: jflash.attention(
        q, k, v, dropout_key=key, **options, **more
    )


def test_the_causal_mask_still_holds(attend, dtype):
    q, k, v, *_ = draw(dtype, T=16)
    changed = [np.concatenate([x[:, :-1], x[:, -1:] + 1], 1) for x in (q, k, v)]
    np.testing.assert_array_equal(attend(*changed)[:, :-1], attend(q, k, v)[:, :-1])


def test_recomputation_drops_the_same(attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=128, H=64)

    def gradients(f):
        return jax.jit(jax.grad(lambda *x: jnp.sin(f(*x).astype("f")).sum(), (0, 1, 2)))(q, k, v)

    assert_close(gradients(jax.checkpoint(attend)), gradients(attend), dtype)


def test_a_later_chunk_of_queries_drops_the_same(attend, dtype):
    q, k, v, *_ = draw(dtype, B=2, T=150)
    assert_close(attend(q[:, 77:], k, v, query_offset=77), attend(q, k, v)[:, 77:], dtype)


@pytest.mark.parametrize("axis", [None, 0], ids=["one key", "a key each"])
def test_vmap_equals_a_loop(axis, attend, dtype):
    qkv, keys = draw(dtype, B=6, T=40)[:3], jax.random.split(jax.random.key(0), 3)
    qkv = [x.reshape(3, 2, *x.shape[1:]) for x in qkv]
    want = [attend(*(x[i] for x in qkv), keys[0 if axis is None else i]) for i in range(3)]
    got = jax.vmap(attend, (0, 0, 0, axis))(*qkv, keys[0] if axis is None else keys)
    assert_close(list(got), want, dtype)


def test_a_new_key_does_not_recompile(attend, dtype, compiles):
    (q, k, v, *_), (first, second) = draw(dtype, T=16), jax.random.split(jax.random.key(0))
    attend(q, k, v, first)
    assert not compiles(lambda: attend(q, k, v, second))


def test_a_rate_of_zero_drops_nothing(implementation, dtype):
    attend = functools.partial(
        jflash.attention, *draw(dtype, T=16)[:3], implementation=implementation
    )
    np.testing.assert_array_equal(attend(dropout_rate=0, dropout_key=KEY), attend())
