"""Second derivatives by the arrays that a `score_mod` with rules of its own captures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.support.cases import CAUSAL, lengths
from tests.support.derivatives import ways
from tests.support.derivatives.oracle import TENSORS, check, sample
from tests.support.oracle import assert_close, draw, plain_formula, with_means
from tests.support.with_reference import modifier, normal

ALONG = *TENSORS, "gains", *ways.COTANGENTS


@pytest.mark.parametrize("way", [ways.reverse_over_reverse, ways.reverse_over_forward])
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float32])
def test_the_guarantee_holds(kind, way):
    """`logaddexp` has a rule. The check puts NaN into padding, and into its cotangents."""
    mod = modifier(
        lambda xp, s, b, n, i, j, gain: xp.logaddexp(s * gain, 0.0),
        gains=(normal(2), lambda b, n, i, j: n),
    )
    options = CAUSAL | lengths((40, 25), (70, 30)) | {"score_mod": mod}
    inputs = with_means(draw(kind, B=2, T=40, S=70), 4)
    check(sample(way, inputs, options, ALONG), "xla")


@jax.custom_jvp
def lopsided(x, y):
    """Its Hessian is not symmetric."""
    return x * y / 4


@lopsided.defjvp
def _(primals, tangents):
    (x, y), (dx, dy) = primals, tangents
    return lopsided(x, y), jnp.sin(y) * dx + jnp.cos(2 * x) * dy


T = 12
FUNCTIONS = {
    "of the score": lambda s, w, n, i, j: s + lopsided(s, w[n, j]),
    "by distance": lambda s, w, n, i, j: s + lopsided(w[0, abs(i - j)], w[1, abs(i - j)]),
}


def _ours(function, reproducible, x):
    def mod(s, b, n, i, j):
        return function(s, x["w"], n, i, j)

    how = {"implementation": "xla", "forward_mode": True, "reproducible": reproducible}
    tensors = (x[name] for name in TENSORS)
    return jflash.attention(*tensors, bias=x["bias"], score_mod=mod, is_causal=True, **how)


def _plain(function, x):
    def mod(s, b, n, i, j):
        return jnp.vectorize(lambda s, *at: function(s, x["w"], *at))(s, n, i, j)

    tensors, seen = (x[name] for name in TENSORS), np.tri(T, dtype=bool)
    return plain_formula(*tensors, x, seen=seen, scale=32**-0.5, mod=(mod, []))[0]


def _gradient_of_a_gradient(loss, x, u):
    return jax.vjp(jax.grad(loss), x)[1](u)[0]


def _gradient_of_a_tangent(loss, x, u):
    return jax.grad(lambda x: jax.jvp(loss, [x], [u])[1])(x)


def _of_the_captured_array_alone(loss, x, u):
    return jax.grad(lambda q: jnp.vdot(jax.grad(loss)(x | {"query": q})["w"], u["w"]))(x["query"])


def _transposed_again(loss, x, u):
    return jax.vjp(functools.partial(_gradient_of_a_gradient, loss, x), u)[1](x)[0]


def _third(loss, x, u):
    return jax.vjp(lambda x: _gradient_of_a_gradient(loss, x, u), x)[1](u)[0]


@pytest.mark.parametrize(
    ("derivative", "name", "reproducible"),
    [
        (_gradient_of_a_gradient, "of the score", False),
        (_gradient_of_a_gradient, "by distance", True),
        (_gradient_of_a_tangent, "of the score", True),
        (_gradient_of_a_tangent, "by distance", False),
        (_of_the_captured_array_alone, "of the score", False),
        (_transposed_again, "of the score", False),
        (_third, "of the score", False),
    ],
)
def test_rules_that_are_no_functions_derivatives(derivative, name, reproducible):
    x = dict(zip(TENSORS, draw(jnp.float32, T=T), strict=False))
    x |= {"w": normal(2, T), "bias": normal(T, T)}
    u = {each: normal(*array.shape, seed=1) for each, array in x.items()}

    def of(attend):
        def loss(x):
            return jnp.sin(attend(x)).sum()

        return jax.jit(functools.partial(derivative, loss))(*jax.tree.map(np.float64, (x, u)))

    with jax.enable_x64():
        want = of(functools.partial(_plain, FUNCTIONS[name]))
        assert_close(of(functools.partial(_ours, FUNCTIONS[name], reproducible)), want, jnp.float32)
