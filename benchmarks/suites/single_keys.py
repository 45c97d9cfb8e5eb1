"""DeepSeek's sparse attention: 2,048 keys of a latent for each query, which 128 heads share."""

import dataclasses

from benchmarks import ours_paged
from benchmarks.attention import Attention, Shape
from benchmarks.case import GIB, Case
from benchmarks.paged import Paged
from benchmarks.selection import Selection
from benchmarks.suites import card, mla
from benchmarks.suites.common import attention_case
from benchmarks.suites.serving import paged_case

_COUNT = 2048


def training_case(shape: Shape, count: int) -> Case:
    attention = Attention(shape, selection=Selection(count, height=1, width=1), is_latent=True)
    case = attention_case(str(shape), attention, passes=("forward", "backward"))
    return dataclasses.replace(case, most_rounds=5)


def decoding_case(dense: Paged, count: int) -> Case:
    paged = dataclasses.replace(dense, selected_keys=count)
    name = f"{len(paged.lengths)} x {paged.lengths[0] // 1024}k"
    all_keys = ours_paged.contender(paged, "baseline", sees_all=True)
    case = paged_case(name, paged, (), {"all keys": all_keys})
    return dataclasses.replace(case, group="decoding", is_profiled=False, scratch=4 * GIB)


def cases() -> list[Case]:
    shape = Shape.of(B=1, T=4096, S=32768, N=128, K=1, H=576, Hv=512)
    steps = [decoding_case(mla.latent(1, 128, 64, S), _COUNT) for S in (2**13, 2**15, 2**17)]
    return [training_case(shape, _COUNT), *steps, card.MATMUL]
