"""Holds the installed jflash's layers, in the frameworks named, to those frameworks' own."""

import sys
from typing import Any

import jax
import numpy as np

import jflash

X: Any = np.random.default_rng(0).standard_normal((2, 24, 16), np.float32)
CAUSAL: Any = np.tri(24, dtype=bool)[None, None]


@jax.jit
def linen() -> tuple[Any, Any]:
    import flax.linen as nn

    theirs, ours = nn.MultiHeadAttention(2), jflash.nn.linen.MultiHeadAttention(2, is_causal=True)
    wanted, parameters = theirs.init_with_output(jax.random.key(0), X, mask=CAUSAL)
    return ours.apply(parameters, X), wanted


@jax.jit
def nnx() -> tuple[Any, Any]:
    from flax import nnx

    theirs = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    ours = jflash.nn.nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), is_causal=True)
    return ours(X), theirs(X, mask=CAUSAL)


@jax.jit
def haiku() -> tuple[Any, Any]:
    import haiku as hk

    def run(layer: Any, **options: Any) -> Any:
        w_init = hk.initializers.VarianceScaling()
        model = hk.transform(lambda: layer(2, 8, w_init=w_init)(X, X, X, **options))
        return model.apply(model.init(jax.random.key(0)), None)

    ours = run(jflash.nn.haiku.MultiHeadAttention, is_causal=True)
    return ours, run(hk.MultiHeadAttention, mask=CAUSAL)


@jax.jit
def equinox() -> tuple[Any, Any]:
    import equinox as eqx

    x, key = X[0], jax.random.key(0)
    ours = jflash.nn.equinox.MultiheadAttention(2, 16, is_causal=True, key=key)
    return ours(x, x, x), eqx.nn.MultiheadAttention(2, 16, key=key)(x, x, x, CAUSAL[0, 0])


def keras() -> tuple[Any, Any]:
    from keras import layers

    theirs, ours = layers.MultiHeadAttention(2, 8), jflash.nn.keras.MultiHeadAttention(2, 8)
    wanted = theirs(X, X, use_causal_mask=True)
    ours.build(X.shape, X.shape)
    ours.set_weights(theirs.get_weights())
    return ours(X, X, use_causal_mask=True), wanted


CHECKS = {"linen": linen, "nnx": nnx, "haiku": haiku, "equinox": equinox, "keras": keras}

if __name__ == "__main__":
    assert "site-packages" in jflash.__file__, f"{jflash.__file__} is not an installed copy"
    for name in sys.argv[1:]:
        got, wanted = CHECKS[name]()
        np.testing.assert_allclose(got, wanted, atol=1e-5, equal_nan=False, err_msg=name)
        print(f"jflash.nn.{name} agrees with its framework's layer, on JAX {jax.__version__}")
