"""Calls with head sizes past 256, and calls on a latent, that every back end must get right."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.support import oracle, sequences
from tests.support.cases import CASES, CAUSAL, Case
from tests.support.paged_cases import (
    BF16,
    DECODING,
    E4M3,
    E5M2,
    INT8,
    MIXED,
    left,
    terms,
)
from tests.support.term_cases import TERM_CASES, dropout, vectors
from tests.support.with_reference import blocks, chance, normal, random_parents, tree

#: Pairs of H and Hv.
SIZES = (576, 512), (512, 512), (320, 256), (384, 384), (288, 256), (264, 72), (128, 512)

_USUAL = CASES | TERM_CASES
#: Shapes and options without head sizes. Each is run at all of `SIZES`.
_AT_EVERY_SIZE = {
    "ragged_causal": Case(dict(T=299, N=4, K=2), CAUSAL),
    "ragged_every_mask": _USUAL["ragged_every_mask_64"],
    "ragged_every_term": _USUAL["ragged_every_term_64"],
    "ragged_reproducible": _USUAL["ragged_reproducible_128"],
}
#: One kind of mask, term or launch plan each, which gives a kernel of its own.
_AT_ONE_SIZE = {
    (576, 512): {
        "ragged_lengths": _USUAL["ragged_lengths_64"],
        "ragged_decode": _USUAL["ragged_decode_unequal_rows"],
        "ragged_few_keys": _USUAL["ragged_few_keys"],
        "ragged_bias": _USUAL["ragged_bias_2x4x290x270"],
        "ragged_bias_in_16_bits": Case(
            dict(T=290, S=270, N=2), {"bias": normal(2, 290, 270, dtype=np.float16)}
        ),
        "ragged_sinks": _USUAL["ragged_sinks"],
    },
    (512, 512): {
        "whole_tiles": Case(dict(B=2, T=512, N=4, K=2), {}),
        "one_token": _USUAL["one_token"],
        "ragged_many_items": Case(dict(B=9, T=200, N=16, K=4), CAUSAL),
        "ragged_documents": _USUAL["ragged_documents_64"],
        "ragged_few_queries": _USUAL["ragged_few_queries"],
        "logits_of_ten_thousand": _USUAL["logits_of_ten_thousand_64"],
        "gemma": _USUAL["gemma_2"],
        "ragged_dropout": _USUAL["ragged_dropout_64"],
        "ragged_score_mod": _USUAL["ragged_score_mod_of_vectors"],
    },
    (320, 256): {"window": _USUAL["window"], "ragged_alibi": _USUAL["ragged_alibi"]},
    (384, 384): {
        "ragged_blocks_by_head": _USUAL["ragged_blocks_by_head"],
        "ragged_decode_every_term": _USUAL["ragged_decode_every_term"],
    },
    (288, 256): {
        "ragged_booleans": _USUAL["ragged_booleans_2x4x290x270"],
        "ragged_t5": _USUAL["ragged_score_mod_of_t5"],
    },
    (264, 72): {"ragged_function": _USUAL["ragged_function_of_everything"]},
    (128, 512): {"prefix_language_model": _USUAL["prefix_language_model"]},
}
WIDE_CASES = {
    f"{name}_{H}_{Hv}": Case(shape | {"H": H, "Hv": Hv}, options)
    for H, Hv in SIZES
    for name, (shape, options) in (_AT_EVERY_SIZE | _AT_ONE_SIZE[H, Hv]).items()
}


def in_8_bits(dtype, scale):
    return {"stored": (dtype, None), "scales": (scale, None)}


_PAIRS = {"queries": (2, 2, 2, 2), "keys": (700, 2, 129, 64), "padding": 0}
_DRAFTS = {"queries": (7, 3, 0, 7, 7), "keys": (300, 130, 9, 68, 7)}
_LONG = {"keys": (9001, 5, 0, 4100), "change": oracle.with_spikes}
_MEAN = {"keys": (32_768, 9000), "change": functools.partial(oracle.with_means, mean=4)}

#: A shape holds arguments of `sequences.draw`. By default it has DeepSeek's K, H and Hv.
LATENT_CASES = {
    "ragged_decode_16_heads": Case(DECODING | BF16 | dict(N=16, page=64), {}),
    "ragged_decode_128_heads": Case(DECODING | BF16 | dict(N=128, page=64, shared=128), {}),
    "ragged_decode_terms": Case(DECODING | dict(N=20, page=3), terms(20) | left(200)),
    "ragged_pairs_128_heads": Case(_PAIRS | BF16 | dict(N=128, page=16), {"scale": 192**-0.5}),
    "ragged_pairs_16_heads": Case(_PAIRS | dict(N=16, page=64), {}),
    "ragged_trees": Case(_DRAFTS | dict(N=16, page=16), {"mask": tree(random_parents(5, 7))}),
    "ragged_mixed": Case(MIXED | BF16 | dict(N=16, page=24), {}),
    "ragged_mixed_terms": Case(
        MIXED | dict(N=4, K=2, H=320, Hv=256),
        terms(4) | dropout(0.2) | {"score_mod": vectors(6, 4, 150, 300)},
    ),
    "ragged_blocks_by_head": Case(
        MIXED | dict(N=4, H=288, Hv=256), {"mask": blocks(chance(0.4, 4, 10, 7), (16, 48))}
    ),
    "ragged_decode_e4m3": Case(DECODING | BF16 | in_8_bits(E4M3, "") | dict(N=128, page=64), {}),
    "ragged_decode_int8_by_token": Case(DECODING | in_8_bits(INT8, "bsk") | dict(N=16), {}),
    "ragged_trees_e4m3_by_token": Case(
        _DRAFTS | BF16 | in_8_bits(E4M3, "bs") | dict(N=16), {"mask": tree(random_parents(7))}
    ),
    "ragged_mixed_e5m2_by_head": Case(MIXED | in_8_bits(E5M2, "k") | dict(N=4, K=2), left(99)),
    # Values that end where no tile does, that are the whole key, and that are next to none of it.
    "ragged_decode_72_of_100": Case(DECODING | dict(N=8, K=2, H=100, Hv=72), {}),
    "ragged_mixed_128_of_128": Case(MIXED | dict(N=8, K=2, H=128, Hv=128), {}),
    "ragged_mixed_3_of_264": Case(MIXED | dict(N=2, H=264, Hv=3), {}),
    "ragged_long_decode": Case(_LONG | BF16 | dict(N=16, page=64), {"sinks": normal(16)}),
    "ragged_many_decode": Case(
        dict(keys=np.random.default_rng(0).integers(0, 100, 150), N=16) | BF16, {}
    ),
    "long_e4m3_with_a_mean": Case(
        _MEAN | in_8_bits(E4M3, "") | dict(N=4, page=64, dtype=jnp.float16), {}
    ),
}


def draw_latent(dtype, options=(), **shape):
    usual = {"dtype": dtype, "K": 1, "H": 576, "Hv": 512, "latent": True}
    return sequences.draw(**usual | shape, options=options)


def latent_case(name, dtype):
    """The case's `Sequences`, in this dtype unless it has its own. Call their `check`."""
    shape, options = LATENT_CASES[name]
    return draw_latent(**{"dtype": dtype} | shape, options=options)
