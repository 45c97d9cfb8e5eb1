"""Selections that are too fine for tiles. On Triton, each table's cases take the route it names."""

import jax
import jax.numpy as jnp
import numpy as np

from jflash._selfcheck.reference import reference
from tests.support import large_logits, oracle, sequences
from tests.support.cases import CAUSAL, Case, ints, lengths
from tests.support.paged_cases import E4M3, INT8, eight_bits
from tests.support.with_reference import (
    array,
    chance,
    function,
    normal,
    random_indices,
    runs,
    segments,
    selected,
    window,
)

FAR_OUTSIDE = ints(2**31 - 1, -(2**31), 2**30, 2**26 + 1)


def lists(keys, size, *shape):
    """Random ones, among them indices that overflow when they are turned into keys."""
    indices = random_indices(-(-keys // size[1]), *shape)
    indices.reshape(-1)[5:400:99] = FAR_OUTSIDE[: len(indices.reshape(-1)[5:400:99])]
    return selected(indices, size)


def _capped(N):
    return {"logits_soft_cap": 3.0, "sinks": normal(N)}


BY_KEY = {
    "ragged_nsa": Case(
        dict(T=50, S=1000, N=32, K=2, H=128),
        CAUSAL | {"query_offset": 950, "mask": lists(1000, (1, 64), 1, 2, 50, 2)},
    ),
    "ragged_moba": Case(
        dict(B=2, T=41, S=1400, N=2, H=40, Hv=72),
        lengths([41, 30], [1400, 801]) | {"mask": lists(1400, (1, 200), 2, 2, 41, 2)},
    ),
    "ragged_odd_group_with_terms": Case(
        dict(B=2, T=130, S=1000, N=6, K=2, H=64),
        _capped(6)
        | {"mask": lists(1000, (2, 24), 1, 1, 65, 2) & window(700, 300), "scale": np.float32(-0.2)},
    ),
    "ragged_documents": Case(
        dict(B=2, T=700, N=2, K=1, H=256, Hv=128),
        {
            "mask": lists(700, (1, 32), 2, 1, 700, 1)
            & segments(runs([0, 300, 1, 250, -1, 150], [2, 90, 0, 610]))
        },
    ),
    "ragged_narrow_heads": Case(
        dict(B=2, T=90, S=900, N=4, K=1, H=12, Hv=24), {"mask": lists(900, (1, 48), 2, 1, 90, 1)}
    ),
    "function_of_the_head": Case(
        dict(T=90, S=1200, N=4, K=2, H=32),
        {
            "mask": lists(1200, (1, 100), 2, 90, 2)
            & function(lambda b, n, i, j: (i + j + n) % 3 > 0)
            & array(chance(0.8, 1200))
        },
    ),
}

BY_QUERY = {
    "ragged_single_keys": Case(
        dict(B=2, T=9, S=3000, N=16, K=2, H=72, Hv=40),
        lengths([9, 7], [3000, 1700]) | {"mask": lists(3000, (1, 1), 2, 2, 9, 70)},
    ),
    "ragged_wide_with_terms": Case(
        dict(T=5, S=1200, N=136, K=1, H=320, Hv=264),
        CAUSAL | _capped(136) | {"query_offset": 900, "mask": lists(1200, (2, 3), 1, 1, 3, 50)},
    ),
    "ragged_sinks_of_key_heads": Case(
        dict(B=2, T=3, S=2000, N=16, K=2, H=64),
        _capped(16) | {"mask": lists(2000, (1, 16), 1, 2, 3, 3) & array(chance(0.5, 3, 2000))},
    ),
}
GATHER_CASES = BY_KEY | BY_QUERY

_DECODING = {"keys": (3000, 0, 17, 1, 1280)}
_MIXED = {"queries": (1, 6, 0, 3), "keys": (3000, 2710, 40, 3)}
#: A shape holds arguments of `sequences.draw`.
PAGED_GATHER_CASES = {
    "ragged_blocks": Case(
        _DECODING | dict(page=24, N=32, K=2, H=128), {"mask": lists(3000, (1, 64), 5, 2, 1, 5)}
    ),
    "ragged_mixed_in_8_bits": Case(
        _MIXED | eight_bits(E4M3, INT8, "bsk", "") | dict(page=16, N=16, K=2, H=48),
        {"mask": lists(3000, (1, 2), 4, 1, 6, 70) & window(2000, 0)},
    ),
    "ragged_scales_by_head": Case(
        _DECODING | eight_bits(E4M3, E4M3, "k", "k") | dict(page=3, N=8, K=2, H=64),
        _capped(8) | {"mask": lists(3000, (1, 8), 1, 8, 1, 9)},
    ),
    "ragged_latent": Case(
        _MIXED | dict(page=64, N=72, K=1, H=576, Hv=512, latent=True, dtype=jnp.bfloat16),
        {"mask": lists(3000, (1, 1), 4, 1, 6, 100), "sinks": normal(72)},
    ),
}


def draw_paged(name, dtype):
    shape, options = PAGED_GATHER_CASES[name]
    return sequences.draw(**{"dtype": dtype} | shape, options=options)


def check_latent_training(dtype, implementation):
    """The gradient of a latent is dK plus dV."""
    mask = lists(900, (1, 1), 2, 1, 4, 100)
    inputs = oracle.draw(dtype, B=2, T=4, S=900, N=32, K=1, H=576, Hv=512)
    inputs = oracle.with_padding(inputs._replace(value=inputs.key[..., :512]), np.nan, mask=mask)

    @jax.jit
    def both(inputs, mask):
        def attend(query, latent, _):
            options = {"value_size": 512, "mask": mask, "implementation": implementation}
            return oracle.attend(query, latent, None, **options)

        return oracle.with_gradients(attend, inputs)

    *results, d_query, d_latent, _ = both(inputs, mask.mask)
    oracle.assert_accurate(results, inputs, mask=mask)
    exact = reference(*inputs, mask=mask)
    exact.d_key[..., :512] += exact.d_value
    oracle.assert_close((d_query, d_latent), (exact.d_query, exact.d_key), dtype)


def check_large_logits(name, implementation):
    """Each kernel must make a logit alike to the last bit, or dV is far off."""
    shape, options = GATHER_CASES[name]
    inputs = large_logits.of_every_size(jnp.bfloat16, **shape)
    results = oracle.run(inputs, implementation=implementation, mask=options["mask"])
    exact = reference(*inputs, mask=options["mask"])
    oracle.assert_close((results[0], results[4]), (exact.out, exact.d_value), jnp.bfloat16)
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in results[2:])


def check_long_lists(S, implementation, monkeypatch):
    """Many lists are sorted again only if one has repeats. The last keys may need a 17th bit."""
    monkeypatch.setattr("jflash._schedule.gather._SORTED_TWICE", 0)
    jax.clear_caches()
    inputs = oracle.draw(jnp.bfloat16, T=2, S=S, N=2, K=1, H=16)
    for first in ([S - 1, 0, S - 2, 7, -1, S], [S - 1, 0, S - 1, 0, S - 2, -1]):
        mask = selected(np.int32([first, [S - 1, 4, 3, 2, 1, 0]]), (1, 1))
        oracle.check_inference(inputs, implementation, mask=mask)
