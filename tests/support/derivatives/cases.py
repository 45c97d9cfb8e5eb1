"""The calls whose tangents and second derivatives every back end must get right."""

import numpy as np

from tests.support.cases import CASES, CAUSAL, Case, ints, lengths
from tests.support.derivatives import oracle, ways
from tests.support.oracle import draw, with_means, with_spikes
from tests.support.term_cases import TERM_CASES, dropout, everything, slopes, t5
from tests.support.with_reference import normal


def _among(*names):
    return {name: (CASES | TERM_CASES)[name] for name in names}


def _with_every_term(H, **other):
    """The kernels for second derivatives take only a `score_mod` that adds to the score."""
    shape, masks = CASES[f"ragged_every_mask_{H}"]
    return Case(shape, masks | everything(2, 2, 700, 700) | {"score_mod": t5(2)} | other)


_PACKED = {
    "cu_seqlens_q": ints(0, 2, 7, 7, 300, 310, 380),
    "cu_seqlens_k": ints(0, 5, 7, 40, 400, 400, 450),
}

#: The kernels take the tangents and the second derivatives of all these.
DERIVATIVE_CASES = {
    **{
        f"ragged_head_{H}_values_{Hv}": Case(dict(T=150, S=211, H=H, Hv=Hv), CAUSAL)
        for H, Hv in [*[(H, H) for H in (8, 40, 96, 192)], (192, 128), (64, 128), (128, 40)]
    },
    **_among(
        *("whole_tiles", "one_token", "ragged_short", "ragged_64", "ragged_128_causal"),
        *("ragged_256_causal", "ragged_long_64", "ragged_many_items", "grouped", "multi_query"),
        *("ragged_decode", "ragged_few_keys", "ragged_few_queries"),
        *("bottom_right_empty_rows", "sees_nothing", "all_padding", "window_traced"),
        *("ragged_lengths_64", "ragged_lengths_128", "ragged_lengths_256"),
        *("scale_negative", "scale_zero", "scale_traced"),
        *("ragged_documents_128", "ragged_scattered_ids", "prefix_language_model"),
        *("ragged_blocks_by_head", "ragged_blocks_7_by_100", "ragged_booleans_2x4x290x270"),
        *("ragged_selected_by_key_head", "ragged_selected_keys", "ragged_inverse"),
        *("ragged_neighborhood_with_offsets", "ragged_function_of_everything"),
        *("ragged_every_mask_64", "ragged_every_mask_128"),
        *("ragged_bias_2x4x290x270", "ragged_bias_290x270", "ragged_bias_2x1x1x270"),
        *("ragged_bias_4x290x1", "ragged_bias_2x4x1x1", "ragged_bias_with_infinities_128"),
        *("bias_that_masks_with_the_least_float", "ragged_triangle"),
        *("ragged_soft_cap_2", "ragged_soft_cap_50.0", "ragged_alibi", "ragged_sinks"),
        *("ragged_dropout_64", "ragged_dropout_128", "ragged_score_mod_of_t5"),
        *("score_mod_of_alibi", "ragged_score_mod_whose_diagonals_hide_and_hold_nan"),
        *("ragged_reproducible_128", "gpt_oss", "gemma_2"),
    ),
    **{f"ragged_every_term_{H}": _with_every_term(H) for H in (64, 128, 256)},
    **{f"ragged_vectors_{H}": _with_every_term(H, bias=normal(700)) for H in (64, 128, 256)},
    "ragged_packed": Case(dict(T=400, S=450, N=4, K=2, H=64), CAUSAL | _PACKED),
    "ragged_packed_with_terms": Case(
        dict(T=400, S=450, H=128),
        _PACKED | {"local_window_size": (70, 3), "sinks": normal(2), "logits_soft_cap": 3.0},
    ),
    "ragged_small": Case(
        dict(B=2, T=150, S=170, K=1, H=64),
        CAUSAL | lengths((150, 70), (170, 99)) | {"query_offset": -3, "sinks": normal(2)},
    ),
}
#: With a `score_mod` that does more than add, which only the kernel for tangents takes.
TANGENT_CASES = _among(
    "ragged_score_mod_of_vectors",
    "ragged_score_mod_by_distance",
    "score_mod_of_many_operations",
    "score_mod_that_hides_and_is_nan_where_hidden",
)


def sample(name, way, dtype, **how):
    shape, options = (DERIVATIVE_CASES | TANGENT_CASES)[name]
    return oracle.sample(way, draw(dtype, **shape), options, **how)


