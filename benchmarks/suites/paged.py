"""Decoding from shuffled pages in bf16, with 32/8 heads of 128 unless a case says otherwise."""

from benchmarks import ours_paged
from benchmarks.case import Case
from benchmarks.paged import Paged
from benchmarks.suites import card
from benchmarks.suites.common import random_lengths
from benchmarks.suites.serving import PAGES, decoding, paged_case

_PEERS = (
    *("FlashInfer decode", "FlashInfer XQA", "FlashInfer prefill", "FlashInfer BatchAttention"),
    "FlashAttention-4",
)
#: A cache of so many tokens has 8 GiB.
_MOST_TOKENS = 2**21


def decoding_case(name: str, paged: Paged) -> Case:
    variants = {
        "Triton": ours_paged.contender(paged, implementation="triton"),
        "batch invariant": ours_paged.contender(paged, batch_invariant=True),
    }
    if paged.layers > 1:
        variants["one call"] = ours_paged.contender(paged, is_alone=True)
    return paged_case(name, paged, _PEERS, variants)


def cases() -> list[Case]:
    grid = {
        f"{B} x {S // 1024}k": [S] * B
        for B in (1, 4, 16, 64, 256)
        for S in (2**10, 2**13, 2**15, 2**17)
        if B * S <= _MOST_TOKENS
    }
    others = {
        "64 x 2k to 8k": decoding(random_lengths(64, 2**13), 16),
        "16 x 8k to 32k": decoding(random_lengths(16, 2**15), 64),
        "15 x 1,000 and 1 x 128k": decoding([1000] * 15 + [2**17], 16),
        "2 x 128k, 28/4 x 128": decoding([2**17] * 2, 16, N=28, K=4),
        "64 x 8k, 32/8 x 64": decoding([2**13] * 64, 16, H=64),
    }
    return [
        *(decoding_case(name, decoding(x, page)) for name, x in grid.items() for page in PAGES),
        *(decoding_case(name, paged) for name, paged in others.items()),
        card.COPY,
    ]
