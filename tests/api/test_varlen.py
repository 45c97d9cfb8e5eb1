"""`attention_varlen` against the reference, which gets the packed mask as a dense array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from tests.support import oracle, with_reference
from tests.support.cases import CAUSAL, ints, lengths
from tests.support.oracle import assert_accurate, assert_close, draw, with_gradients, with_padding
from tests.support.term_cases import everything
from tests.support.varlen import packed, run

UNEQUAL = (
    dict(T=500, S=650, N=4, K=2, H=64),
    ints(0, 2, 7, 7, 300, 310, 480),
    ints(0, 5, 7, 40, 600, 600, 650),
)
CASES = {
    "padded_tail": (dict(T=200, H=64), ints(0, 70, 160), None, {}),
    "ragged_causal": (dict(T=701, H=128), ints(0, 0, 300, 301, 301, 701, 701), None, CAUSAL),
    "ragged_many_heads": (dict(T=500, N=64, K=32, H=128), ints(0, 3, 3, 330, 490), None, CAUSAL),
    "ragged_bottom_right": (*UNEQUAL, CAUSAL),
    "window": (*UNEQUAL, {"local_window_size": (70, 3), "query_offset": -2}),
    "prefix": (*UNEQUAL, {"mask": with_reference.causal() | with_reference.prefix(20)}),
    "ragged_blocks": (
        *UNEQUAL,
        {"mask": with_reference.blocks(with_reference.chance(0.7, 4, 19, 3), (16, 256))},
    ),
    "a_small_layout_in_a_union": (
        *UNEQUAL,
        {
            "mask": with_reference.blocks(with_reference.chance(0.7, 4, 12, 2), (16, 256))
            | with_reference.window(9, 0)
        },
    ),
    "ragged_selected": (
        *UNEQUAL,
        {"mask": with_reference.selected(with_reference.random_indices(9, 6, 2, 19, 4), (16, 48))},
    ),
    "function": (
        *UNEQUAL,
        {"mask": with_reference.function(lambda b, n, i, j: (i - j + n) % 7 > b)},
    ),
    "many_short": (dict(T=600, H=256), np.arange(0, 595, 7, np.int32), None, CAUSAL),
    "no_sequence": (dict(T=9), ints(0), None, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, implementation, dtype):
    shape, cu_q, cu_k, options = CASES[name]
    inputs = draw(dtype, **shape)
    (_, T, N, _), S = inputs.query.shape, inputs.key.shape[1]
    masking = packed(T, S, N, cu_q, cu_q if cu_k is None else cu_k, **options)
    inputs = with_padding(inputs, np.nan, **masking)
    assert_accurate(run(inputs, cu_q, cu_k, implementation, **options), inputs, **masking)


def test_causal_aligns_at_the_bottom_right(implementation, dtype):
    zeros, value = np.zeros((7, 1, 16), dtype), np.eye(7, 16, dtype=dtype)[:, None]
    options = {"is_causal": True, "implementation": implementation}
    weights = jflash.attention_varlen(zeros, zeros, value, [0, 2, 7], [0, 5, 7], **options)
    assert list((weights[:, 0] > 0).sum(1)) == [4, 5, 0, 0, 0, 1, 2]


def test_new_boundaries_and_vmap(implementation, dtype, compiles):
    q, k, v, *_ = (jnp.asarray(x[0]) for x in draw(dtype, T=90))
    options = {"mask": masks.Blocks(np.tri(4, dtype=bool), 20), "implementation": implementation}
    attend = functools.partial(jflash.attention_varlen, q, k, v, **options)
    first, second = ints(0, 50, 90), ints(0, 1, 70)
    attend(first)
    assert not compiles(lambda: attend(second))
    want = jnp.stack([attend(first), attend(second)])
    assert_close(jax.vmap(attend)(np.stack([first, second])), want, dtype)


X = np.ones((9, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("query", X[None], ValueError),
        ("key", X[:5], ValueError),
        ("cu_seqlens_q", None, TypeError),
        ("cu_seqlens_q", 9, ValueError),
        ("cu_seqlens_q", [], ValueError),
        ("cu_seqlens_q", [0.0, 9.0], TypeError),
        ("cu_seqlens_q", [[0, 9]], ValueError),
        ("cu_seqlens_q", [4, 5], ValueError),
        ("cu_seqlens_q", np.uint32([0, 5, 4]), ValueError),
        ("cu_seqlens_q", [0, 10], ValueError),
        ("cu_seqlens_k", [0, 9], ValueError),
        ("segment_ids", np.zeros(9, int), TypeError),
        ("query_seq_lengths", 3, TypeError),
        ("query_offset", [1, 2], ValueError),
        ("batch_offset", 1, TypeError),
        ("mask", np.ones((9, 9), bool), ValueError),
        ("mask", masks.Segments(np.zeros(9, int)), ValueError),
        ("mask", masks.Prefix([1, 2]), ValueError),
        ("mask", masks.Blocks(np.ones((2, 2, 3, 3), bool), 4), ValueError),
        ("mask", masks.Blocks(np.ones((9, 1), bool), 1), ValueError),
        ("max_seqlen", 9, TypeError),
    ],
)
def test_bad_argument(name, value, error):
    with pytest.raises(error, match=name):
        jflash.attention_varlen(
            **dict(query=X, key=X, value=X, cu_seqlens_q=[0, 4, 9]) | {name: value}
        )


def test_terms_restart_in_each_sequence(implementation, dtype):
    """Each sequence equals a batch row of its own, aligned at the bottom right."""
    cu_q, cu_k, inputs = ints(0, 100, 100, 240), ints(0, 130, 140, 280), draw(dtype, T=250, S=290)
    terms = everything(3, 2, 140, 140) | CAUSAL
    del terms["bias"]
    (arrays,) = oracle.learned(terms)

    def in_rows(x, ends):
        return jnp.stack([jnp.roll(x[0], -start, 0)[:140] for start in ends[:-1]])

    def packed(q, k, v, arrays):
        options = terms | {name: arrays[name] for name in ("alibi_slopes", "sinks")}
        if "score_mod" in terms:
            options["score_mod"] = with_reference.closure(terms["score_mod"], arrays)
        results = jflash.attention_varlen(
            q[0],
            k[0],
            v[0],
            cu_q,
            cu_k,
            return_residual=True,
            implementation=implementation,
            **options,
        )
        return [x[None] for x in results]

    def batched(q, k, v, arrays):
        t, s = np.diff(cu_q), np.diff(cu_k)
        rows = in_rows(q, cu_q), in_rows(k, cu_k), in_rows(v, cu_k)
        options = terms | lengths(t, s) | {"query_offset": s - t, "implementation": "xla"}
        results = oracle.attend(*rows, arrays, **options)
        return [jnp.concatenate([x[0, :100], x[2], x[1, :10]])[None] for x in results]

    def gradients(f):
        return jax.jit(functools.partial(with_gradients, lambda *x: tuple(f(*x))))(inputs, arrays)

    assert_close(gradients(packed), gradients(batched), dtype)
