"""A few queries against long caches of unequal lengths, with 8 key heads of 128."""

import numpy as np

from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites import card
from benchmarks.suites.common import HOPPER_PEERS, attention_case, random_lengths


def _case(T: int, N: int, S: int, lengths: np.ndarray, note: str = "") -> Case:
    """Eight layers, unless one takes milliseconds."""
    B = len(lengths)
    attention = Attention(
        Shape.of(B, T, N, 128, S=S, K=8),
        cache_lengths=lengths.astype(np.int32),
        layers=1 if lengths.sum() > 2**20 else 8,
    )
    name = f"{T} x {N}/8, batch {B}, {S // 1024}k{note}"
    others = {}
    if attention.layers > 1:
        # Layers share their schedule, so one alone shows what making it costs.
        others["one call"] = ours.contender(attention.but(layers=1), role="variant")
    return attention_case(name, attention, HOPPER_PEERS, others)


def cases() -> list[Case]:
    grid = [
        _case(T, N, S, random_lengths(B, S))
        for B in (1, 64)
        for S in (2**13, 2**17)
        for T, N in ((1, 32), (4, 32), (8, 64))
    ]
    return [
        *grid,
        _case(1, 32, 2**17, random_lengths(64, 2**13), ", 8k used"),
        _case(1, 32, 2**17, np.array([1000] * 15 + [2**17]), ", one long"),
        _case(1, 32, 2**16, np.array([2**16]), ", full"),
        card.MATMUL,
        card.COPY,
    ]
