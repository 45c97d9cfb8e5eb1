"""Biases that depend on the distance alone, written as a `score_mod`."""

import numpy as np

from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites import terms
from benchmarks.suites.common import attention_case


def t5_case(name: str, shape: Shape, implementation: str, is_learned: bool) -> Case:
    table = np.random.default_rng(0).standard_normal((shape.N, 32), np.float32)
    attention = Attention(shape, bucket_biases=table, learned_buckets=is_learned)
    plain = attention.but(bucket_biases=None, learned_buckets=False)
    others = {"without the term": ours.contender(plain, implementation, "baseline")}
    return attention_case(name, attention, (), others, implementation=implementation)


def _alibi_on_triton() -> Case:
    attention = Attention(Shape.of(B=1, T=16384, N=16, H=128), causal=True, slopes=terms.SLOPES)
    others = {
        "jflash": terms.alibi_as_score_mod(attention, "triton"),
        "`alibi_slopes`": ours.contender(attention, "triton", "variant"),
    }
    return attention_case("ALiBi, Triton", attention, ["FlexAttention"], others, group="alibi")


def cases() -> list[Case]:
    shape = Shape.of(B=1, T=8192, N=16, H=64)
    t5 = [
        t5_case(f"{name}, {implementation.title()}", shape, implementation, is_learned)
        for implementation in ("hopper", "triton")
        for name, is_learned in (("fixed table", False), ("learned table", True))
    ]
    return [*t5, _alibi_on_triton()]
