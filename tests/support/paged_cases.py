"""Paged calls that every back end must get right.

`make memcheck` runs those whose names begin with "ragged". The other two calls can run any of them.
"""

import functools

import jax.numpy as jnp
import numpy as np

from tests.support import oracle, sequences
from tests.support.cases import Case
from tests.support.term_cases import alibi, by_distance, dropout, slopes, t5, vectors
from tests.support.with_reference import (
    blocks,
    chance,
    function,
    normal,
    prefix,
    random_indices,
    random_parents,
    selected,
    tree,
    window,
)

E4M3, E5M2, INT8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8
BF16 = {"dtype": jnp.bfloat16}
#: One sequence is empty, one ends with a page, and one has just begun a page.
DECODING = {"keys": (300, 0, 17, 1, 128)}
#: A decoding step, a chunk, a sequence that waits, a prompt, an empty one, and too few keys.
MIXED = {"queries": (1, 150, 0, 37, 0, 4), "keys": (300, 271, 40, 37, 0, 2)}
DRAFTS = {"queries": (7, 3, 0, 40, 7), "keys": (300, 130, 9, 40, 7)}


def terms(N):
    return {"logits_soft_cap": 3.0, "alibi_slopes": slopes(N), "sinks": normal(N)}


def eight_bits(key, value, key_scale, value_scale):
    return {"stored": (key, value), "scales": (key_scale, value_scale)}


def left(size):
    return {"local_window_size": (size, 0)}


