"""The errors for other libraries' keywords, for misspelt ones, and for a function as a mask."""

import functools
import pickle
import re

import jax
import numpy as np
import pytest

import jflash
from jflash._api import names
from jflash._api.options import NAMES

X = np.ones((2, 4, 2, 8), np.float32)
TOKENS = X[..., 0, :]


def in_a_ring(**options):
    function = functools.partial(jflash.ring_attention, axis_name="ring", **options)
    return jax.vmap(function, axis_name="ring")(X, X, X)


def from_a_cache(**options):
    cache = jflash.KVCache.create(
        sequences=2, max_length=16, pages=2, num_kv_heads=2, head_size=8, dtype=X.dtype
    )
    return cache.extend([4, 4]).write(X, X).attend(X, **options)


def linen(made=(), **called):
    pytest.importorskip("flax")
    layer = jflash.nn.linen.MultiHeadAttention(2, **dict(made))
    return jax.eval_shape(lambda: layer.init(jax.random.key(0), TOKENS, **called))


def nnx(made=(), **called):
    rngs = pytest.importorskip("flax.nnx").Rngs(0)
    layer = jflash.nn.nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs, **dict(made))
    return jax.eval_shape(lambda: layer(TOKENS, **called))


def haiku(made=(), **called):
    def forward():
        layer = jflash.nn.haiku.MultiHeadAttention(2, 8, w_init=np.ones, **dict(made))
        return layer(*[TOKENS] * 3, **called)

    return jax.eval_shape(pytest.importorskip("haiku").transform(forward).init, jax.random.key(0))


def as_attention_fn(**options):
    pytest.importorskip("flax")
    return jflash.nn.linen.attention_fn(**options)(X, X, X)


TAKERS = {
    "attention": functools.partial(jflash.attention, X, X, X),
    "explain": functools.partial(jflash.explain, X, X, X),
    "varlen": functools.partial(jflash.attention_varlen, X[0], X[0], X[0], [0, 4]),
    "paged": functools.partial(jflash.paged_attention, X[0], X, X, [[0]], [4], [0, 4]),
    "ring": in_a_ring,
    "cache": from_a_cache,
    "attention_fn": as_attention_fn,
    "linen_call": linen,
    "nnx_call": nnx,
    "haiku_call": haiku,
    "haiku_layer": lambda **options: haiku(options),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_everything_that_takes_options_suggests(taker):
    wrong = {
        "causal": "Use is_causal.*query_offset",
        "window_size": "Use local_window_size.*not -1",
        "attn_mask": "Use mask for booleans.*bias",
        "is_casual": r"Did you mean is_causal\?",
    }
    for name, advice in wrong.items():
        with pytest.raises(TypeError, match=f"unexpected.*{name}.*{advice}"):
            TAKERS[taker](**{name: True})
    with pytest.raises(TypeError, match=r"mask must be.*jflash\.masks\.FromFunction"):
        TAKERS[taker](mask=lambda b, n, i, j: j <= i)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("softmax_scale", "Use scale."),
        ("softcap", "No cap is None, not 0."),
        ("softcapp", "No cap is None, not 0."),
        ("mask_mod", "FromFunction(mask_mod)."),
        ("enable_gqa", "fewer heads than the queries."),
        ("query_seq_length", "Did you mean query_seq_lengths?"),
        ("colour", "keyword argument 'colour'."),
    ],
)
def test_advice(name, ending):
    with pytest.raises(TypeError) as caught:
        jflash.attention(X, X, X, **{name: 1})
    assert str(caught.value).startswith(f"attention() got an unexpected keyword argument '{name}'")
    assert str(caught.value).endswith(ending)


def test_a_functions_own_arguments_are_suggested():
    with pytest.raises(TypeError, match="Use query"):
        jflash.attention(q=X, k=X, v=X)
    with pytest.raises(TypeError, match="Did you mean cu_seqlens_k"):
        TAKERS["varlen"](cu_seqlen_k=[0, 4])


def test_an_option_that_a_layer_lacks_is_not_suggested_for_itself():
    with pytest.raises(TypeError, match=r"argument return_residual\. jflash's options"):
        as_attention_fn(return_residual=True)


def test_no_advice_leads_to_another_error():
    with pytest.raises(TypeError, match=r"argument 'seqused_k'\.$"):
        TAKERS["varlen"](seqused_k=[4])
    with pytest.raises(TypeError, match=r"(?m)argument 'k_descale'\.$"):
        TAKERS["ring"](k_descale=1.0)


def test_the_advice_names_only_what_exists():
    assert not set(NAMES) & set(names._ADVICE)
    text = " ".join(names._ADVICE.values())
    assert set(re.findall(r"[Uu]se (\w+)", text)) <= {*NAMES, "query", "key", "value"}
    for path in set(re.findall(r"jflash((?:\.\w+)+)", text)):
        assert functools.reduce(getattr, path.split(".")[1:], jflash)


def test_functions_and_classes_among_masks():
    with pytest.raises(TypeError, match="FromFunction"):
        jflash.masks.Causal() & (lambda b, n, i, j: j <= i)
    with pytest.raises(TypeError, match="got the class Causal"):
        jflash.attention(X, X, X, mask=jflash.masks.Causal)


def test_the_functions_still_pickle_by_name():
    for function in (jflash.attention, jflash.explain, jflash.paged_attention):
        assert pickle.loads(pickle.dumps(function)) is function
