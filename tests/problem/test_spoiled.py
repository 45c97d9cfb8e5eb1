"""Traced values that would be refused if they were known give NaN, and only where they act."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._backends.gpu import backend
from jflash._problem import spoiling
from jflash._problem.visibility import Visibility
from jflash.compat import flash_attn
from tests.support import ring
from tests.support.cases import ints
from tests.support.oracle import assert_accurate, assert_close, draw, run, with_gradients
from tests.support.spoiling import assert_lengths_spoil_their_rows
from tests.support.varlen import packed
from tests.support.varlen import run as run_packed


@pytest.fixture
def by_a_kernel(monkeypatch):
    monkeypatch.setattr(backend, "FEW_ELEMENTS", 0)


def test_ragged_lengths(implementation, dtype, by_a_kernel):
    assert_lengths_spoil_their_rows(functools.partial(run, implementation=implementation), dtype)


def test_inside_a_scan(implementation, dtype, by_a_kernel):
    """The lengths of the second layer are wrong in one row."""
    inputs, lengths = draw(dtype, B=2, T=72), np.array([[72, 30], [73, 5], [1, 72]], np.int32)

    def layer(_, n):
        options = {"key_value_seq_lengths": n, "implementation": implementation}
        attend = functools.partial(jflash.attention, **options, return_residual=True)
        return None, with_gradients(attend, inputs)

    results = [np.asarray(x) for x in jax.lax.scan(layer, None, lengths)[1]]
    assert all(np.isnan(x[1, 0]).all() and np.isfinite(x[1, 1]).all() for x in results)
    assert_accurate([x[2] for x in results], inputs, key_value_seq_lengths=lengths[2])


SCALARS = {
    "window": (lambda x: {"local_window_size": (x, 2)}, ints(-1, 3)),
    "a union's window": (lambda x: {"mask": masks.Window(2, x) | masks.Prefix(1)}, ints(-9, 0)),
    "prefix": (lambda x: {"mask": masks.Prefix(x)}, ints(-1, 3)),
    "unsigned offset": (lambda x: {"query_offset": x - 1, "is_causal": True}, np.uint32([0, 3])),
    "head_offset": (lambda x: {"head_offset": x}, ints(-1, 1)),
    "sink": (lambda x: {"sinks": jnp.full(2, x)}, np.float32([np.inf, -np.inf])),
    "slope": (
        lambda x: {"alibi_slopes": jnp.full(2, x), "query_offset": 50},
        np.float32([np.inf, 0.1]),
    ),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_value_for_all_rows(name, implementation, dtype):
    (options, values), (q, k, v, *_) = SCALARS[name], draw(dtype, T=8, H=8)

    def attend(x):
        return jflash.attention(q, k, v, **options(x), implementation=implementation)

    bad, good = jax.vmap(attend)(values)
    assert np.isnan(bad).all()
    assert_close(good, attend(values[1]), dtype)
    with pytest.raises(ValueError, match="must"):
        attend(jnp.asarray(values[0]))


def test_a_mask_that_was_made_under_jit_is_checked_when_used():
    q, k, v, *_ = draw(jnp.float32, T=4)
    for make in (lambda x: masks.Window(x, 0), masks.Prefix):
        with pytest.raises(ValueError, match=r"of mask .* must lie between 0"):
            jflash.attention(q, k, v, mask=jax.jit(make)(-1))


def test_an_additive_layout(implementation, dtype):
    (q, k, v, *_), shown = draw(dtype, B=2, T=8, H=8), np.tri(2, dtype=np.int32)
    layout = np.stack([(shown - 1) * 10_000, shown])[:, None]

    def attend(layout):
        return jflash.attention(
            q, k, v, mask=masks.Blocks(layout, 4), implementation=implementation
        )

    out = jax.jit(attend)(layout)
    assert np.isnan(out[0]).all()
    assert_close(out[1], attend(shown)[1], dtype)
    with pytest.raises(ValueError, match=r"Blocks' layout .* holds -10000"):
        attend(layout)
    with pytest.raises(ValueError, match=r"the layout of mask .* holds -10000"):
        jflash.attention(q, k, v, mask=jax.jit(lambda x: masks.Blocks(x, 4))(layout))


def test_ragged_boundaries(implementation, dtype, by_a_kernel):
    inputs, wild = draw(dtype, T=300), ints(10, 70, 100, 200, 150, 250, 290)
    with jax.disable_jit(False):  # Concrete boundaries would be refused.
        out, lse, *gradients = run_packed(inputs, wild, None, implementation, is_causal=True)
    is_spoiled = np.isin(np.arange(300), np.r_[:10, 100:250])
    assert all(np.isnan(np.asarray(x)[0, is_spoiled]).all() for x in gradients)
    masking = packed(300, 300, 2, *[ints(10, 70, 100, 250, 290)] * 2, is_causal=True)
    masking["segment_ids"] = tuple(np.where(is_spoiled, -1, x) for x in masking["segment_ids"])
    out, lse = (np.array(x) for x in (out, lse))
    for x, of_padding in ((out, 0), (lse, -np.inf)):
        assert np.isnan(x[0, is_spoiled]).all()
        x[0, is_spoiled] = of_padding
    assert_accurate([out, lse], inputs, **masking)


@pytest.mark.parametrize(
    ("of_queries", "of_keys", "spoiled"),
    [
        ((0, 0, 5, 8), (0, 1, 1, 6), []),
        ((2, 4, 6, 9), (2, 4, 6, 9), np.r_[:2]),
        ((0, 4, 6, 9), (1, 4, 6, 9), np.r_[:4]),
        ((-1, 4, 6, 9), (-1, 4, 6, 9), np.r_[:4]),
        ((0, 4, 6, 11), (0, 4, 6, 9), np.r_[6:10]),
        ((0, 2, 4, 6), (0, 2, 5, 3), np.r_[2:10]),
        ((0, 4, 6, 0), (0, 4, 6, 0), np.r_[:10]),
        ((0, 2**31 - 1, -(2**31), 9), (0, 4, 6, 9), np.r_[:10]),
        ((0, 1, 7, 9), (0, 1, 2, 3), np.r_[1:7]),
        ((0, 1, 2, 3), (0, 1, 2, 9), np.r_[2:3]),
    ],
)
def test_which_packed_queries(of_queries, of_keys, spoiled):
    """Of ten, under a layout for five queries and six keys."""
    mask = masks.Causal() & masks.Blocks(np.ones((5, 3), bool), (1, 2))
    visibility = Visibility(mask, 0, boundaries=(ints(*of_queries), ints(*of_keys)))
    assert list(np.flatnonzero(_find(visibility).queries)) == list(spoiled)


_find = jax.jit(lambda visibility: spoiling.find(visibility, (0, 0), (10, 10)))


def test_a_ring():
    inputs = draw(jnp.float32, B=2, T=16)
    results = jax.jit(lambda n: ring.run(inputs, 2, key_value_seq_lengths=n))(ints(17, 12))
    assert all(np.isnan(x[0]).all() for x in results)
    assert_accurate(*jax.tree.map(lambda x: x[1:], (results, inputs)), key_value_seq_lengths=12)


def test_flash_attns_blockmask():
    qkv, live = np.stack(draw(jnp.float32, T=12, H=8)[:3], 2)[0], np.ones((2, 2), np.int32)
    attend = functools.partial(
        flash_attn.flash_blocksparse_attn_func, qkv, dropout_p=0, max_s=8, block_size=4
    )
    out = jax.jit(attend)(ints(0, 3, 12), live)
    assert np.isnan(out[3:]).all()
    assert_close(out[:3], jflash.attention(*qkv[:3].swapaxes(0, 1)), jnp.float32)
    _, weights, lse = jax.jit(functools.partial(attend, return_attn_probs=True))(
        ints(0, 3, 12), 1 + np.eye(3)
    )
    assert [np.isnan(x[b]).mean() for x in (weights, lse) for b in (0, 1)] == [0, 1, 0, 1]
    converted = jax.jit(functools.partial(attend, ints(0, 3, 11), convert_mask=False))
    assert np.isnan(converted(live)).all()
    assert_close(converted(flash_attn.convert_blockmask(live))[:3], out[:3], jnp.float32)
