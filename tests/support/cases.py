"""Shapes and options that every back end must get right."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests.support.with_reference import (
    array,
    bare,
    blocks,
    causal,
    chance,
    function,
    neighborhood,
    prefix,
    random_indices,
    runs,
    segments,
    selected,
    window,
)


class Case(NamedTuple):
    shape: dict
    options: dict


def ints(*values):
    return np.array(values, np.int32)


def lengths(queries=None, keys=None):
    named = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return {name: ints(*values) for name, values in named.items() if values is not None}


CAUSAL = {"is_causal": True}
INT32_MAX = 2**31 - 1

CASES = {
    "whole_tiles": Case(dict(B=2, T=512, H=128), {}),
    "one_token": Case(dict(T=1, H=64), {}),
    "ragged_short": Case(dict(B=3, T=5, S=3, H=16), {}),
    "ragged_192_tokens": Case(dict(T=192, N=8, H=16), {}),
    "ragged_64": Case(dict(B=2, T=301, S=203, H=64), {}),
    "ragged_128_causal": Case(dict(T=299, N=1, H=128), CAUSAL),
    "ragged_256_causal": Case(dict(T=203, N=1, H=256), CAUSAL),
    "ragged_long_64": Case(dict(T=2101, S=300, N=1, H=64), {"local_window_size": (1900, 0)}),
    "ragged_many_items": Case(dict(B=5, T=700, N=12, K=4, H=64), CAUSAL),
    "ragged_many_items_128": Case(dict(B=9, T=521, N=12, H=128), lengths(keys=range(1, 520, 60))),
    "ragged_many_items_256": Case(dict(B=6, T=333, N=12, H=256), CAUSAL),
    **{
        f"ragged_head_{H}_values_{Hv}": Case(dict(T=150, S=211, H=H, Hv=Hv), CAUSAL)
        for H, Hv in [
            *[(H, H) for H in (1, 20, 32, 72, 80, 96, 160)],
            (192, 128),
            (64, 128),
            (128, 40),
            (32, 256),
            (256, 64),
        ]
    },
    "grouped": Case(dict(B=2, T=260, N=6, K=2, H=128), CAUSAL),
    "grouped_whole_groups": Case(dict(B=50, T=130, N=8, K=4, H=64), CAUSAL),
    "multi_query": Case(dict(T=200, N=4, K=1, H=256), {}),
    "causal_more_keys": Case(dict(T=100, S=600), CAUSAL),
    "causal_more_queries": Case(dict(T=600, S=100), CAUSAL),
    "bottom_right": Case(dict(T=130, S=600), CAUSAL | {"query_offset": 470}),
    "bottom_right_empty_rows": Case(dict(T=600, S=130), CAUSAL | {"query_offset": -470}),
    "ragged_decode": Case(
        dict(B=3, T=1, S=700, N=4, K=2, H=128),
        CAUSAL | {"query_offset": ints(0, 333, 699)} | lengths(keys=(1, 334, 700)),
    ),
    "window": Case(dict(T=1100, N=1), {"local_window_size": (600, 45)}),
    "window_int": Case(dict(T=400), {"local_window_size": 17}),
    "window_of_one": Case(dict(T=300), {"local_window_size": 0}),
    "window_left_only": Case(dict(T=256, H=64), {"local_window_size": (31, 0)}),
    "window_open_right": Case(dict(T=600), {"local_window_size": (100, None)}),
    "window_traced": Case(dict(T=600), {"local_window_size": ints(200, 3)}),
    "window_and_causal": Case(dict(T=700, H=128), CAUSAL | {"local_window_size": 300}),
    "window_and_offset_at_int32s_end": Case(
        dict(B=2, T=40),
        {"local_window_size": (INT32_MAX, INT32_MAX), "query_offset": ints(2**30, -(2**30))},
    ),
    "sees_nothing": Case(dict(T=200), CAUSAL | {"query_offset": -200}),
    "key_lengths": Case(dict(B=2, T=128, N=4, H=16), lengths(keys=(24, 125))),
    "query_lengths": Case(dict(B=2, T=300, H=64), lengths(queries=(7, 290))),
    "static_lengths": Case(dict(T=300), {"query_seq_lengths": 200, "key_value_seq_lengths": 140}),
    **{
        f"ragged_lengths_{H}": Case(
            dict(B=4, T=290, S=270, N=2, K=1, H=H),
            CAUSAL | lengths(queries=(290, 0, 131, 64), keys=(100, 270, 0, 128)),
        )
        for H in (64, 128, 256)
    },
    "ragged_lengths_mixed_heads": Case(
        dict(B=2, T=150, N=1, H=192, Hv=128), lengths(queries=(70, 150), keys=(149, 3))
    ),
    "window_past_the_keys": Case(
        dict(T=8, N=1, H=16), CAUSAL | {"local_window_size": (1, 0)} | lengths(keys=(4,))
    ),
    "scale": Case(dict(T=200), CAUSAL | {"scale": 0.7}),
    "scale_negative": Case(dict(T=200), CAUSAL | {"scale": -0.3}),
    "scale_zero": Case(dict(T=200), CAUSAL | {"scale": 0.0}),
    "scale_traced": Case(dict(T=200), CAUSAL | {"scale": np.array(-0.3, np.float32)}),
    **{
        f"logits_of_ten_thousand_{H}": Case(dict(T=300, H=H, spread=50), CAUSAL)
        for H in (64, 128, 256)
    },
    "logits_of_300_million": Case(dict(B=2, T=300, H=128, spread=1e4), lengths(keys=(300, 170))),
}

DOCUMENTS = runs((5, 300, 2, 1, 9, 290, -1, 109), (0, 130, -1, 40, 7, 530))
SCATTERED = np.random.default_rng(0).integers(-1, 4, (2, 300), np.int32)
WITH_GAPS = chance(0.6, 4, 5, 5) & (np.arange(5) != 1) & (np.arange(5) != 3)[:, None]

CASES |= {
    **{
        f"ragged_documents_{H}": Case(
            dict(B=2, T=700, K=1, H=H), CAUSAL | {"segment_ids": DOCUMENTS}
        )
        for H in (64, 128, 256)
    },
    "ragged_documents_long_64": Case(
        dict(T=2101, N=1, H=64), {"segment_ids": runs((0, 900, 1, 1100, 0, 90, -3, 11))}
    ),
    "documents_that_return": Case(
        dict(T=1536, N=1), {"segment_ids": runs((0, 512, 1, 512, 0, 512))[0]}
    ),
    "ragged_scattered_ids": Case(dict(B=2, T=300, H=128), {"segment_ids": SCATTERED}),
    "ids_of_keys": Case(
        dict(B=2, T=300, S=700), {"segment_ids": (SCATTERED * 7, DOCUMENTS), "query_offset": 9}
    ),
    "ids_in_one_bucket": Case(  # For 200 tokens, the table has 401 buckets.
        dict(T=200), {"segment_ids": (runs((0, 70, 401, 70, 802, 60)), runs((802, 90, 0, 110)))}
    ),
    "ids_past_int32": Case(
        dict(T=200), {"segment_ids": runs((1, 70, 2, 60, 3, 70)).astype(np.uint32) + 2**31}
    ),
    "all_padding": Case(dict(T=140), {"segment_ids": runs((-1, 140))}),
    "prefix_language_model": Case(dict(B=2, T=600), {"mask": causal() | prefix(ints(290, 0))}),
    "ragged_window_and_first_keys": Case(
        dict(T=1201, N=1, H=128), CAUSAL | {"mask": window(300, None) | prefix(4)}
    ),
    "images_in_text": Case(
        dict(T=600), {"mask": causal() | segments(runs((-1, 100, 0, 300, -1, 50, 1, 150)))}
    ),
    "ragged_blocks_by_head": Case(
        dict(B=2, T=601, N=4, K=2, H=128), {"mask": blocks(WITH_GAPS, 128)}
    ),
    "blocks_and_causal": Case(dict(T=512, H=64), CAUSAL | {"mask": blocks(chance(0.7, 4, 4), 128)}),
    "blocks_or_window": Case(dict(T=512), {"mask": blocks(chance(0.3, 4, 4), 128) | window(9, 9)}),
    "blocks_by_row": Case(
        dict(B=3, T=250, K=1, H=256), {"mask": blocks(chance(0.5, 3, 1, 4, 4).astype(int), 64)}
    ),
    "ragged_blocks_16_by_256": Case(
        dict(B=2, T=300, S=600, H=64), {"mask": blocks(chance(0.5, 2, 2, 19, 3), (16, 256))}
    ),
    "ragged_blocks_of_384": Case(
        dict(T=2200, S=1000, N=1, H=64),
        {"mask": blocks(chance(0.5, 6, 3), 384)} | lengths(keys=[900]),
    ),
    **{
        f"ragged_blocks_{h}_by_{w}": Case(
            dict(T=211, S=299), {"mask": blocks(chance(0.4, -(-211 // h), -(-299 // w)), (h, w))}
        )
        for h, w in [(1, 1), (2, 4), (7, 100), (24, 2), (1000, 33)]
    },
    "ragged_blocks_by_key_head": Case(
        dict(B=2, T=300, N=4, K=2, H=64), CAUSAL | {"mask": blocks(chance(0.6, 2, 5, 5), 64)}
    ),
    "ragged_selected_by_key_head": Case(
        dict(B=2, T=300, N=4, K=2, H=64),
        CAUSAL | {"mask": selected(random_indices(5, 2, 2, 300, 3), (1, 64))},
    ),
    "ragged_selected_keys": Case(
        dict(T=150, S=333, N=4, K=2),
        {"mask": selected(random_indices(333, 150, 40), 1) & blocks(chance(0.8, 2, 3, 6), 64)},
    ),
    "blocks_none": Case(dict(T=256), {"mask": blocks(np.zeros((2, 2), bool), 128)}),
    **{
        f"ragged_booleans_{'x'.join(map(str, shape))}": Case(
            dict(B=2, T=290, S=270, N=4, K=2), {"mask": bare(chance(0.5, *shape))}
        )
        for shape in [
            (290, 270),
            (2, 4, 290, 270),
            (2, 1, 1, 270),
            (4, 1, 270),
            (290, 1),
            (2, 4, 1, 1),
        ]
    },
    "key_mask": Case(dict(B=4, T=32, N=4, H=16), {"mask": bare(chance(0.7, 4, 1, 1, 32))}),
    "booleans_with_empty_tiles": Case(
        dict(T=700, H=128), {"mask": bare(np.triu(np.tri(700, k=300, dtype=bool), -290))}
    ),
    "neighborhood_of_one_axis": Case(dict(T=300, N=1), {"mask": neighborhood(300, 40)}),
    "ragged_neighborhood_with_offsets": Case(
        dict(B=2, T=140, S=330, N=1, H=64),
        CAUSAL
        | {"mask": neighborhood((5, 6, 11), (2, 3, 4), (2, 1, 2)), "query_offset": ints(-9, 200)}
        | lengths(keys=(330, 270)),
    ),
    "ragged_inverse": Case(
        dict(B=2, T=700, K=1, H=64),
        {
            "mask": ~(segments(DOCUMENTS) & window(200, 50))
            & ~(causal() & blocks(WITH_GAPS[0], 140))
        },
    ),
    "inverse_with_idle_tokens": Case(
        dict(B=2, T=300), {"mask": ~causal()} | lengths(keys=(300, 99))
    ),
    "function_of_positions": Case(
        dict(B=2, T=300),
        {
            "mask": function(lambda b, n, i, j: ((i - j) % 3 == 0) & (j <= i)),
            "query_offset": ints(-20, 100),
        },
    ),
    "ragged_function_of_everything": Case(
        dict(B=2, T=300, N=4, K=2, H=128),
        {
            "mask": function(
                lambda b, n, i, j, ids, reach: (ids[b, i] == ids[b, j]) | (abs(i - j) < reach[n]),
                SCATTERED,
                ints(0, 5, 140, 300),
            )
        },
    ),
    **{
        f"ragged_every_mask_{H}": Case(
            dict(B=2, T=700, K=1, H=H),
            {
                "mask": (causal() & blocks(chance(0.6, 2, 15, 7), (48, 100)))
                | (window(20, 140) & array(chance(0.8, 2, 1, 1, 700)))
                | (prefix(200) & function(lambda b, n, i, j: (i + j + n) % 5 == b)),
                "segment_ids": np.minimum(DOCUMENTS, 5),
            }
            | lengths(queries=(700, 650)),
        )
        for H in (64, 128, 256)
    },
}


def decoding(T, *keys):
    """The last T tokens of caches with these lengths."""
    return CAUSAL | {"query_offset": ints(*keys) - T} | lengths(keys=keys)


#: Few queries, which the GPU packs by heads, and few long rows of tiles, which it splits.
CASES |= {
    "ragged_decode_unequal_rows": Case(
        dict(B=5, T=1, S=2100, N=8, K=2, H=64), decoding(1, 1, 2100, 0, 129, 1000)
    ),
    "ragged_decode_128_rows": Case(dict(B=2, T=7, S=600, N=18, K=1, H=128), decoding(7, 600, 5)),
    "ragged_decode_several_packs": Case(
        dict(T=50, S=500, N=6, K=1, H=72, Hv=40), decoding(50, 450) | lengths(queries=[31])
    ),
    "ragged_decode_256": Case(dict(B=2, T=3, S=900, N=4, K=1, H=256), decoding(3, 700, 64)),
    "ragged_decode_many_splits": Case(dict(T=2, S=9001, N=3, K=1, H=32), {}),
    "ragged_decode_every_mask": Case(
        dict(B=2, T=5, S=700, N=4, K=2, H=64),
        decoding(5, 700, 650)
        | {
            "mask": (window(200, 0) & array(chance(0.8, 2, 1, 5, 700)))
            | blocks(chance(0.4, 2, 1, 3, 7), (2, 100))
            | function(lambda b, n, i, j: (i + j) % 7 == b),
            "segment_ids": (ints([1, 1, 5, 2, -1], [7, 0, 7, 7, 7]), DOCUMENTS),
        },
    ),
    "decode_mask_by_head": Case(dict(T=2, S=600, N=4, K=2), {"mask": bare(chance(0.5, 4, 1, 600))}),
    "ragged_few_queries": Case(dict(T=150, S=4200, N=1, H=64), CAUSAL | {"query_offset": 4000}),
    "ragged_few_queries_by_length": Case(
        dict(B=2, T=130, S=3000, N=1, H=128), lengths(keys=(2900, 10))
    ),
    "ragged_decode_many_rows": Case(
        dict(B=40, T=1, S=700, N=8, K=4, H=32), decoding(1, *range(700, 0, -35), *[300] * 20)
    ),
    "ragged_few_keys_256": Case(dict(T=2100, S=40, N=1, H=256), {}),
    "ragged_few_keys": Case(dict(B=2, T=2100, S=77, N=2, H=64), {}),
    "ragged_few_keys_by_length": Case(
        dict(B=2, T=2100, S=77, N=2, K=1, H=80), lengths(queries=(2100, 300), keys=(5, 77))
    ),
}


@st.composite
def calls(draw_from, most_queries=600, most_keys=600):
    def some(low, high):
        return draw_from(st.integers(low, high))

    def per_row(low, high):
        return ints(*(some(low, high) for _ in range(B)))

    B, T, S, K = some(1, 3), some(1, most_queries), some(1, most_keys), some(1, 2)
    H, Hv = (draw_from(st.sampled_from([8, 40, 64, 128, 200])) for _ in range(2))
    options = {
        "is_causal": True,
        "local_window_size": (some(0, 400), some(0, 400)),
        "query_offset": per_row(-most_queries // 2, most_keys),
        "query_seq_lengths": per_row(0, T),
        "key_value_seq_lengths": per_row(0, S),
    }
    options = {name: value for name, value in options.items() if draw_from(st.booleans())}
    return dict(B=B, T=T, S=S, N=K * some(1, 3), K=K, H=H, Hv=Hv), options


#: The dtype and precision of each kind of product.
KINDS = {
    "16 bits": (jnp.bfloat16, None),
    "tf32": (jnp.float32, "default"),
    "exact": (jnp.float32, "highest"),
}
