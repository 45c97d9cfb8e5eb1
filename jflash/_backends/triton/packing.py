"""The buffers that XLA packs for a kernel.

A kernel has a fixed list of pointers, but a call may have any number of masks and score terms. So
their tables lie end to end in a few buffers, and the plan says where each one starts.
"""

from typing import NamedTuple

import numpy as np

from jflash._backends.gpu import limits
from jflash._jax.numbers import Numeric, array_module
from jflash._problem.problem import Problem


class PackedTable(NamedTuple):
    """Where a table lies in its buffer, in elements. A stride is 0 along an axis of size 1."""

    start: int
    batch_stride: int
    head_stride: int
    is_scalar: bool


class Packer:
    """Lays tables of one dtype end to end."""

    def __init__(self) -> None:
        self.parts: list[Numeric] = []

    def add(self, table: Numeric) -> PackedTable:
        """Appends an array [B or 1, N or 1, ...]."""
        B, N = table.shape[:2]
        size = table.size // (B * N)
        start = sum(part.size for part in self.parts)
        if spare := -start % 16:  # Triton loads an aligned table in vectors.
            self.parts.append(np.zeros(spare, table.dtype))
        self.parts.append(table.reshape(-1))
        return PackedTable(start + spare, N * size * (B > 1), size * (N > 1), size == 1)

    def joined(self) -> Numeric | None:
        return array_module(self.parts).concatenate(self.parts) if self.parts else None


class Packers:
    """One for each of the buffers that `tile.Buffers` names."""

    def __init__(self) -> None:
        self.walks, self.masks, self.bits, self.flags, self.words = (Packer() for _ in range(5))

    def operands(self, problem: Problem) -> list[Numeric | None]:
        terms = problem.terms
        bias = limits.loadable(terms.bias) if terms.has_matrix_bias else None
        packers = self.walks, self.masks, self.bits, self.flags, self.words
        return [*(each.joined() for each in packers), bias]