def in_one_stage(dtype, T, S):
    """Its terms leave Hopper's kernel for second derivatives room for one tile of columns."""
    options = dropout(0.2) | {"bias": normal(T, S), "alibi_slopes": slopes(1), "score_mod": t5(1)}
    inputs = draw(dtype, T=T, S=S, N=1, H=128)
    return oracle.sample(ways.forward_over_reverse, inputs, options, [*oracle.TENSORS, "d_out"])


def _with_a_sink_token(inputs, at, lift):
    """The keys `at` share a component with all queries, which lifts their logits."""
    query, key = inputs.query.copy(), inputs.key.copy()
    query[..., 0], key[:, at, :, 0] = 8, lift * query.shape[-1] ** 0.5 / 8
    return inputs._replace(query=query, key=key)


def hard_samples(way, dtype, **shape):
    """Inputs on which large terms must cancel, by name. One program serves them all."""

    def of(inputs):
        return oracle.sample(way, inputs, {})

    def only(given, *names):
        """Values' tangents would hide an error in the tangent of the weights."""
        tangents = {x: y * y.dtype.type(x in names) for x, y in given.tangents.items()}
        return given._replace(tangents=tangents)

    usual, by_scores = draw(dtype, **shape), ("query", "key")
    large = with_means(usual, 16)
    return {
        "keys with a mean": of(usual._replace(key=large.key)),
        "values with a mean": of(usual._replace(value=large.value)),
        "keys and values with a mean": of(with_means(usual, 4)),
        "keys' tangents with a mean": of(usual).with_means(key=16),
        "values' tangents with a mean": of(usual).with_means(value=16),
        "means in all": of(with_means(usual, 4)).with_means(query=4, key=4, value=4, d_out=4),
        "a sharp softmax": only(of(draw(dtype, **shape, spread=5)), *by_scores),
        "a sink token at the start": only(of(_with_a_sink_token(usual, 0, 14)), *by_scores),
        "a sink token at the end": only(of(_with_a_sink_token(usual, -1, 14)), *by_scores),
        "a sink token that takes all": only(of(_with_a_sink_token(usual, 70, 60)), *by_scores),
        "three sink tokens": of(_with_a_sink_token(usual, slice(3), 60)).with_means(value=4),
        "one large key for each query": _with_one_hot_rows(of(draw(dtype, **shape, spread=300))),
        "logits that keep rising": of(with_spikes(draw(dtype, **shape))),
        "logits of ten thousand": _small(of(draw(dtype, **shape, spread=50)), 2**-6),
        "logits of ten million": _small(of(draw(dtype, **shape, spread=2000)), 2**-11),
    }


def _with_one_hot_rows(given):
    """The logits' tangents are near 1. All of dS's must cancel, and the keys magnify the rest."""
    factors = {"query": 2**-8, "key": 2**-8, "value": 1}
    tangents = {x: y * y.dtype.type(factors.get(x, 0)) for x, y in given.tangents.items()}
    return given._replace(tangents=tangents)


def _small(given, factor):
    """With smaller cotangents and tangents, so that the results fit into float16."""

    def scaled(x):
        return x * x.dtype.type(factor)

    inputs = given.inputs._replace(d_out=scaled(given.inputs[3]), d_lse=scaled(given.inputs[4]))
    tangents = {x: y if x == "value" else scaled(y) for x, y in given.tangents.items()}
    return given._replace(inputs=inputs, tangents=tangents)


def additive_masks(way, dtype, T, S, **shape):
    """A bias of -1e9 on either side of each row, and under all the keys of some rows."""
    i, j = np.ogrid[:T, :S]
    masks = {"last keys": j <= i, "first keys": j >= i, "whole rows": (j <= i) & (i % 50 > 0)}
    inputs = draw(dtype, T=T, S=S, **shape)
    return {
        name: oracle.sample(way, inputs, {"bias": np.where(x, normal(T, S), np.float32(-1e9))})
        for name, x in masks.items()
    }


def with_a_gain_on_its_mask(way, dtype, T, **shape):
    """A gain that multiplies an additive mask gives the bias a tangent as low as itself.

    The mask is a band, so most rows begin with tiles that it hides whole.
    """
    i, j = np.ogrid[:T, :T]
    bias = np.where(abs(i - j) < 20, normal(T, T), np.finfo(np.float32).min)
    given = oracle.sample(way, draw(dtype, T=T, **shape), {"bias": bias})
    return given._replace(tangents=given.tangents | {"bias": bias})
