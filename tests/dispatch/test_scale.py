"""Derivatives by a traced scale in float16, where dQ itself is too small or too large to hold."""

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash._selfcheck.reference import reference
from tests.support import ring, slow_back_end
from tests.support.oracle import draw, with_padding

LENGTHS = {"query_seq_lengths": np.array([70, 33]), "is_causal": True}
#: No rounding of a result, but that of each dS and P on the way.
TOLERANCE = 8 * float(np.finfo(np.float16).eps)


def exact(inputs, scale, **options):
    """The gradient in float64: the scale enters just as a factor of the queries does."""
    query = inputs.query.astype(np.float64)
    stretched = inputs._replace(query=query * scale)
    return (reference(*stretched, scale=1.0, **options)[2] * query).sum()


def aligned(**shape):
    """With this dO, the terms of the gradient do not cancel."""
    inputs = draw(jnp.float16, **shape)
    moved = [reference(*inputs, scale=x).out for x in (0.0, 0.01)]
    d_out = (moved[1] - moved[0]) / np.abs(moved[1] - moved[0]).max()
    return inputs._replace(d_out=d_out.astype(np.float16), d_lse=0 * inputs.d_lse)


def test_gradient(implementation):
    inputs = aligned(B=2, T=70, N=4, K=2)
    query, key, value, d_out, _ = with_padding(inputs, np.nan, **LENGTHS)

    @jax.jit
    def gradients(scale):
        def attend(query, scale):
            options = {"scale": scale, "implementation": implementation}
            return jflash.attention(query, key, value, **options, **LENGTHS)

        return jax.vjp(attend, query, scale)[1](d_out)

    for scale in map(np.float32, (1e-8, -1e-8, 1e-6, 1e-30, 0, 0.1)):
        d_query, d_scale = gradients(scale)
        np.testing.assert_allclose(d_scale, exact(inputs, scale, **LENGTHS), rtol=TOLERANCE)
    want = reference(*inputs, scale=0.1, **LENGTHS)[2]
    np.testing.assert_allclose(d_query, want, atol=TOLERANCE * np.abs(want).max())


def test_tangent_and_second_derivative():
    inputs = aligned(T=20)

    def loss(scale):
        out = jflash.attention(*inputs[:3], scale=scale, forward_mode=True)
        return (out.astype(jnp.float32) * inputs.d_out).sum()

    both = jax.jit(lambda x: (jax.jacfwd(loss)(x), jax.jacfwd(jax.grad(loss))(x)))
    with slow_back_end.expected(stays_on_xla=True):
        tangent, _ = both(1e-8)
    np.testing.assert_allclose(tangent, exact(inputs, 1e-8), rtol=TOLERANCE)
    curvature = (exact(inputs, 0.2 + 1e-6) - exact(inputs, 0.2 - 1e-6)) / 2e-6
    np.testing.assert_allclose(both(0.2), (exact(inputs, 0.2), curvature), rtol=TOLERANCE)


def test_in_a_ring():
    inputs = aligned(T=16)

    def one(scale, query, key, value, d_out):
        return jax.vjp(lambda x: ring.attend(query, key, value, scale=x)[0], scale)[1](d_out)[0]

    shares = (x.reshape(1, 2, 8, *x.shape[2:]) for x in inputs[:4])
    parts = jax.jit(jax.vmap(one, (0, 1, 1, 1, 1), 0, "ring"))(np.float32([1e-8] * 2), *shares)
    np.testing.assert_allclose(parts.sum(), exact(inputs, 1e-8), rtol=TOLERANCE)
