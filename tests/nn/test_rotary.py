"""Flax's rotary embeddings, and learned ones, in jflash's nnx layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support.caches import small
from tests.support.frameworks import inputs, nnx, rotate, steps
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
flax = pytest.importorskip("flax.nnx")


X = inputs(T=8)
CAUSAL = np.tri(8, dtype=bool)[None, None]


@pytest.fixture
def rotary():
    if not hasattr(flax, "RoPE"):
        pytest.skip("this Flax has no rotary attention")
    return functools.partial(flax.dot_product_attention_with_rope, rope=flax.RoPE(100.0))


def test_flaxs_rotary_function_runs_on_jflash(rotary):
    want = nnx(False, X, attention_fn=rotary)(X, is_causal=True)
    layer = nnx(True, X, attention_fn=rotary, is_causal=True)
    assert "jflash_kernel" in str(jax.make_jaxpr(layer)(X))
    assert_close(layer(X), want, jnp.float32)
    decoder = nnx(True, X, attention_fn=rotary, decode=True)
    assert_close(steps(decoder, X, [5, 1, 1, 1])[0], want, jnp.float32)


def test_flaxs_rotary_function_follows_input_positions(rotary):
    places = np.array([[0, 2, 3, 7], [1, 2, 4, 5]])
    x = np.take_along_axis(X, places[..., None], 1)
    shown = np.stack([np.isin(np.arange(8), row) for row in places])[:, None, None]
    want = nnx(False, X, attention_fn=rotary)(X, mask=shown & CAUSAL)
    got = nnx(True, X, attention_fn=rotary, decode=True)(x, input_positions=places)
    assert_close(got, np.take_along_axis(want, places[..., None], 1), jnp.float32)


def test_flaxs_rope_serves_as_rotary(rotary):
    want = nnx(False, X, attention_fn=rotary)(X, is_causal=True)
    layer = nnx(True, X, rotary=rotary.keywords["rope"])
    out, _ = layer(X, cache=small(sequences=2, num_kv_heads=4, head_size=16).extend(8))
    assert_close(out, want, jnp.float32)
    with pytest.raises(
        ValueError, match="rotary cannot be given with an attention_fn that rotates"
    ):
        nnx(True, X, rotary=rotate, attention_fn=rotary)(X)


def test_a_parameter_of_the_rotation_is_learned_or_refused():
    class Stretched(flax.Module):
        def __init__(self):
            self.factor = flax.Param(jnp.ones(()))

        def __call__(self, x, positions):
            return rotate(x, positions * self.factor[...])

    def make(rotary):
        return jflash.nn.nnx.MultiHeadAttention(
            4, 64, rotary=rotary, decode=False, rngs=flax.Rngs(0)
        )

    gradients = flax.grad(lambda layer: (layer(X) ** 2).sum())(make(module := Stretched()))
    assert gradients["rotary"]["factor"][...] != 0
    with pytest.raises(ValueError, match=r"rotary captures an nnx\.Param"):
        make(lambda x, positions: module(x, positions))(X)
