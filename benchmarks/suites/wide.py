"""Head size 512, with 16/4 heads and 16,384 tokens in a batch."""

from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites import card
from benchmarks.suites.common import attention_case


def wide_case(name: str, attention: Attention) -> Case:
    variants = {
        "Triton": ours.contender(attention, "triton", "variant"),
        "XLA": ours.contender(attention, "xla", "variant"),
    }
    return attention_case(name, attention, ["cuDNN front end", "FFPA"], variants)


def cases() -> list[Case]:
    grid = [
        wide_case(
            f"{T // 1024}k" + ", causal" * causal,
            Attention(Shape.of(B=16384 // T, T=T, N=16, K=4, H=512), causal=causal),
        )
        for T in (4096, 8192, 16384)
        for causal in (False, True)
    ]
    return [*grid, card.MATMUL]
