"""Decoding from pages in e4m3 with one scale, beside the same numbers stored in other ways."""

import dataclasses

from benchmarks import ours_paged
from benchmarks.case import Case
from benchmarks.paged import Paged
from benchmarks.suites import card
from benchmarks.suites.serving import PAGES, decoding, paged_case

_PEERS = ("FlashInfer decode", "FlashInfer XQA", "FlashInfer BatchAttention")
#: XQA's kernel for fp8 rounds the queries and the weights to fp8 too.
_XQA_TOLERANCE = 0.1


def fp8_case(name: str, step: Paged) -> Case:
    paged = dataclasses.replace(step, storage="float8_e4m3fn", is_quantised=True)
    others = {
        "bf16": dataclasses.replace(paged, storage="bfloat16"),
        "token scales": dataclasses.replace(paged, has_token_scales=True),
        "int8": dataclasses.replace(paged, storage="int8"),
    }
    variants = {way: ours_paged.contender(other) for way, other in others.items()}
    more_bytes = sum(other.copies * other.cache_bytes for other in others.values())
    case = paged_case(name, paged, _PEERS, variants, more_bytes=more_bytes)
    xqa = case.contenders["FlashInfer XQA"]._replace(tolerance=_XQA_TOLERANCE)
    return dataclasses.replace(case, contenders={**case.contenders, "FlashInfer XQA": xqa})


def cases() -> list[Case]:
    cells = (1, 2**17), (16, 2**13), (64, 2**13), (256, 2**10)
    grid = [
        fp8_case(f"{B} x {S // 1024}k", decoding([S] * B, page)) for B, S in cells for page in PAGES
    ]
    return [*grid, card.COPY]
