"""The sizes of a call, and the two sides of its matrix of scores."""

import enum
from typing import NamedTuple, Protocol


class Side(enum.IntEnum):
    """The queries or the keys. It indexes any pair that holds something for each, in this order."""

    QUERY = 0
    KEY = 1

    @property
    def other(self) -> "Side":
        return Side.KEY if self is Side.QUERY else Side.QUERY


class Shaped(Protocol):
    """An array, or the type of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Sizes(NamedTuple):
    """Batch rows, queries, keys, heads, key/value heads, head size and value head size."""

    B: int
    T: int
    S: int
    N: int
    K: int
    H: int
    Hv: int

    @property
    def lengths(self) -> tuple[int, int]:
        """How many tokens each `Side` has."""
        return self.T, self.S
