"""MLA's absorbed form: decoding from one latent head of 576, whose first 512 columns are values."""

import dataclasses

import numpy as np

from benchmarks import ours_paged
from benchmarks.case import GIB, Case
from benchmarks.paged import Paged
from benchmarks.suites import card
from benchmarks.suites.serving import paged_case


def latent(T: int, N: int, B: int, S: int, page: int = 64) -> Paged:
    """B sequences of S keys, each with T queries of N heads."""
    queries = np.full(B, T, np.int32)
    lengths = np.full(B, S, np.int32)
    # The scale is that of the expanded form, whose heads have size 192.
    return Paged(
        queries, lengths, page, N, K=1, H=576, layers=8, value_size=512, softmax_scale=192**-0.5
    )


def in_fp8(paged: Paged) -> Paged:
    return dataclasses.replace(paged, storage="float8_e4m3fn", is_quantised=True)


def mla_case(paged: Paged) -> Case:
    name = f"{paged.queries[0]} x {paged.N}, {len(paged.lengths)} x {paged.lengths[0] // 1024}k"
    variants = {
        "Triton": ours_paged.contender(paged, implementation="triton"),
        # One layer is long enough to hide the host, and XLA would compile each of them anew.
        "XLA": ours_paged.contender(paged, implementation="xla", is_alone=True),
    }
    case = paged_case(name + ", fp8" * paged.has_scales, paged, ["FlashInfer MLA"], variants)
    # The XLA back end gathers keys into temporary memory. The report needs no device times.
    return dataclasses.replace(case, scratch=8 * GIB, is_profiled=False)


def cases() -> list[Case]:
    caches = (128, 2**12), (64, 2**13), (16, 2**15)
    grid = [latent(T, N, B, S) for T, N in [(1, 128), (2, 128), (1, 16)] for B, S in caches]
    others = [
        latent(1, 128, 16, 2**11),
        latent(1, 128, 64, 2**13, page=16),
        in_fp8(latent(1, 128, 64, 2**13)),
        in_fp8(latent(1, 16, 64, 2**13)),
    ]
    return [*map(mla_case, grid + others), card.COPY]
