"""Whole prompts from shuffled pages, beside `attention` on the same tokens without pages."""

import numpy as np

from benchmarks import ours_paged
from benchmarks.case import Case
from benchmarks.paged import Paged
from benchmarks.suites.serving import PAGES, paged_case

_PEERS = ("FlashInfer prefill", "FlashAttention-4")


def prefill_case(B: int, T: int, page: int, **heads: int) -> Case:
    lengths = np.full(B, T, np.int32)
    paged = Paged(lengths, lengths, page, layers=16 if T < 2**13 else 4, **heads)  # type: ignore[arg-type]
    variants = {
        "batch invariant": ours_paged.contender(paged, batch_invariant=True),
        "unpaged": ours_paged.unpaged(paged),
        "unpaged, batch invariant": ours_paged.unpaged(paged, batch_invariant=True),
    }
    gathered = 2 * paged.copies * paged.cache_bytes
    return paged_case(f"{B} x {T // 1024}k", paged, _PEERS, variants, more_bytes=gathered)


def cases() -> list[Case]:
    return [
        prefill_case(B, T, page) for B, T in ((8, 2**10), (2, 2**12), (1, 2**14)) for page in PAGES
    ]
