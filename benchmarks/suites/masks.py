"""Masks, beside the peers that take them, and the ways to say one mask to jflash."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from benchmarks import ours
from benchmarks.attention import Attention, Layout, Shape
from benchmarks.case import Case, Contender
from benchmarks.suites.common import attention_case
from jflash import masks

_T = 16384
_ROW = Shape.of(B=1, T=_T, N=16, H=128)
_PEERS = ("FlashAttention-4", "cuDNN front end", "FlexAttention")
_LAYERS = 8


def _random_tiles(share: float) -> Layout:
    chosen = np.random.default_rng(0).random((128, 128)) < share
    return Layout(chosen | np.eye(128, dtype=bool), 128)


def _in_a_row(lengths: list[int]) -> np.ndarray:
    """Ids of documents of these lengths, and of one more that fills the row."""
    return np.searchsorted(np.cumsum(lengths), np.arange(_T), "right").astype(np.int32)[None]


def _packed_rows(B: int, T: int) -> np.ndarray:
    """Ids of 12 documents of random lengths in each row, and a padded tail of 200 tokens."""
    cuts = np.sort(np.random.default_rng(0).integers(0, T - 200, (B, 1, 11)))
    ids = (np.arange(T)[:, None] >= cuts).sum(-1, dtype=np.int32)
    return np.where(np.arange(T) < T - 200, ids, -1)


def mask_set() -> dict[str, Attention]:
    """The five masks that the headline figures are about."""
    row = Attention(_ROW, layers=_LAYERS)
    return {
        "causal": dataclasses.replace(row, causal=True),
        "causal window of 1,024": dataclasses.replace(row, window=(1023, 0)),
        "causal documents of 1,000": dataclasses.replace(
            row, causal=True, documents=_in_a_row([1000] * 16)
        ),
        "random tiles, 25%": dataclasses.replace(row, layout=_random_tiles(0.25)),
        "random tiles, 10%": dataclasses.replace(row, layout=_random_tiles(0.1)),
    }


def _other_masks() -> dict[str, Attention]:
    llama = Shape.of(B=2, T=8192, N=32, K=8, H=128)
    scattered = np.random.default_rng(0).integers(0, 4, (4, 4096), np.int32)
    return {
        "packed Llama-3 rows": Attention(
            llama, causal=True, documents=_packed_rows(2, 8192), layers=_LAYERS
        ),
        "one long document, last": Attention(
            _ROW, causal=True, documents=_in_a_row([250] * 40), layers=_LAYERS
        ),
        "window and 64 global tokens": Attention(
            _ROW, window=(512, 512), global_tokens=64, layers=_LAYERS
        ),
        "scattered ids": Attention(
            Shape.of(B=4, T=4096, N=16, H=128), documents=scattered, layers=_LAYERS
        ),
    }


def _as_blocks(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    return jflash.attention(query, key, value, mask=masks.Blocks(data, 128) & masks.Causal())


def _as_segment(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    return jflash.attention(query, key, value, is_causal=True, segment_ids=data)


def _as_varlen(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    offsets = jnp.searchsorted(data[0], jnp.arange(18), method="compare_all")
    return jflash.attention_varlen(query[0], key[0], value[0], offsets, is_causal=True)[None]


def _as_function(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    mask = masks.FromFunction(lambda b, n, i, j: (data[b, i] == data[b, j]) & (j <= i))
    return jflash.attention(query, key, value, mask=mask)


def _as_booleans(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
    return jflash.attention(query, key, value, mask=jnp.tril(data == data.T))


def _other_ways(attention: Attention) -> dict[str, Contender]:
    if attention.documents is not None:
        return {
            "`attention_varlen`": ours.variant(attention, _as_varlen, attention.documents),
            "`FromFunction`": ours.variant(attention, _as_function, attention.documents),
            "a boolean array": ours.variant(attention, _as_booleans, attention.documents),
        }
    if attention.causal:
        return {
            "`Blocks & Causal`": ours.variant(attention, _as_blocks, np.ones((128, 128), bool)),
            "one segment": ours.variant(attention, _as_segment, np.zeros((1, _T), np.int32)),
        }
    return {}


def _video_layout() -> Layout:
    """Sliding tiles over 5 x 6 x 10 blocks of 384 tokens, then a block of text that is global.

    The heads take three windows in turn. A window shifts at the edges to keep its size.
    """
    grid = (5, 6, 10)
    places = np.indices(grid).reshape(3, -1).T
    blocks = np.ones((24, 301, 301), bool)
    for head, half in enumerate(np.array([(1, 1, 1), (0, 1, 3), (2, 1, 0)])):
        centres = places.clip(half, np.array(grid) - 1 - half)
        blocks[head::3, :300, :300] = (abs(centres[:, None] - places) <= half).all(-1)
    return Layout(blocks, 384)


def _video() -> Case:
    layout = _video_layout()
    shape = Shape.of(B=1, T=115_456, N=24, H=128)
    attention = Attention(shape, layout=layout, lengths=np.array([115_200 + 100], np.int32))
    unmasked = ours.contender(attention.but(layout=None, lengths=None), role="baseline")
    density = layout.blocks.mean()
    options = f"{density:.2%} of the blocks, or one in {1 / density:.1f}"
    case = attention_case("video", attention, (), {"no mask": unmasked}, options=options)
    return dataclasses.replace(case, group="video", most_rounds=3)


def _scanned(attentions: dict[str, Attention]) -> dict[str, Attention]:
    """Most models scan their layers, and then each makes the schedule anew."""
    return {name: dataclasses.replace(x, is_scanned=True) for name, x in attentions.items()}


def _unrolled(attention: Attention) -> dict[str, Contender]:
    return {"unrolled layers": ours.contender(attention.but(is_scanned=False), role="variant")}


def cases() -> list[Case]:
    five = [
        attention_case(name, each, _PEERS, _other_ways(each) | _unrolled(each), group="set")
        for name, each in _scanned(mask_set()).items()
    ]
    more = [
        attention_case(name, each, _PEERS, group="more")
        for name, each in _scanned(_other_masks()).items()
    ]
    return [*five, *more, _video()]
