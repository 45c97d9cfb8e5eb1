"""The dense grid: 16,384 tokens in a batch, and 2,048 elements in a token."""

from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites import card
from benchmarks.suites.common import HOPPER_PEERS, attention_case


def grid() -> dict[str, Attention]:
    return {
        f"{H}, {T // 1024}k" + ", causal" * causal: Attention(
            Shape.of(16384 // T, T, 2048 // H, H), causal=causal
        )
        for H in (64, 128, 256)
        for T in (1024, 4096, 16384)
        for causal in (False, True)
    }


def cases() -> list[Case]:
    # FlexAttention is the bar for masks, and the grid shows what it pays for taking any.
    peers = (*HOPPER_PEERS, "FlexAttention")
    both_ways = [attention_case(name, each, peers) for name, each in grid().items()]
    backward = [
        attention_case(f"{name}, backward", x, peers[:1], group="backward", passes=("backward",))
        for name, x in grid().items()
        if x.shape.H == 128
    ]
    return [*both_ways, *backward, card.MATMUL]
