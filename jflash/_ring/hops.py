"""Which devices' keys come by, and which pairs of chunks a causal mask or a window leaves."""

import math
from typing import NamedTuple

import numpy as np

from jflash._jax.numbers import INT32_MAX, Numeric
from jflash._problem.visibility import Visibility
from jflash._ring.order import Order


class Hops(NamedTuple):
    """The steps that a ring takes, and the work of each.

    Attributes:
      order: Of the tokens.
      sizes: The queries and the keys in a chunk.
      least, most: Where a chunk of keys may start, counted from a chunk of queries that sees it.
    """

    order: Order
    sizes: tuple[int, int]
    least: int
    most: int

    @classmethod
    def of(cls, visibility: Visibility, counts: tuple[int, int], order: Order) -> "Hops":
        """For this many queries and keys on each device."""
        T, S = (count // order.chunks for count in counts)
        left = right = math.inf
        offset = visibility.query_offset
        if isinstance(offset, int):
            left, right = visibility.mask.reach()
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
        needed = np.flatnonzero(self.counts().any(0))
        shards = self.order.shards
        if not needed.size:
            return range(1)
        gaps = np.diff(needed, prepend=needed[-1] - shards)
        first = int(needed[gaps.argmax()])
        return range(first, first + shards + 1 - int(gaps.max()))