#: Small enough for the kernels' interpreters. A shape holds arguments of `sequences.draw`.
SMALL_CASES = {
    "ragged_decode": Case(DECODING | BF16 | dict(page=16, N=8, K=2, H=128), {}),
    "ragged_decode_pages_of_1": Case(DECODING | dict(page=1, N=2, K=2, H=40), left(70)),
    "ragged_decode_terms": Case(
        DECODING | dict(page=64, N=14, K=2, H=64, shared=128), terms(14) | left(200)
    ),
    "ragged_decode_t5": Case(DECODING | dict(page=16, N=4, K=2, H=64), {"score_mod": t5(4)}),
    # Its table might hide keys, and hides none. The slots past a sequence's end are still idle.
    "ragged_chunk_t5": Case(
        dict(queries=(1, 3), keys=(42, 21), page=16, N=2, K=1, H=64), {"score_mod": t5(2)}
    ),
    "ragged_mixed_by_distance": Case(
        MIXED | dict(page=16, N=2, K=1, H=64), {"score_mod": by_distance(6, 2)}
    ),
    "decode_one_key_head": Case(dict(keys=(520, 3), page=256, N=72, K=1, H=192, Hv=128), {}),
    "decode_sinks_that_hide": Case(
        DECODING | dict(page=16, N=2, K=1, H=64), {"sinks": np.float32([-np.inf, 1])}
    ),
    "decode_wide_runs": Case(DECODING | dict(page=16, N=16, K=1, H=256), {}),
    "decode_trees": Case(
        dict(queries=(2, 1), keys=(300, 130), padding=0, page=16, N=4, K=2, H=64),
        {"mask": tree(random_parents(2, 2))},
    ),
    "decode_function": Case(
        DECODING | dict(page=24, N=4, K=2, H=256),
        {"mask": function(lambda b, n, i, j: (j // 24 + b) % 3 != 1), "score_mod": alibi(4)},
    ),
    "ragged_mixed": Case(MIXED | BF16 | dict(page=16, N=8, K=2, H=128, shared=32), {}),
    "ragged_mixed_pages_of_1": Case(MIXED | dict(page=1, N=4, K=1, H=128), {}),
    "ragged_mixed_pages_of_3": Case(MIXED | dict(page=3, N=7, K=1, H=40), left(50)),
    "ragged_mixed_terms": Case(
        MIXED | dict(page=64, N=2, K=2, H=256, padding=140), terms(2) | dropout(0.2)
    ),
    "mixed_in_one_page": Case(
        dict(queries=(130, 2), keys=(256, 200), padding=0, spare_columns=0)
        | dict(page=256, N=4, K=1, H=192, Hv=128),
        {"scale": -0.1},
    ),
    "mixed_not_causal": Case(
        MIXED | dict(page=24, N=4, K=2, H=64),
        {"is_causal": False, "local_window_size": (90, 5), "query_offset": -7},
    ),
    "mixed_score_mod": Case(
        MIXED | dict(page=16, N=4, K=2, H=64), {"score_mod": vectors(6, 4, 150, 300)}
    ),
    "ragged_window_and_first_keys": Case(
        MIXED | dict(page=16, N=4, K=1, H=64), {"mask": window(20, 0) | prefix(4)}
    ),
    "ragged_blocks_by_head": Case(
        MIXED | dict(page=24, N=4, K=2, H=64), {"mask": blocks(chance(0.4, 4, 10, 7), (16, 48))}
    ),
    "ragged_mixed_selected": Case(
        MIXED | dict(page=24, N=4, K=2, H=64),
        {"mask": selected(random_indices(7, 6, 2, 10, 3), (16, 48))},
    ),
    "mixed_function": Case(
        MIXED | dict(page=16, N=4, K=2, H=128),
        {"mask": function(lambda b, n, i, j: ((i - j + n) % 7 > b) & (j // 16 != 2))},
    ),
    "ragged_trees": Case(
        DRAFTS | dict(page=16, N=8, K=2, H=64), {"mask": tree(random_parents(5, 7))} | left(100)
    ),
    "ragged_decode_e4m3": Case(
        DECODING | BF16 | eight_bits(E4M3, E4M3, 0.02, "") | dict(page=16, N=8, K=2, H=128), {}
    ),
    "ragged_decode_int8_by_token": Case(
        DECODING | eight_bits(INT8, INT8, "bsk", "bs") | dict(page=3, N=7, K=1, H=40), left(99)
    ),
    "ragged_mixed_e5m2_by_head": Case(
        MIXED | eight_bits(E5M2, E5M2, "k", "bk") | dict(page=64, N=4, K=2, H=256), terms(4)
    ),
    "ragged_mixed_e4m3_by_token": Case(
        MIXED | BF16 | eight_bits(E4M3, INT8, "bs", "bsk") | dict(page=24, N=8, K=2, H=64), left(99)
    ),
    "mixed_only_keys_in_8_bits": Case(
        MIXED | eight_bits(E4M3, None, None, None) | dict(page=16, N=2, K=2, H=192, Hv=128), {}
    ),
    "ragged_mixed_batch_invariant": Case(
        MIXED | dict(page=16, N=4, K=1, H=64), {"batch_invariant": True} | terms(4)
    ),
}

_MANY = np.random.default_rng(0).integers(0, 400, 300)
_SPIKES = {"change": oracle.with_spikes}
_MEAN = {"change": functools.partial(oracle.with_means, mean=4)}

#: Long rows, which a GPU splits, and more rows than it has multiprocessors.
LARGE_CASES = {
    "ragged_long_decode": Case(
        dict(keys=(20_001, 5, 0, 4100), page=16, N=8, K=2, H=128) | BF16 | _SPIKES,
        {"sinks": normal(8)},
    ),
    "ragged_long_mixed": Case(
        dict(queries=(1, 140, 3), keys=(9001, 4500, 30), page=64, N=4, K=1, H=64) | _SPIKES,
        left(7000),
    ),
    "ragged_long_batch_invariant": Case(
        dict(keys=(7001, 2048, 2049, 0), page=16, N=4, K=1, H=128) | _SPIKES,
        {"batch_invariant": True},
    ),
    "ragged_long_prompt": Case(
        dict(queries=(2100, 1, 30), keys=(2100, 900, 2500), page=16, N=32, K=4, H=64), {}
    ),
    "ragged_many_decode": Case(dict(keys=_MANY, page=16, N=4, K=2, H=64), {}),
    "many_mixed": Case(
        dict(queries=_MANY[:150] % 5 + 70 * (_MANY[:150] > 390), keys=_MANY[:150] + 4)
        | dict(page=24, N=4, K=2, H=40),
        {},
    ),
    # Sums over many values with a common part, which products in 8 bits would let drift.
    **{
        f"long_{name}_with_a_mean": Case(
            dict(keys=(65_536, 30_000), page=64, N=4, K=1, H=128, dtype=jnp.float16)
            | eight_bits(kind, kind, "", "")
            | _MEAN,
            {},
        )
        for name, kind in (("e4m3", E4M3), ("int8", INT8))
    },
}

PAGED_CASES = SMALL_CASES | LARGE_CASES


def draw(name, dtype):
    """The case's `Sequences`, in this dtype unless it has its own. Call their `check`."""
    shape, options = PAGED_CASES[name]
    return sequences.draw(**{"dtype": dtype} | shape, options=options)
