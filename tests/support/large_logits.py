"""Inputs whose rows have logits of every size, and the calls that take them."""

import jax.numpy as jnp
import numpy as np

from tests.support.cases import CAUSAL, decoding
from tests.support.oracle import draw
from tests.support.term_cases import dropout, slopes
from tests.support.with_reference import modifier, normal


def of_every_size(dtype, **shape):
    """From query to query, the logits grow from 1 to 1e12, or in float16 to 1e9."""
    inputs = draw(dtype, **shape)
    (B, T, N, _), decades = inputs.query.shape, 4 if dtype == jnp.float16 else 7.5
    sizes = np.random.default_rng(1).permutation(np.logspace(-4, decades, B * T * N))
    query = inputs.query.astype(np.float32) * sizes.reshape(B, T, N, 1)
    key = inputs.key.astype(np.float32) * 1e4
    return inputs._replace(query=query.astype(dtype), key=key.clip(-6e4, 6e4).astype(dtype))


CALLS = {
    **{f"head_{H}": (dict(T=300, H=H), CAUSAL) for H in (64, 128, 256)},
    "traced_scale": (dict(T=200, S=333, N=4, K=2), {"scale": np.array(-1.7, np.float32)}),
    "one_tile_of_keys": (dict(T=300, S=77, H=64), {}),
    "stream_k": (dict(T=140, S=3000, N=1, H=64), {"sinks": normal(1)}),
    "pack_gqa": (dict(B=2, T=8, S=2100, N=8, K=2, H=128), decoding(8, 2100, 700)),
    "reproducible": (dict(T=300, H=128), {"reproducible": True} | dropout(0.1)),
    "soft_cap": (dict(T=200), {"logits_soft_cap": 1e14}),
    "bias": (dict(T=200, H=128), {"bias": normal(200, 200)}),
    "groups_with_a_bias": (dict(T=590, K=1, H=96), CAUSAL | {"bias": 100 * normal(2, 590, 590)}),
    "soft_cap_and_bias": (
        dict(T=590, H=96),
        {"logits_soft_cap": 3e9, "bias": 100 * normal(590, 590)},
    ),
    "alibi": (dict(T=200), {"alibi_slopes": slopes(2), "sinks": normal(2)}),
    "score_mod": (dict(T=200), {"score_mod": modifier(lambda xp, s, *_: s * 0.7)}),
}
