"""Chunks of prompts and decoding sequences in one batch, from shuffled pages."""

import numpy as np

from benchmarks import ours_paged
from benchmarks.case import Case
from benchmarks.paged import Paged
from benchmarks.suites.common import random_lengths
from benchmarks.suites.serving import PAGES, paged_case

_PEERS = (
    *("FlashInfer BatchAttention", "FlashInfer prefill", "FlashInfer prefill + decode"),
    "FlashAttention-4",
)


def mixed_case(
    name: str, chunks: list[tuple[int, int]], decoded: np.ndarray, page: int, **heads: int
) -> Case:
    """`chunks` holds each one's queries and keys, and `decoded` the other sequences' keys."""
    queries, lengths = np.array([*chunks, *((1, keys) for keys in decoded)], np.int32).T.copy()
    paged = Paged(queries, lengths, page, layers=16, **heads)  # type: ignore[arg-type]
    variants = {"batch invariant": ours_paged.contender(paged, batch_invariant=True)}
    return paged_case(name, paged, _PEERS, variants)


def cases() -> list[Case]:
    mixes = {
        "2 x 1,024 of 8k + 62 x 8k": ([(1024, 2**13)] * 2, np.full(62, 2**13)),
        "512 of 4k + 127 x 1k to 4k": ([(512, 2**12)], random_lengths(127, 2**12)),
        "2,048 of 32k + 15 x 8k to 32k": ([(2048, 2**15)], random_lengths(15, 2**15)),
        "4 x 500 of 500 + 60 x 2k to 8k": ([(500, 500)] * 4, random_lengths(60, 2**13)),
    }
    return [mixed_case(name, *mix, page) for name, mix in mixes.items() for page in PAGES]
