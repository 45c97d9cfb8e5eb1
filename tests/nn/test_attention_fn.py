"""Flax's own layers, with the one line changed."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._selfcheck.reference import visible
from tests.support import with_reference
from tests.support.frameworks import (
    EACH_FLAX,
    HEADS,
    IDS,
    LAYOUT,
    assert_alike,
    inputs,
    linen,
    nnx,
    steps,
    trained,
    with_gradients,
)
from tests.support.oracle import assert_close, draw

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
nn = pytest.importorskip("flax.linen")
attention_fn = jflash.nn.linen.attention_fn


def test_both_kinds_of_flax_share_it():
    assert jflash.nn.nnx.attention_fn is attention_fn


@EACH_FLAX
def test_flaxs_float_masks(make, each_default, dtype):
    x = inputs(dtype=dtype)
    mask = nn.combine_masks(nn.make_causal_mask(IDS), nn.make_attention_mask(IDS, IDS, jnp.equal))
    settings = {"num_kv_heads": 2} if make is nnx else {"force_fp32_for_softmax": True}
    ours = make(False, x, attention_fn=attention_fn, dtype=dtype, **settings)
    parameters = trained(ours.parameters)
    want = with_gradients(make(False, x, **settings), parameters, x.astype(np.float32), mask=mask)
    assert_alike(with_gradients(ours, parameters, x, mask=mask), want, dtype)


@EACH_FLAX
def test_a_bound_mask_joins_the_layers(make):
    x, blocks, options = (
        inputs(),
        with_reference.blocks(LAYOUT, 8),
        {"is_causal": True, "segment_ids": IDS},
    )
    given = with_reference.chance(0.7, 2, 1, 40, 40) | np.eye(40, dtype=bool)
    bound = attention_fn(mask=blocks.mask)(**options)
    want = make(False, x)(x, mask=visible(2, 40, 40, HEADS, mask=blocks, **options) & given)
    assert_close(make(False, x, attention_fn=bound)(x, mask=given), want, jnp.float32)


def test_equal_options_make_equal_functions():
    def bound(**options):
        return attention_fn(**{"mask": masks.Window(3, 0), "scale": 1, "sinks": IDS} | options)

    assert len({bound(), bound(), copy.deepcopy(bound())}) == 1
    others = {"mask": masks.Window(4, 0)}, {"scale": 2}, {"sinks": IDS + 1}, {"is_causal": True}
    assert all(bound(**other) != bound() for other in others)
    assert pickle.loads(pickle.dumps(attention_fn)) == attention_fn
    assert attention_fn(is_causal=True)(is_causal=False) == attention_fn(is_causal=False)


@EACH_FLAX
def test_jflashs_layer_takes_bound_options_as_its_own(make):
    x, options = inputs(), {"mask": masks.Blocks(LAYOUT, 8), "segment_ids": (IDS, IDS)}
    plain, bound = make(True, x), attention_fn(**options, is_causal=True)
    got, _ = steps(make(True, x, decode=True, attention_fn=bound), x, [20, 20])
    assert_close(got, plain(x, **options, is_causal=True), jnp.float32)
    got = make(True, x, attention_fn=bound)(x, is_causal=False)
    assert_close(got, plain(x, **options), jnp.float32)

    windowed = make(True, x, attention_fn=attention_fn(local_window_size=3))
    got = windowed(x[:, :1], x, mask=np.ones((2, 1, 1, 40)))
    assert_close(got, plain(x[:, :1], x[:, :4]), jnp.float32)
    dropped = (
        make(True, x, dropout_rate=0.5, attention_fn=f)(x) for f in (attention_fn, jflash.attention)
    )
    assert_close(*dropped, jnp.float32)


def test_nnx_passes_is_causal():
    x = inputs()
    ours, theirs = nnx(False, x, attention_fn=attention_fn), nnx(False, x)
    assert_close(ours(x, is_causal=True), theirs(x, is_causal=True), jnp.float32)


@EACH_FLAX
def test_decoding_knows_its_position(make, each_default, dtype):
    """Flax gives only a mask. Some releases of nnx also pass `is_causal` on, for position 0."""
    x, mask = inputs(dtype=dtype), masks.Blocks(LAYOUT, 8) | masks.Window(2, 0)
    bound = attention_fn(mask=mask, alibi_slopes=with_reference.normal(4) / 8, segment_ids=IDS)
    settings, arguments = {"attention_fn": bound, "dtype": dtype}, {"is_causal": True}
    layer = make(False, x, decode=True, **settings)
    got, _ = steps(layer, x, [1] * 40, **arguments if make is nnx else {})
    assert_close(got, make(False, x, **settings)(x, mask=nn.make_causal_mask(IDS)), dtype)


@EACH_FLAX
def test_decoding_equals_flaxs(make):
    x, keys = inputs(T=6), np.array([[1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1.0]])[:, None, None]
    ours, theirs = (
        make(False, x, decode=True, attention_fn=attention_fn),
        make(False, x, decode=True),
    )
    assert_close(*(steps(each, x, [1] * 6, mask=keys) for each in (ours, theirs)), jnp.float32)


@pytest.mark.parametrize("is_broadcast", [True, False])
def test_which_weights_are_dropped(is_broadcast, each_default, dtype):
    B, T, N, key = 3, 96, 4, jax.random.key(1)
    zeros = np.zeros((B, T, N, T), dtype)
    identity = zeros + np.eye(T, dtype=dtype)[:, None]

    @jax.jit
    def weights_and_gradient():
        options = {"dropout_rng": key, "dropout_rate": 0.25, "broadcast_dropout": is_broadcast}
        out, pull_back = jax.vjp(lambda v: attention_fn(zeros, zeros, v, **options), identity)
        return out.swapaxes(1, 2), pull_back(identity)[0].transpose(0, 2, 3, 1)

    kept = with_reference.kept(jax.random.key_data(key), 0.25, B, N, T, T)
    want = np.broadcast_to(kept[:1, :1] if is_broadcast else kept, kept.shape) / 0.75
    assert_close([T * x for x in weights_and_gradient()], [want, want], dtype)


@EACH_FLAX
@pytest.mark.parametrize("is_broadcast", [True, False])
def test_the_layers_dropout_arrives(make, is_broadcast):
    x = np.tile(inputs(B=1), (2, 1, 1))
    settings = {"dropout_rate": 0.3, "broadcast_dropout": is_broadcast}
    layer = make(False, x, attention_fn=attention_fn(is_causal=True), **settings)
    out, without = layer(x), make(False, x)(x, mask=nn.make_causal_mask(IDS))
    assert_close(layer(x, deterministic=True), without, jnp.float32)
    assert np.abs(out - without).mean() > 0.02
    assert np.allclose(out[0], out[1], atol=1e-5) == is_broadcast
    x[:, -1] = 0  # Dropout must not cost the causal mask.
    assert_close(layer(x)[:, :-1], out[:, :-1], jnp.float32)


def test_flaxs_positional_arguments_and_dtypes():
    (query, key, value, *_), bias = draw(jnp.float32, T=9), with_reference.normal(1, 2, 9, 9)
    arguments = query, key.astype(jnp.bfloat16), value, bias, np.tri(9), True, None, 0.5, True
    assert_close(attention_fn(*arguments), nn.dot_product_attention(*arguments), jnp.float32)
    assert attention_fn(*arguments, jnp.float16).dtype == jnp.float16


@pytest.mark.parametrize("is_ours", [False, True])
def test_linen_sows_flaxs_weights(is_ours):
    x, settings = inputs(T=9), {"dropout_rate": 0.5, "deterministic": False}
    kind = jflash.nn.linen.MultiHeadAttention if is_ours else nn.MultiHeadAttention
    flaxs = nn.MultiHeadAttention(HEADS, **settings)
    variables = flaxs.init(jax.random.key(0), x)

    def sown(layer, x):
        arguments = {"mask": np.tri(9), "sow_weights": True, "rngs": jax.random.key(1)}
        state = layer.apply(variables, x, **arguments, mutable="intermediates")[1]
        (weights,) = state["intermediates"]["attention_weights"]
        return (weights**2).sum(), weights

    def with_gradient(layer):
        return jax.jit(jax.grad(functools.partial(sown, layer), has_aux=True))(x)

    ours = kind(HEADS, attention_fn=attention_fn, **settings)
    assert_close(with_gradient(ours), with_gradient(flaxs), jnp.float32)


@pytest.mark.parametrize("is_ours", [False, True])
def test_nnx_sows_flaxs_weights_at_each_step(is_ours):
    flax_nnx = pytest.importorskip("flax.nnx")
    x = inputs(T=3)

    def sown(kind, **settings):
        layer = kind(HEADS, x.shape[-1], decode=True, rngs=flax_nnx.Rngs(0), **settings)
        layer.init_cache(x.shape)

        def decode(layer):
            return [layer(x[:, t : t + 1], sow_weights=True) for t in range(3)]

        return jax.tree.leaves(flax_nnx.capture(decode, flax_nnx.Intermediate)(layer)[1])

    want = sown(flax_nnx.MultiHeadAttention)
    assert len(want) == 3
    kind = jflash.nn.nnx.MultiHeadAttention if is_ours else flax_nnx.MultiHeadAttention
    assert_close(sown(kind, attention_fn=attention_fn), want, jnp.float32)


@pytest.mark.parametrize("is_ours", [False, True])
def test_other_products_are_refused(is_ours):
    with pytest.raises(ValueError, match="qk_attn_weights_einsum_cls"):
        linen(
            is_ours,
            inputs(T=4),
            attention_fn=attention_fn,
            qk_attn_weights_einsum_cls=lambda: jnp.einsum,
        )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([masks.Causal()], {}, "query must be an array .* give keywords alone"),
        ([], {"dropout_rate": 0.1}, "cannot bind dropout"),
        ([], {"window": 3}, "unexpected argument window"),
        (draw(jnp.float32)[:3], {"dropout_rate": 0.1}, "needs a dropout_rng"),
        (draw(jnp.float32)[:3], {"input_positions": 0}, "unexpected argument input_positions"),
        (draw(jnp.float32, T=1, S=4)[:3], {"mask": np.ones((3, 1, 1, 4))}, "mask must broadcast"),
    ],
)
def test_refuses(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention_fn(*arguments, **options)


@pytest.mark.parametrize("decorate", [lambda f: f, jax.named_scope("a"), jax.jit])
def test_linen_keeps_what_is_bound_to_varlen(decorate):
    """It passes its own mask, None, to any function that names one."""
    x = jax.random.normal(jax.random.key(0), (16, 8))
    bound = {"cu_seqlens_q": np.array([0, 5, 16]), "mask": jflash.masks.Causal()}
    function = decorate(functools.partial(jflash.attention_varlen, **bound))
    plain = nn.MultiHeadAttention(2)
    parameters = plain.init(jax.random.key(1), x)
    ids = np.arange(16) >= 5
    want = plain.apply(parameters, x, mask=np.tri(16, dtype=bool) & (ids[:, None] == ids))
    got = nn.MultiHeadAttention(2, attention_fn=function).apply(parameters, x)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("function", [jflash.attention, jflash.nn.linen.attention_fn])
def test_a_decorator_does_not_hide_that_linen_replaces_a_bound_mask(function):
    function = jax.named_scope("a")(functools.partial(function, mask=masks.Causal()))
    with pytest.raises(TypeError, match="replaces the mask"):
        nn.MultiHeadAttention(2, attention_fn=function).init(jax.random.key(0), jnp.ones((16, 8)))
