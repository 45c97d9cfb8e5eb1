"""The masks under which a query sees one run of keys, which follows from positions alone."""

import dataclasses
import math
from typing import TYPE_CHECKING, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._jax.numbers import INT32_MAX, Numeric, saturating_add
from jflash._jax.opaque import opaque
from jflash._masks.base import Mask, Union, atoms, factors
from jflash._masks.dense import per_row
from jflash._masks.rules import DecodingStep, RingChunk, Scope, Strip, with_axes
from jflash._sizes import Side


class RangeMask(Mask):
    """It has no array with an axis of tokens, so it serves any part of a sequence as it is."""

    is_range = True

    def axes(self) -> Self:
        return with_axes("", self)

    def sees(self, strip: Strip) -> jax.Array:
        return strip.in_range(self)

    def at_positions(self, i: jax.Array, j: jax.Array) -> jax.Array:
        """Whether the query at position i sees key j. Both broadcast to [B, N, T, S]."""
        raise NotImplementedError

    def at_step(self, step: DecodingStep) -> Self:
        return self

    def in_chunks(self, queries: RingChunk, keys: RingChunk) -> Self:
        return self

    def counts(self) -> list[Numeric]:
        return jax.tree.leaves(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Causal(RangeMask):
    """The query at position i sees the keys j <= i."""

    def check(self, scope: Scope) -> None:
        """It fits every call."""

    def at_positions(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return j <= i

    def reads_position(self) -> bool:
        return True

    def reach(self) -> tuple[float, float]:
        return math.inf, 0

    def starts_at_zero(self, side: Side) -> bool:
        return side == Side.QUERY


@dataclasses.dataclass(frozen=True, repr=False)
class Window(RangeMask):
    """The query at position i sees the keys from i - left to i + right.

    Attributes:
      left: A scalar that is not negative, or None for no limit.
      right: The same, for the keys after the query.
    """

    left: ArrayLike | None
    right: ArrayLike | None

    def __post_init__(self) -> None:
        self._with(
            left=_checks.reach("Window's left", self.left),
            right=_checks.reach("Window's right", self.right),
        )

    def check(self, scope: Scope) -> None:
        for end, x in (("left", self.left), ("right", self.right)):
            name = f"the {end} side of mask {self}"
            _checks.check_per_row(name, _checks.reach(name, x), None)

    def at_positions(self, i: jax.Array, j: jax.Array) -> jax.Array:
        first = 0 * i if self.left is None else saturating_add(i, opaque(-per_row(self.left)))
        last = j if self.right is None else saturating_add(i, per_row(self.right))
        return (first <= j) & (j <= last)

    def reads_position(self) -> bool:
        return True

    def window(self) -> tuple[Numeric | None, Numeric | None]:
        return self.left, self.right

    def reach(self) -> tuple[float, float]:
        left, right = (x if isinstance(x, int) else math.inf for x in (self.left, self.right))
        return left, right


@dataclasses.dataclass(frozen=True, repr=False)
class Prefix(RangeMask):
    """Every query sees the keys j < length. A prefix language model is `Causal() | Prefix(n)`.

    Attributes:
      length: An int, or one for each batch row.
    """

    length: Numeric

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(self, length: _checks.Integers) -> None: ...

    def __post_init__(self) -> None:
        self._with(length=_checks.integers("Prefix's length", self.length, 0, INT32_MAX))

    def check(self, scope: Scope) -> None:
        name = f"the length of mask {self}"
        _checks.check_per_row(name, _checks.integers(name, self.length, 0, INT32_MAX), scope.batch)

    def at_positions(self, i: jax.Array, j: jax.Array) -> jax.Array:
        return j < per_row(self.length)

    def reads_position(self) -> bool:
        return False

    def starts_at_zero(self, side: Side) -> bool:
        return True

    def shapes(self) -> list[tuple[int, ...]]:
        return [(*np.shape(self.length), 1, 1, 1)]


def widens_causal(mask: object) -> bool:
    """Whether it holds `Causal() | ...`, of which `is_causal=True` would undo the rest."""
    parts = factors(mask) if isinstance(mask, Mask) else ()
    unions = (part for part in parts if isinstance(part, Union))
    return any(isinstance(x, Causal) for union in unions for x in atoms(union))
