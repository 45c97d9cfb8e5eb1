"""The dense grid, the shapes of real models, and decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, harness


class Cell(NamedTuple):
    """Attributes:
    causal: Whether the last query stands at the last key, and each sees none after its own.
    tokens: Each batch row's length, if the rest is padding.
    layers: How many layers a timed call runs.
    """

    name: str
    B: int
    T: int
    S: int
    N: int
    K: int
    H: int
    Hv: int
    causal: bool = False
    tokens: Sequence[int] = ()
    layers: int = 1
    dtype: str = "bfloat16"
    precision: str = "highest"

    @classmethod
    def of(cls, name: str, B: int, T: int, N: int, H: int, **rest: Any) -> "Cell":
        return cls(name, B, T, T, N, N, H, H)._replace(**rest)

    @property
    def is_decoding(self) -> bool:
        return bool(self.tokens) and self.T < self.S

    @property
    def lengths(self) -> np.ndarray:
        return np.array(self.tokens or [self.S] * self.B)

    @property
    def cache_bytes(self) -> int:
        """Of one layer's keys and values, without the padding."""
        return int(self.lengths.sum()) * self.K * (self.H + self.Hv) * 2

    def flops(self, which: str) -> float:
        """Of one layer, without the padding."""
        queries = self.lengths if self.T == self.S else self.T
        scores = self.N * float((queries * self.lengths).sum())
        scores /= 2 if self.causal and self.T == self.S else 1
        return 2 * scores * (self.H + self.Hv if which == "forward" else 4 * self.H + 3 * self.Hv)

    def exact(self, inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        length = int(self.lengths[-1])

        def sees(b: Any, n: Any, i: Any, j: Any) -> Any:
            if self.is_decoding:
                return j <= i + length - self.T
            return (
                ((j <= i) | (not self.causal)) & (j < length) & ((i < length) | (self.T > self.S))
            )

        found = [x.copy() for x in harness.plain_formula(inputs, self, sees)]
        if self.is_decoding:  # Not all peers can hide from a query the ones after it.
            found[0][:, :-1] = np.nan
        elif self.tokens:
            for x in found:
                x[:, length:] = np.nan
        return found

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared:
        lengths = jnp.asarray(self.lengths, jnp.int32) if self.tokens else None
        contender = contenders.CONTENDERS[name]
        if self.is_decoding:
            assert lengths is not None
            return contenders.decoding(contender, inputs, lengths, self.layers)
        with jax.default_matmul_precision(self.precision if self.dtype == "float32" else None):
            return contender.prepare(inputs, self.causal, lengths)


def dense(platform: str = "gpu") -> list[Cell]:
    def cell(B: int, T: int, N: int, H: int, causal: bool, dtype: str) -> Cell:
        name = f"{H}, {T // 1024}k" + ", causal" * causal
        return Cell.of(name, B, T, N, H, causal=causal, dtype=dtype)

    both = (False, True)
    if platform == "cpu":
        return [cell(1, T, 4, 64, causal, "float32") for T in (1024, 4096) for causal in both]
    return [
        cell(16384 // T, T, 2048 // H, H, causal, "bfloat16")
        for H in (64, 128, 256)
        for T in (1024, 4096, 16384)
        for causal in both
    ]


def models() -> list[Cell]:
    return [
        Cell.of("Grouped, 32/8", B=2, T=8192, N=32, K=8, H=128, causal=True),
        Cell.of("Grouped, 64/8", B=2, T=4096, N=64, K=8, H=128, causal=True),
        Cell.of("Heads of 80", B=8, T=2048, N=32, H=80, causal=True),
        Cell.of("Heads of 96", B=4, T=4096, N=32, H=96, causal=True),
        Cell.of("Heads of 192/128", B=4, T=4096, N=16, H=192, Hv=128, causal=True),
        Cell.of("ViT", B=256, T=197, N=12, H=64),
        Cell.of("BERT, padded", B=64, T=512, N=12, H=64, tokens=_lengths(64, 512)),
        Cell.of("Cross, 77 keys", B=16, T=4096, S=77, N=10, H=64),
        Cell.of("Cross, 128 queries", B=4, T=128, S=32768, N=16, H=128),
    ]


def decoding() -> list[Cell]:
    """Eight layers, unless one takes milliseconds."""

    def cell(T: int, N: int, S: int, tokens: list[int], note: str = "") -> Cell:
        B, layers = len(tokens), 1 if sum(tokens) > 2**20 else 8
        name = f"{T} x {N}/8, batch {B}, {S // 1024}k{note}"
        return Cell.of(name, B, T, N, 128, S=S, K=8, causal=True, tokens=tokens, layers=layers)

    grid = [
        cell(T, N, S, _lengths(B, S))
        for B in (1, 64)
        for S in (2**13, 2**17)
        for T, N in ((1, 32), (4, 32), (8, 64))
    ]
    return [
        *grid,
        cell(1, 32, 2**17, _lengths(64, 2**13), ", 8k used"),
        cell(1, 32, 2**17, [1000] * 15 + [2**17], ", one long"),
        cell(1, 32, 2**16, [2**16], ", full"),
    ]


def _lengths(B: int, S: int) -> list[int]:
    return np.random.default_rng(0).integers(S // 4, S + 1, B).tolist()
