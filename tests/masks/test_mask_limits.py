"""Masks at the limits of their size work, and larger ones are refused when they are joined."""

import copy
import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from jflash._selfcheck.reference import reference
from jflash.masks import Causal, Prefix, Window, plot
from tests.support import with_reference
from tests.support.deep_masks import LEVELS, PARTS, T, nested
from tests.support.oracle import draw

INPUTS = draw(np.float32, T=T, N=1, H=8)
QUERY, KEY, VALUE = INPUTS[:3]


def flat(join):
    """As wide as can be. Its rule is one window's: a chain of them all would be too deep."""
    mask = functools.reduce(join, (Window(3 + part % 7, 0) for part in range(PARTS)))
    return with_reference.PairedMask(
        mask, with_reference.window(3 if join is operator.and_ else 9, 0).rule
    )


def seen_by(paired):
    i, j = np.indices((T, T))
    return paired(0, 0, i, i, j)


def test_the_deepest_mask_in_a_layer_under_every_transformation():
    nn = pytest.importorskip("flax.linen")
    paired = nested(operator.or_)
    bias = np.where(np.arange(T) == 7, -np.inf, 0).astype(np.float32)
    x, theirs = QUERY[:, :, 0], nn.MultiHeadAttention(1)
    parameters = theirs.init(jax.random.key(0), x)
    with pytest.raises(ValueError, match="levels"):
        paired.mask & Causal()

    def ours(x, mask):
        layer = jflash.nn.linen.MultiHeadAttention(1, mask=mask, is_causal=True, bias=bias)
        return layer.apply(parameters, x, mask=Window(35, None))

    def plain(x, _):
        seen = seen_by(paired) & seen_by(with_reference.window(35, 0)) & (bias == 0)
        assert seen.any(1).all()
        return theirs.apply(parameters, x, mask=seen)

    def gradient(layer):
        def loss(x, mask):
            def step(x, _):
                return jax.vmap(jax.checkpoint(layer), (0, None))(x, mask), None

            return jnp.sin(lax.scan(step, x, length=2)[0]).sum()

        return jax.jit(jax.grad(loss))(jnp.stack([x, -x]), paired.mask)

    np.testing.assert_allclose(gradient(ours), gradient(plain), atol=2e-5)


@pytest.mark.parametrize(
    "paired", [nested(operator.or_), flat(operator.and_)], ids=["nested", "flat"]
)
def test_options_do_not_count_towards_the_limits(paired):
    bias = with_reference.normal(T, T)
    options = {"bias": bias, "is_causal": True, "local_window_size": (30, 0)}
    got = jflash.attention(QUERY, KEY, VALUE, mask=paired.mask, implementation="xla", **options)
    seen = seen_by(paired) & seen_by(with_reference.window(30, 0))
    want = reference(*INPUTS[:4], bias=np.where(seen, bias, -np.inf)).out
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("join", [operator.and_, operator.or_])
def test_the_largest_masks_are_printed_copied_and_explained(join):
    for mask, parts in (nested(join).mask, LEVELS + 1), (flat(join).mask, PARTS):
        assert repr(mask).count("&") + repr(mask).count("|") == parts - 1
        assert copy.deepcopy(mask) == pickle.loads(pickle.dumps(mask)) == mask
        explained = jflash.explain(QUERY, KEY, VALUE, mask=mask, implementation="xla")
        assert "tiles visited: 1 of 1" in str(explained)


def test_the_deepest_mask_is_drawn():
    figure = pytest.importorskip("matplotlib.figure")
    paired = nested(operator.and_)
    pixels = plot(paired.mask, T, ax=figure.Figure().subplots()).images[0].get_array()
    np.testing.assert_array_equal(pixels >= 2, seen_by(paired))


@pytest.mark.parametrize(
    ("grow", "steps", "excess"),
    [
        (lambda m: m & Causal() | Prefix(1), LEVELS // 2, "more than 32 levels deep"),
        (lambda m: np.True_ | (np.True_ & m), LEVELS // 2, "more than 32 levels deep"),
        (lambda m: m & m, 9, "more than 512 parts"),
        (lambda m: m | m, 9, "more than 512 parts"),
        (lambda m: (m & Causal()) | (m & Prefix(1)), 7, "more than 512 parts"),
        (lambda m: m | Causal(), PARTS - 1, "more than 512 parts"),
    ],
)
def test_a_larger_mask_is_refused(grow, steps, excess):
    mask = Window(2, 2)
    for _ in range(steps):
        mask = grow(mask)
    with pytest.raises(ValueError, match=f"^mask .{{10,120}} .*{excess}.*FromFunction"):
        grow(mask)


@pytest.mark.parametrize("mask", [np.zeros((T, T)), jnp.zeros(T, jnp.bfloat16), [0.0, -np.inf]])
def test_an_additive_mask_is_sent_to_bias(mask):
    with pytest.raises(
        TypeError, match=r"^mask must be a boolean array.*additive mask goes in bias"
    ):
        jflash.attention(QUERY, KEY, VALUE, mask=mask)
    with pytest.raises(TypeError, match="additive mask goes in bias"):
        Causal() & mask
