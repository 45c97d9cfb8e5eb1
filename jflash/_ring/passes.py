"""The forward and the backward pass around a ring of devices.

Each step sends the keys on before it uses them, so the transfer can overlap the kernels. The
backward pass has the output and lse of all keys, so it repeats no forward kernel and keeps no
other device's keys. The keys' gradients follow the keys around, a step behind.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._dispatch.passes import Passes
from jflash._jax.numbers import Numeric, accumulator_dtype
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._problem.spoiling import with_nan
from jflash._ring.chunks import Chunk, Keys, of_chunks, widened, without_keys
from jflash._ring.hops import Hops
from jflash._ring.order import Order


@dataclasses.dataclass(frozen=True)
class Ring(Passes):
    axis_name: Hashable
    order: Order

    def forward(self, problem: Problem) -> Result:
        hops = Hops.of(problem.visibility, problem.sizes.lengths, self.order)
        kernel = super().forward

        def visit(sums: _Sums, keys: Keys, rows: Chunk, columns: Chunk) -> _Sums:
            return sums.add(
                rows, kernel(of_chunks(problem, keys, rows, columns)), problem.logit_factor
            )

        def step(sums: _Sums, keys: Keys, shift: jax.Array) -> tuple[_Sums, list[jax.Array]]:
            return self._each_pair(hops, keys, shift, visit, sums), []

        sums, _ = self._around(hops, problem, step, _Sums.of(kernel(without_keys(problem))), [])
        result = sums.result(problem)
        if (spoiled := problem.spoiled) is None:
            return result
        return result._replace(
            out=with_nan(result.out, spoiled.queries),
            lse=with_nan(result.lse, spoiled.queries[..., None, :]),
        )

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        hops = Hops.of(problem.visibility, problem.sizes.lengths, self.order)
        kernel = super().backward
        arrays = problem.arrays()
        wide = accumulator_dtype(problem.query.dtype)
        zeros = {name: jnp.zeros_like(arrays[name], wide) for name in ("key", "value")}

        def visit(sums: Gradients, keys: Keys, rows: Chunk, columns: Chunk) -> Gradients:
            part = of_chunks(problem, keys, rows, columns)
            found = kernel(part, rows.of_result(result), rows.of_result(d_result))
            chunks = {"query": rows, "key": columns, "value": columns}
            return sums | {
                name: chunks[name].add(sums[name], x) if name in chunks else sums[name] + widened(x)
                for name, x in found.items()
            }

        def step(own: Gradients, keys: Keys, shift: jax.Array) -> tuple[Gradients, list[jax.Array]]:
            sums = self._each_pair(hops, keys, shift, visit, own | zeros)
            return {name: sums[name] for name in own}, [sums[name] for name in zeros]

        start = kernel(without_keys(problem), result, d_result)
        own = {name: widened(x) for name, x in start.items() if name not in zeros}
        own, of_keys = self._around(hops, problem, step, own, list(zeros.values()))
        rounded = [x.astype(problem.key.dtype) for x in of_keys]
        found = own | self._send(dict(zip(zeros, rounded, strict=True)), -hops.shifts()[-1])
        found = with_spoiled_tokens(found, problem)
        return {name: found[name].astype(x.dtype) for name, x in arrays.items()}

    def _around(
        self, hops: Hops, problem: Problem, step: Callable[..., Any], state: Any, sums: list[Any]
    ) -> Any:
        """Calls `step(state, keys, shift)` with the keys of each device that some device needs.

        It returns a new state, and what to add to the `sums` that follow those keys.
        """
        shifts = hops.shifts()

        def moved(keys: Keys, sums: list[Any], distance: int) -> tuple[Keys, list[Any]]:
            key, value, *sums = self._send_as_one([keys.key, keys.value, *sums], distance)
            return Keys(key, value, *self._send((keys.of_mask, keys.length), distance)), sums

        def hop(carry: tuple[Any, Keys, list[Any]], shift: jax.Array) -> Any:
            state, keys, sums = carry
            arriving, sums = moved(keys, sums, int(len(shifts) > 1))
            state, added = step(state, keys, shift)
            return (state, arriving, list(map(jnp.add, sums, added))), None

        start = state, moved(Keys.of(problem), [], shifts[0])[0], sums
        (state, _, sums), _ = lax.scan(hop, start, jnp.array(shifts, jnp.int32))
        return state, sums

    def _each_pair(
        self, hops: Hops, keys: Keys, shift: jax.Array, visit: Callable[..., Any], state: Any
    ) -> Any:
        """Calls `visit(state, keys, rows, columns)` for each pair of chunks that may be visible."""
        device = lax.axis_index(self.axis_name)
        counts = hops.counts().take(hops.shifts(), 1, mode="wrap")
        sees = hops.sees(device, shift)

        def one(state: Any, pair: jax.Array) -> Any:
            indices = map(operator.mul, divmod(pair, self.order.chunks), hops.sizes)
            rows, columns = map(Chunk, indices, hops.starts(device, shift, pair), hops.sizes)
            run = functools.partial(visit, keys=keys, rows=rows, columns=columns)
            if counts.min() == counts.max():
                return run(state), None
            return lax.cond(sees[pair], run, lambda x: x, state), None

        pairs = jnp.argsort(~sees, stable=True)[: counts.max()].astype(jnp.int32)
        return lax.scan(one, state, pairs)[0]

    def _send(self, tree: Any, distance: int) -> Any:
        shards = self.order.shards
        pairs = [(i, (i + distance) % shards) for i in range(shards)]
        return lax.ppermute(tree, self.axis_name, pairs) if distance % shards else tree

    def _send_as_one(self, arrays: list[jax.Array], distance: int) -> list[jax.Array]:
        """Side by side in their widest dtype, as XLA overlaps just one transfer with kernels."""
        if distance % self.order.shards == 0:
            return arrays
        widest = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
        arrived = self._send(jnp.concatenate([x.astype(widest) for x in arrays], -1), distance)
        parts = lax.split(arrived, [x.shape[-1] for x in arrays], arrived.ndim - 1)
        return [part.astype(x.dtype) for part, x in zip(parts, arrays, strict=True)]


class _Sums(NamedTuple):
    """An online softmax whose steps are whole results.

    Attributes:
      outputs: The weighted means of the outputs, and of their corrections if there are any.
      normaliser: Of all keys so far, [..., N, T].
      max_logits: The same, or None if they are not wanted.
    """

    outputs: list[jax.Array]
    normaliser: Normaliser
    max_logits: jax.Array | None

    @classmethod
    def of(cls, result: Result) -> "_Sums":
        """From a result that has no keys."""
        outputs = list(map(widened, _outputs(result)))
        return cls(outputs, Normaliser.of_small(result.lse), result.max_logits)

    def add(self, rows: Chunk, result: Result, factor: Numeric) -> "_Sums":
        before = jax.tree.map(lambda x: rows.of(x, -1), self.normaliser)
        merged, old, new = before.merged(result.normaliser, factor)
        outputs = [
            rows.put(x, _per_row(old) * rows.of(x) + _per_row(new) * widened(part))
            for x, part in zip(self.outputs, _outputs(result), strict=True)
        ]
        put = functools.partial(rows.put, axis=-1)
        largest = self.max_logits
        if largest is not None:
            largest = put(largest, jnp.maximum(rows.of(largest, -1), result.max_logits))
        return _Sums(outputs, jax.tree.map(put, self.normaliser, merged), largest)

    def result(self, problem: Problem) -> Result:
        wide, *corrections = self.outputs
        # XLA may skip a conversion to 16 bits and back.
        rounded = lax.optimization_barrier(wide.astype(problem.query.dtype))
        lost = sum(corrections, wide - rounded.astype(wide.dtype))
        return Result(
            rounded,
            self.normaliser.lse(problem.logit_factor),
            lost.astype(rounded.dtype) if problem.wants_out_correction else None,
            self.normaliser if problem.wants_normaliser else None,
            self.max_logits,
        )


def with_spoiled_tokens(arrays: Gradients, problem: Problem) -> Gradients:
    """Gradients or tangents, with NaN in the problem's spoiled queries, keys and values."""
    if (spoiled := problem.spoiled) is None:
        return arrays
    flags = {"query": spoiled.queries, "key": spoiled.keys, "value": spoiled.keys}
    return {name: with_nan(x, flags[name]) if name in flags else x for name, x in arrays.items()}


def _outputs(result: Result) -> list[jax.Array]:
    return jax.tree.leaves((result.out, result.out_correction))


def _per_row(x: jax.Array) -> jax.Array:
    """[..., N, T] as [..., T, N, 1]."""
    return x.mT[..., None]
