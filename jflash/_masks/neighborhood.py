"""The mask of neighbourhood attention, on a grid of tokens."""

import dataclasses
import functools
import math
import operator
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import numpy as np

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, Numeric, array_module
from jflash._masks.base import Mask
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip
from jflash._sizes import Side
from jflash._static import StaticInt

MOST_AXES = 3


class GridAxis(NamedTuple):
    """One axis of a neighbourhood's grid. `stride` is how many tokens a step along it passes."""

    length: int
    size: int
    dilation: int
    stride: int

    def coordinate(self, position: Numeric) -> Numeric:
        return position // self.stride % self.length

    def partners(self, coordinate: Numeric, side: Side) -> tuple[Numeric, Numeric]:
        """For tokens of this side, the coordinates of their first and last partners."""
        xp = array_module(coordinate)
        length, size, dilation, _ = self
        # Each residue class is an axis of its own.
        place, residue = coordinate // dilation, coordinate % dilation
        places = (length - 1 - residue) // dilation + 1
        if side == Side.QUERY:
            first = xp.clip(place - size // 2, 0, places - size)
            last = first + (size - 1)
        else:
            first = xp.where(place < size, 0, place - (size - 1) // 2)
            last = xp.where(place >= places - size, places - 1, place + size // 2)
        return first * dilation + residue, last * dilation + residue

    def joins(self, coordinate: Numeric, other: Numeric, side: Side = Side.QUERY) -> Numeric:
        """Whether tokens of this side and of the other are partners along this axis."""
        first, last = self.partners(coordinate, side)
        is_between = (first <= other) & (other <= last)
        return is_between & (other % self.dilation == coordinate % self.dilation)


@dataclasses.dataclass(frozen=True, repr=False)
class Neighborhood(Mask):
    """The tokens are a row-major grid, and each query sees a window around its own position.

    As in NATTEN, a window at an edge shifts inward and keeps its size. An even window has one more
    key before the query than after it. A query whose position is off the grid sees nothing.

    Args:
      shape: The grid's 1 to 3 lengths. Their product is the number of keys.
      size: The window's length along each axis, or one int for all.
      dilation: The distance between its keys along each axis, or one int for all. Along each axis,
        `size * dilation` cannot exceed the grid's length.
    """

    shape: tuple[int, ...]
    size: tuple[int, ...]
    dilation: tuple[int, ...] = 1  # type: ignore[assignment]

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(
            self, shape: _checks.Pair, size: _checks.Pair, dilation: _checks.Pair = 1
        ) -> None: ...

    def __post_init__(self) -> None:
        shape = _lengths("shape", self.shape)
        if not 1 <= len(shape) <= MOST_AXES or math.prod(shape) > INT32_MAX:
            raise ValueError(
                f"Neighborhood's shape must have 1 to {MOST_AXES} axes and fewer than 2**31 "
                f"tokens, got {self.shape!r}"
            )
        size = _lengths("size", self.size, len(shape))
        dilation = _lengths("dilation", self.dilation, len(shape))
        if any(a * b > length for a, b, length in zip(size, dilation, shape, strict=True)):
            raise ValueError(
                f"Neighborhood's size times its dilation cannot exceed its shape, {shape}, "
                f"got {size} and {dilation}"
            )
        self._with(shape=shape, size=size, dilation=dilation)

    @property
    def tokens(self) -> int:
        return math.prod(self.shape)

    def grid_axes(self) -> tuple[GridAxis, ...]:
        strides = (math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))
        shape, size, dilation = (map(int, x) for x in (self.shape, self.size, self.dilation))
        return tuple(map(GridAxis, shape, size, dilation, strides))

    @property
    def is_one_run(self) -> bool:
        """Whether each query sees one run of keys."""
        return max(self.dilation) == 1 and self.size[1:] == self.shape[1:]

    def check(self, scope: Scope) -> None:
        keys = scope.shards * scope.sizes.S
        if keys != self.tokens and not scope.is_packed:
            raise ValueError(f"mask {self} has {self.tokens} tokens, but there are {keys} keys")

    def axes(self) -> Self:
        return self

    def sees(self, strip: Strip) -> jax.Array:
        *_, i, j = strip.coordinates(by_row=False, by_head=False)
        along = (x.joins(x.coordinate(i), x.coordinate(j)) for x in self.grid_axes())
        return functools.reduce(operator.and_, along, self.holds(i) & self.holds(j))

    def holds(self, position: Numeric) -> Numeric:
        return (position >= 0) & (position < self.tokens)

    def reads_position(self) -> bool:
        return True

    def at_step(self, step: DecodingStep) -> Self:
        return self

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Self:
        return self

    def reach(self) -> tuple[float, float]:
        """A query in a corner has its whole window on one side."""
        farthest = sum((x.size - 1) * x.dilation * x.stride for x in self.grid_axes())
        return farthest, farthest

    def longest_sequence(self) -> tuple[int, int]:
        return INT32_MAX, self.tokens

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.tokens, self.tokens)]


def _lengths(name: str, given: object, axes: int | None = None) -> tuple[StaticInt, ...]:
    """One for each axis. An int serves all of `axes`."""
    name = f"Neighborhood's {name}"
    _checks.check_static(name, given)
    if isinstance(given, np.ndarray | jax.Array):
        given = given.tolist()
    each = given if isinstance(given, tuple | list) else (given,) * (axes or 1)
    if axes is not None and len(each) != axes:
        raise ValueError(f"{name} must be an int or have {axes} entries, got {given!r}")
    return tuple(_checks.static_int(name, x, 1) for x in each)
