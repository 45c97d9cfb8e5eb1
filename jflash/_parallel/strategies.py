"""The three ways to bring queries and keys together, and the bytes that each sends for it."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jflash import _masks
from jflash._api.call import Call
from jflash._api.serve import serve
from jflash._jax.numbers import accumulator_dtype, as_int32
from jflash._masks.function import HEAD, ROW
from jflash._parallel.fetching import AllKeys, SharedHeads
from jflash._parallel.moves import Devices, with_ids, with_mask
from jflash._problem.key_values import KeyValues
from jflash._ring import around_a_ring
from jflash._ring.derivatives import differentiated
from jflash._ring.hops import Hops
from jflash._ring.order import Order
from jflash._ring.results import finished


class Bytes(NamedTuple):
    """The sizes of one device's arrays.

    Attributes:
      queries: With the output.
      keys: With the values.
      sums: The gradients of the keys and the values, before they are rounded.
    """

    queries: int
    keys: int
    sums: int

    @classmethod
    def of(cls, call: Call) -> "Bytes":
        B, T, S, N, K, H, Hv = call.sizes
        narrow = call.query.dtype.itemsize
        wide = np.dtype(accumulator_dtype(call.query.dtype)).itemsize
        numbers = B * (H + Hv)
        return cls(numbers * T * N * narrow, numbers * S * K * narrow, numbers * S * K * wide)


def _tables(call: Call, heads: int) -> int:
    """The bytes of the mask functions' bits, for one device's queries and one device's keys."""
    B, T, S, *_ = call.sizes
    functions = (fn for part in _masks.atoms(call.visibility.mask) if (fn := part.function()))
    tables = sum((B if fn.reads(ROW) else 1) * (heads if fn.reads(HEAD) else 1) for fn in functions)
    return tables * T * S // 8


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """Its calls hold one device's tokens, and the lengths of the whole sequence.

    Attributes:
      devices: Those that share the sequence.
      swaps: Whether the tokens must change places, if each device is to work on some of them.
    """

    devices: Devices
    swaps: bool

    #: What users give as `strategy`.
    name: ClassVar[str]

    def unsupported(self, call: Call) -> str | None:
        """Why it cannot serve, in words for the user, or None if it can."""
        return None

    @abc.abstractmethod
    def bytes_sent(self, call: Call) -> float:
        """By each device, in the forward and the backward pass together."""

    @abc.abstractmethod
    def bytes_past_the_shard(self, call: Call) -> int:
        """What each device holds of the kind that grows with the whole sequence."""

    @abc.abstractmethod
    def serve(self, call: Call) -> Any:
        """What `serve` returns, for this device's tokens."""

    @property
    def _order(self) -> Order:
        """In which the devices work on the queries."""
        return Order(self.devices.count, 2, is_swapped=True) if self.swaps else self.devices.order

    def _moved(self, x: jax.Array, axis: int = -3) -> jax.Array:
        """Into that order."""
        return self.devices.swapped(x, axis) if self.swaps else x

    def _moved_back(self, results: Any, call: Call) -> Any:
        def back(x: jax.Array) -> jax.Array:
            return self.devices.unswapped(x, call.query.ndim - 3) if self.swaps else x

        return finished(results, call, self.devices.axis_name, back)


class AllToAll(Strategy):
    """Each device works on the whole sequence, for some of the heads. Also known as Ulysses."""

    name = "all_to_all"

    def unsupported(self, call: Call) -> str | None:
        N, count = call.sizes.N, self.devices.count
        if N % count:
            return f"it shares out the query heads, and {count} devices do not divide {N}"
        if any(jax.typeof(x).sharding.spec[-2] for x in (call.query, call.key, call.kv.value)):
            return "the heads are sharded along a mesh axis that jax.shard_map does not name"
        return None

    def bytes_sent(self, call: Call) -> float:
        queries, keys, sums = Bytes.of(call)
        copies, count = self.devices.copies(call.sizes.K), self.devices.count
        of_keys = 2 * keys if copies == 1 else copies * (2 * keys + sums)
        return (2 * queries + of_keys) * (count - 1) / count

    def bytes_past_the_shard(self, call: Call) -> int:
        count = self.devices.count
        return count**2 * _tables(call, call.sizes.N // count)

    def serve(self, call: Call) -> Any:
        devices = self.devices
        call = with_ids(self._with_own_heads(call), functools.partial(devices.gathered, axis=-1))
        call = dataclasses.replace(call, query=devices.by_head(call.query, -3))
        if devices.copies(call.sizes.K) > 1:
            results = serve(call, differentiated(SharedHeads, devices=devices))
        else:
            kv = KeyValues(devices.by_head(call.key, -3), devices.by_head(call.kv.value, -3))
            results = serve(dataclasses.replace(call, kv=kv))
        back = functools.partial(devices.by_token, axis=call.query.ndim - 3)
        return finished(results, call, devices.axis_name, back, devices.among_all_heads)

    def _with_own_heads(self, call: Call) -> Call:
        """In the mask, the terms and the heads' numbers."""
        devices = self.devices

        def own(x: jax.Array, axes: str) -> jax.Array:
            names = axes.split()
            return devices.own_heads(x, names.index("n") - len(names)) if "n" in names else x

        mask, terms = (jax.tree.map(own, x, x.axes()) for x in (call.visibility.mask, call.terms))
        first_row, first_head = call.first_ids
        first_head = as_int32(first_head) + devices.index() * (call.sizes.N // devices.count)
        call = dataclasses.replace(call, terms=terms, first_ids=(first_row, first_head))
        return with_mask(call, mask)


class AllGather(Strategy):
    """Each device works on some of the queries, and gets all keys at once."""

    name = "all_gather"

    def bytes_sent(self, call: Call) -> float:
        queries, keys, sums = Bytes.of(call)
        return (self.devices.count - 1) * (2 * keys + sums) + self.swaps * queries

    def bytes_past_the_shard(self, call: Call) -> int:
        return self.devices.count * (Bytes.of(call).keys + _tables(call, call.sizes.N))

    def serve(self, call: Call) -> Any:
        devices, order = self.devices, self._order
        moves = (functools.partial(move, axis=-1) for move in (self._moved, devices.gathered))
        call = with_ids(call, *moves)
        queries, keys = call.visibility.lengths
        lengths = order.share(queries, devices.index(), call.sizes.T), keys
        visibility = dataclasses.replace(call.visibility, lengths=lengths)
        call = dataclasses.replace(call, query=self._moved(call.query), visibility=visibility)
        passes = differentiated(AllKeys, devices=devices, of_queries=order)
        return self._moved_back(serve(call, passes), call)


class AroundARing(Strategy):
    """Each device works on some of the queries, and gets one device's keys at a time."""

    name = "ring"

    def bytes_sent(self, call: Call) -> float:
        queries, keys, sums = Bytes.of(call)
        shifts = Hops.of(call.visibility, call.sizes.lengths, self._order).shifts()
        hops = len(shifts) if len(shifts) > 1 else 0
        starts_away, ends_away = (bool(shifts[i] % self.devices.count) for i in (0, -1))
        around = hops * (keys + 2 * sums) + (2 * starts_away + ends_away) * keys
        return around + self.swaps * (queries + keys)

    def bytes_past_the_shard(self, call: Call) -> int:
        return 0

    def serve(self, call: Call) -> Any:
        query, kv = jax.tree.map(self._moved, (call.query, call.kv))
        call = with_ids(call, functools.partial(self._moved, axis=-1))
        call = dataclasses.replace(call, query=query, kv=kv)
        return self._moved_back(around_a_ring(call, self.devices.axis_name, self._order), call)
