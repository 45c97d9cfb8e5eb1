"""The dense grid."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import contenders, harness


class Cell(NamedTuple):
    B: int
    T: int
    N: int
    H: int
    causal: bool
    dtype: str
    precision: str = "highest"

    def flops(self, which: str) -> float:
        forward = 4 * self.B * self.N * self.T**2 * self.H / (2 if self.causal else 1)
        return forward if which == "forward" else 3.5 * forward

    @property
    def K(self) -> int:
        return self.N

    def exact(self, inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        return harness.plain_formula(inputs, self, lambda b, n, i, j: (j <= i) | (not self.causal))

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared:
        with jax.default_matmul_precision(self.precision if self.dtype == "float32" else None):
            return contenders.CONTENDERS[name].prepare(inputs, self.causal)


def grid(platform: str) -> list[Cell]:
    both = (False, True)
    if platform == "cpu":
        return [Cell(1, T, 4, 64, causal, "float32") for T in (1024, 4096) for causal in both]
    return [
        Cell(16384 // T, T, 2048 // H, H, causal, "bfloat16")
        for H in (64, 128, 256)
        for T in (1024, 4096, 16384)
        for causal in both
    ]
