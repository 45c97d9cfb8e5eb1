"""Passes that fetch the keys of the whole sequence, each for itself.

So the backward pass keeps no other device's keys. And the devices that share a key add up its
gradient in float32, where JAX's transpose of the fetch would add parts that are rounded already.
"""

import abc
import dataclasses
import functools

import jax
import jax.numpy as jnp

from jflash._dispatch.passes import Passes
from jflash._parallel.moves import Devices
from jflash._problem.problem import Gradients, Problem, Result
from jflash._ring.chunks import Chunk, of_queries, widened
from jflash._ring.order import Order


@dataclasses.dataclass(frozen=True)
class _Fetching(Passes, abc.ABC):
    """In its problems, only the keys and the values are still those of the device's own tokens."""

    devices: Devices

    @abc.abstractmethod
    def fetched(self, x: jax.Array) -> jax.Array:
        """The keys or values that this device's queries need."""

    @abc.abstractmethod
    def returned(self, gradient: jax.Array, heads: int) -> jax.Array:
        """The transpose of `fetched`, for an array with this many heads."""

    @abc.abstractmethod
    def parts(self, problem: Problem) -> list[tuple[Chunk, Problem]]:
        """A problem for each run of neighbouring queries."""

    def forward(self, problem: Problem) -> Result:
        kernels, whole = self._with_all_keys(problem)
        results = [kernels.forward(part) for _, part in self.parts(whole)]
        return jax.tree.map(_joined, results[0].axes(), *results)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        kernels, whole = self._with_all_keys(problem)
        parts = [
            kernels.backward(part, rows.of_result(result), rows.of_result(d_result))
            for rows, part in self.parts(dataclasses.replace(whole, is_unrounded=True))
        ]

        def total(name: str) -> jax.Array:
            found = [widened(each[name]) for each in parts]
            if name == "query":
                return jnp.concatenate(found, -3)
            summed = functools.reduce(jnp.add, found)
            return self.returned(summed, problem.sizes.K) if name in ("key", "value") else summed

        return {name: total(name).astype(x.dtype) for name, x in problem.arrays().items()}

    def _with_all_keys(self, problem: Problem) -> tuple[Passes, Problem]:
        """One device's passes, with a back end that is chosen for those keys, and their problem."""
        fetched = {"key": self.fetched(problem.key), "value": self.fetched(problem.value)}
        asked = self._request.problem
        shapes = {
            name: x.update(shape=(*x.shape[:-3], *fetched[name].shape[-3:]))
            for name, x in asked.arrays().items()
            if name in fetched
        }
        request = self._request._replace(problem=asked.with_arrays(shapes))
        kernels = Passes(dataclasses.replace(self.choice, request=request))
        return kernels, problem.with_arrays(fetched)


@dataclasses.dataclass(frozen=True)
class AllKeys(_Fetching):
    """Some tokens' queries, in the order `of_queries`, on the keys of all heads."""

    of_queries: Order

    def fetched(self, x: jax.Array) -> jax.Array:
        return self.devices.gathered(x, -3)

    def returned(self, gradient: jax.Array, heads: int) -> jax.Array:
        return self.devices.scattered_sum(gradient, -3)

    def parts(self, problem: Problem) -> list[tuple[Chunk, Problem]]:
        order, device = self.of_queries, self.devices.index()
        size = problem.sizes.T // order.chunks
        chunks = (Chunk(i * size, order.place(device, i) * size, size) for i in range(order.chunks))
        return [(rows, of_queries(problem, rows)) for rows in chunks]


@dataclasses.dataclass(frozen=True)
class SharedHeads(_Fetching):
    """Some heads' queries, on key/value heads that other devices need too."""

    def fetched(self, x: jax.Array) -> jax.Array:
        return self.devices.by_head(jnp.repeat(x, self.devices.copies(x.shape[-2]), -2), -3)

    def returned(self, gradient: jax.Array, heads: int) -> jax.Array:
        copies = self.devices.by_token(gradient, -3)
        return copies.reshape(*copies.shape[:-2], heads, -1, copies.shape[-1]).sum(-2)

    def parts(self, problem: Problem) -> list[tuple[Chunk, Problem]]:
        return [(Chunk(0, 0, problem.sizes.T), problem)]


def _joined(axes: str, *parts: jax.Array) -> jax.Array:
    """Along the queries, for arrays with these axes."""
    names = axes.split()
    return jnp.concatenate(parts, names.index("t") - len(names))
