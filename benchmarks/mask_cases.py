"""The masks that `benchmarks.masks` times."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from jflash import masks

T = 16384
#: The way that leaves the mask out, for comparison. Its results are not the mask's.
UNMASKED = "no mask"


class Shape(NamedTuple):
    B: int = 1
    T: int = T
    N: int = 16
    K: int = 16
    H: int = 128


@dataclasses.dataclass(frozen=True)
class Case:
    """One mask.

    Attributes:
      sees: `(b, n, i, j, data)`, for arrays of JAX or of torch.
      ways: Ways to say it to jflash, as functions of `(query, key, value, data)`.
      data: Makes the array that defines it, which jflash gets traced.
      layers: How many layers share the mask in one timed call.
    """

    sees: Callable[..., Any]
    ways: dict[str, Callable[..., jax.Array]]
    data: Callable[[], np.ndarray] = lambda: np.zeros(1, np.int32)
    shape: Shape = Shape()  # noqa: RUF009
    layers: int = 8


def _with(options: Callable[[Any], dict[str, Any]]) -> Callable[..., jax.Array]:
    def way(query: Any, key: Any, value: Any, data: Any, **more: Any) -> jax.Array:
        return jflash.attention(query, key, value, **options(data), **more)

    return way


def _with_mask(mask: Callable[[Any], Any]) -> Callable[..., jax.Array]:
    return _with(lambda data: {"mask": mask(data)})


def _same_document(b: Any, n: Any, i: Any, j: Any, ids: Any) -> Any:
    return (ids[b, i] == ids[b, j]) & (ids[b, i] >= 0) & (j <= i)


def _as_varlen(query: jax.Array, key: jax.Array, value: jax.Array, ids: jax.Array) -> jax.Array:
    boundaries = jnp.searchsorted(ids[0], jnp.arange(18), method="compare_all")
    return jflash.attention_varlen(query[0], key[0], value[0], boundaries, is_causal=True)[None]


_AS_SEGMENTS = _with(lambda ids: {"is_causal": True, "segment_ids": ids})


def _random_tiles(share: float) -> Case:
    def layout() -> np.ndarray:
        return (np.random.default_rng(0).random((128, 128)) < share) | np.eye(128, dtype=bool)

    return Case(
        lambda b, n, i, j, layout: layout[i // 128, j // 128],
        {"jflash": _with_mask(lambda layout: masks.Blocks(layout, 128))},
        layout,
    )


def packed_rows(B: int, length: int, seed: int = 0) -> np.ndarray:
    """Ids of 12 documents of random lengths in each row, and a padded tail of 200 tokens."""
    cuts = np.sort(np.random.default_rng(seed).integers(0, length - 200, (B, 1, 11)))
    ids = (np.arange(length)[:, None] >= cuts).sum(-1, dtype=np.int32)
    return np.where(np.arange(length) < length - 200, ids, -1)


def video_layout() -> np.ndarray:
    """Sliding tiles over 5 x 6 x 10 blocks of 384 tokens, then a block of text that is global.

    The heads take three windows in turn. A window shifts at the edges to keep its size.
    """
    grid = (5, 6, 10)
    places = np.indices(grid).reshape(3, -1).T
    layout = np.ones((24, 301, 301), bool)
    for head in range(24):
        half = np.array([(1, 1, 1), (0, 1, 3), (2, 1, 0)][head % 3])
        centres = places.clip(half, np.array(grid) - 1 - half)
        layout[head, :300, :300] = (abs(centres[:, None] - places) <= half).all(-1)
    return layout


#: The video's tokens that are not padding.
_VIDEO_TOKENS = 115_200 + 100


def _video(layout: jax.Array) -> dict[str, Any]:
    lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), _VIDEO_TOKENS)
    return {"mask": masks.Blocks(layout, 384), **lengths}


def _documents_as_function(ids: jax.Array) -> Any:
    return masks.FromFunction(lambda b, n, i, j: _same_document(b, n, i, j, ids))


MASK_SET = {
    "causal": Case(
        lambda b, n, i, j, _: j <= i,
        {
            "jflash": _with(lambda _: {"is_causal": True}),
            "Blocks & Causal": _with_mask(
                lambda zeros: masks.Blocks(zeros.reshape(128, 128) == 0, 128) & masks.Causal()
            ),
            "one segment": _AS_SEGMENTS,
        },
        lambda: np.zeros((1, T), np.int32),
    ),
    "causal window of 1,024": Case(
        lambda b, n, i, j, _: (j <= i) & (i - j < 1024),
        {"jflash": _with(lambda _: {"local_window_size": (1023, 0)})},
    ),
    "causal documents of 1,000": Case(
        _same_document,
        {
            "jflash": _AS_SEGMENTS,
            "attention_varlen": _as_varlen,
            "FromFunction": _with_mask(_documents_as_function),
            "boolean array": _with_mask(lambda ids: jnp.tril(ids == ids.T)),
        },
        lambda: np.arange(T, dtype=np.int32)[None] // 1000,
    ),
    "random tiles, 25%": _random_tiles(0.25),
    "random tiles, 10%": _random_tiles(0.1),
}

OTHERS = {
    "packed Llama-3 rows": Case(
        _same_document,
        {"jflash": _AS_SEGMENTS},
        lambda: packed_rows(2, 8192),
        Shape(B=2, T=8192, N=32, K=8),
    ),
    "one long document, last": Case(
        _same_document,
        {"jflash": _AS_SEGMENTS},
        lambda: np.minimum(np.arange(T, dtype=np.int32)[None] // 250, 40),
    ),
    "window and 64 global tokens": Case(
        lambda b, n, i, j, _: (abs(i - j) <= 512) | (i < 64) | (j < 64),
        {
            "jflash": _with_mask(
                lambda is_global: masks.Window(512, 512) | is_global | is_global[:, None]
            )
        },
        lambda: np.arange(T) < 64,
    ),
    "scattered ids": Case(
        lambda b, n, i, j, ids: ids[b, i] == ids[b, j],
        {"jflash": _with(lambda ids: {"segment_ids": ids})},
        lambda: np.random.default_rng(0).integers(0, 4, (4, 4096), np.int32),
        Shape(B=4, T=4096),
    ),
}

VIDEO = Case(
    lambda b, n, i, j, layout: (
        layout[n, i // 384, j // 384] & (i < _VIDEO_TOKENS) & (j < _VIDEO_TOKENS)
    ),
    {"jflash": _with(_video), UNMASKED: _with(lambda _: {})},
    video_layout,
    Shape(T=115_456, N=24, K=24),
    layers=1,
)

CASES = MASK_SET | OTHERS | {"video": VIDEO}
