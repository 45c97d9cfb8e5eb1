"""Which devices' keys come by, and which pairs of chunks a causal mask or a window leaves."""

import math
from typing import NamedTuple

import numpy as np

from jflash import _masks
from jflash._jax.numbers import INT32_MAX, Numeric
from jflash._masks import Mask
from jflash._problem.problem import Problem
from jflash._ring.order import Order


class Hops(NamedTuple):
    """Attributes:
    order: Of the tokens.
    sizes: The queries and the keys in a chunk.
    least, most: Where a chunk of keys may start, counted from a chunk of queries that sees it.
    """

    order: Order
    sizes: tuple[int, int]
    least: int
    most: int

    @classmethod
    def of(cls, problem: Problem, order: Order) -> "Hops":
        T, S = (count // order.chunks for count in problem.sizes[1:3])
        left, right, offset = math.inf, math.inf, problem.visibility.query_offset
        if isinstance(offset, int):
            left, right = _reach(problem.visibility.mask)
            left, right = left - offset, right + offset
        least, most = np.clip([1 - S - left, T - 1 + right], -INT32_MAX, INT32_MAX)
        return cls(order, (T, S), int(least), int(most))

    def starts(self, device: Numeric, shift: Numeric, pair: Numeric) -> tuple[Numeric, Numeric]:
        """The positions of a pair's first query and key, when keys have come `shift` devices."""
        devices = device, (device - shift) % self.order.shards
        of_queries, of_keys = map(self.order.place, devices, divmod(pair, self.order.chunks))
        return of_queries * self.sizes[0], of_keys * self.sizes[1]

    def sees(self, device: Numeric, shift: Numeric) -> Numeric:
        """For each pair of chunks, along a last axis, whether any of its scores may be visible."""
        pairs = np.arange(self.order.chunks**2, dtype=np.int32).reshape(*[1] * device.ndim, -1)
        query, key = self.starts(device[..., None], shift[..., None], pairs)
        return (self.least <= key - query) & (key - query <= self.most)

    def counts(self) -> np.ndarray:
        """How many pairs each device visits at each shift, [shards, shards]."""
        return self.sees(*np.indices((self.order.shards,) * 2)).sum(2)

    def shifts(self) -> range:
        """The shortest run of shifts, modulo the number of devices, with all that any one needs."""
        needed, shards = np.flatnonzero(self.counts().any(0)), self.order.shards
        if not needed.size:
            return range(1)
        gaps = np.diff(needed, prepend=needed[-1] - shards)
        first = int(needed[gaps.argmax()])
        return range(first, first + shards + 1 - int(gaps.max()))


def _reach(mask: Mask) -> tuple[float, float]:
    """How far to the left and to the right a query can see, by what is known at trace time."""
    match mask:
        case _masks.Causal():
            return math.inf, 0
        case _masks.Window(left, right):
            before, after = (x if isinstance(x, int) else math.inf for x in (left, right))
            return before, after
        case _masks.Joined(parts) if parts:
            join = max if isinstance(mask, _masks.Union) else min
            lefts, rights = zip(*map(_reach, parts), strict=True)
            return join(lefts), join(rights)
    return math.inf, math.inf
