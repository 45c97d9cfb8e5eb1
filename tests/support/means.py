"""Checks for keys and values with a large mean, whose errors cancel only if summed with care."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash._selfcheck.reference import reference
from jflash._selfcheck.timing import forward_and_backward
from tests.support.oracle import Inputs, draw, run, with_means


def assert_dq_is_as_good_as_jax_nns(inputs, implementation, epsilon, is_causal=True, ours=None):
    """On this device. A GPU rounds dS for dQ's product, and the oracle's CPU does not.

    `ours` is jflash's dQ, if it has been computed in another way.
    """
    want = reference(*inputs, is_causal=is_causal).d_query

    def d_query(attend):
        both = jax.jit(forward_and_backward(functools.partial(attend, is_causal=is_causal)))
        return both(*inputs[:4])[1]

    def error(found):
        return np.abs(np.asarray(found, np.float64) - want).max()

    if ours is None:
        ours = d_query(functools.partial(jflash.attention, implementation=implementation))
    usual = d_query(jax.nn.dot_product_attention)
    assert error(ours) <= 2 * error(usual) + epsilon * np.abs(want).max()


def assert_tf32_costs_one_mean(implementation, run=run):
    """Rounding dS costs an epsilon times one mean. A wrong delta costs it times both."""
    mean = 32
    inputs = with_means(draw(jnp.float32, T=300, H=64), mean)
    d_query = run(inputs, implementation=implementation, precision="default")[2]
    error = np.abs(d_query - reference(*inputs).d_query).max()
    assert error <= mean * float(jnp.finfo(jnp.float16).eps)


def assert_parts_cancel(run, dtype, T, N):
    """Equal queries get 1, 2 and -3 times one dO, in thirds of the heads or else of the tokens.

    So dV is 0. A third's sum is about 10^5: bfloat16 rounds it by hundreds, and float16 overflows.
    """
    query, key, value, d_out, d_lse = draw(dtype, T=T, S=6, N=N, K=1)
    factors = np.repeat([1, 2, -3], T * N // 3).reshape(N, T).T[..., None]
    d_out = np.broadcast_to(factors * 2 ** np.ceil(np.log2(2**19 / (T * N))), d_out.shape)
    query = np.broadcast_to(query[:, :1, :1] / 4, query.shape)
    inputs = Inputs(*(x.astype(dtype) for x in (query, key, value / 64, d_out)), d_lse)
    assert np.abs(np.asarray(run(inputs)[4], np.float64)).max() < 8


def with_one_sink_token(dtype, T, H):
    """The other keys' weights are near 1e-25, and so is all of the true dK."""
    inputs = draw(dtype, T=T, N=1, H=H)
    inputs.query[..., 0], inputs.key[:, 0, :, 0] = 8, 57 * H**0.5 / 8
    return inputs._replace(d_lse=0 * inputs.d_lse)
