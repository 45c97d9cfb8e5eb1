"""Pipelines whose tiles pass in slices of columns.

Shared memory holds only two or three tiles of wide heads. A slice is free as soon as its own
product ends, so its next load can start while the other slices are still in use.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jflash._backends.mosaic.pipeline import Pipeline, Slice
from jflash._jax.numbers import Numeric


class SlicedPipeline(NamedTuple):
    """Each slice has a pipeline of its own. Up to head size 256, one slice is the whole tile."""

    parts: tuple[Pipeline, ...]

    @classmethod
    def of(cls, widths: Sequence[int], part: Callable[[int], Pipeline]) -> "SlicedPipeline":
        return cls(tuple(map(part, widths)))

    @property
    def whole(self) -> Pipeline:
        (part,) = self.parts
        return part

    @property
    def columns(self) -> int:
        return sum(part.columns for part in self.parts)

    def slices(self, n: Numeric) -> list[Slice]:
        """Of entry n."""
        starts = itertools.accumulate((part.columns for part in self.parts), initial=0)
        return [Slice(x, n, start, x.columns) for x, start in zip(self.parts, starts, strict=False)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SliceRing:
    """One pipeline for all slices of a step's tiles. A tile that stays longer takes more slots.

    Attributes:
      widths: For each of those tiles, in the order of their loads, the columns of its slices.
    """

    pipeline: Pipeline
    widths: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    def slices(self, n: Numeric, tile: int) -> list[Slice]:
        """Of one tile of step n."""
        first = n * sum(map(len, self.widths)) + sum(map(len, self.widths[:tile]))
        return [
            Slice(self.pipeline, first + i, i * self.pipeline.columns, width)
            for i, width in enumerate(self.widths[tile])
        ]


def columns_of(slices: Sequence[Slice]) -> int:
    return sum(part.columns for part in slices)
