"""The backward pass around its kernels: delta, which kernel makes what, and the terms' sums.

One kernel is parallel over key tiles. It makes dK and dV, and may add dQ into an accumulator. A
sweep recomputes dS and adds it up in registers, so in a fixed order. Its items are either of:

- Rows of tiles, whose rows may be queries or keys. They give dQ, and the gradients of tables.
- Tiles of a bias, whose steps are the batch rows and heads that share it. They give dBias.
"""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import (
    Device,
    delta_of,
    gradient_shapes,
    safe_normaliser,
    sink_gradient,
    sink_weights,
    sum_heads,
)
from jflash._backends.gpu import limits, tables
from jflash._backends.gpu.score_mod import KEY
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import Schedule, TileShape, by_key, by_query, by_tile

#: The name of the derivative by the scaled score. Among a sweep's sums it stands for dQ.
SCORE = "score"
#: The name of the sum of the logits' cotangents.
TOTAL = "total"
#: Before a table's name: the sum of the weights times the logits' derivative by that table.
WEIGHTED = "weighted "

#: Every tile divides this, and arrays with a value for each query are filled up to it.
LARGEST_TILE = 128
#: A group of query heads is split until there are this many items for each multiprocessor.
_ENOUGH_GROUPS = 3
#: The rows that share a tile of the bias are split until each multiprocessor has this many items,
_ENOUGH_ITEMS = 8
#: but into parts of no fewer than this, as each part's sum takes memory.
_FEWEST_STEPS = 16
#: Up to here, lse's roundings change a weight by less than a quarter of float16's epsilon.
_LARGE_LOGIT = 512


@dataclasses.dataclass(frozen=True)
class BackwardPass(abc.ABC):
    """A back end adds the kernels.

    Attributes:
      normaliser: [B, N, T filled up to `LARGEST_TILE`], with `log_sum` in `rules.log_unit`.
      delta: Of the same shape, and divided by dropout's gain.
      accumulator: See `prepare`.
      idle: Among the queries, and among the keys.
    """

    problem: Problem
    result: Result
    d_result: Result
    normaliser: Normaliser
    delta: jax.Array
    device: Device
    accumulator: jax.Array | None
    idle: tuple[idle_tokens.Idle, idle_tokens.Idle]

    @classmethod
    def run(cls, problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
        length = round_up(problem.sizes.T, LARGEST_TILE)
        row_sums, accumulator = cls.prepare(problem, result, d_result)
        delta = delta_of(result, d_result, length, row_sums)
        peak, log_sum = safe_normaliser(result, length)
        normaliser = Normaliser(peak, log_sum * np.float32(limits.log_unit(problem.terms)))
        idle = idle_tokens.find(problem, 0), idle_tokens.find(problem, 1)
        over_gain = delta / problem.terms.gain
        kernels = cls(problem, result, d_result, normaliser, over_gain, device, accumulator, idle)
        return sink_gradient(problem, result, delta) | kernels._of_keys() | kernels._reduced()

    @classmethod
    def prepare(cls, problem: Problem, result: Result, d_result: Result) -> tuple[Any, Any]:
        """rowsum(O * dO) and zeros for dQ, if the back end makes them in one kernel of its own."""
        return None, None

    @property
    def dtype(self) -> Any:
        """Of dQ, dK and dV."""
        return gradient_shapes(self.problem)["query"].dtype

    @property
    def reduces_d_query(self) -> bool:
        return needs_reduction(self.problem)

    @property
    def may_have_peaks(self) -> bool:
        """Not if a soft cap keeps all logits small. See `with_few_peaks`."""
        terms = self.problem.terms
        is_capped = not terms.are_unbounded and (terms.soft_cap or math.inf) <= _LARGE_LOGIT
        return not is_capped or self.problem.query.dtype.itemsize > 2

    @functools.cached_property
    def with_few_peaks(self) -> Normaliser:
        """With a peak of 0 wherever lse alone is exact enough, so that a kernel may skip them."""
        if self.problem.query.dtype.itemsize > 2:
            return self.normaliser
        (peak, log_sum), unit = self.normaliser, limits.log_unit(self.problem.terms)
        logit = peak * (self.problem.logit_factor * np.float32(unit))
        is_large = (jnp.abs(logit) > _LARGE_LOGIT * unit) & self.may_have_peaks
        return Normaliser(jnp.where(is_large, peak, 0), log_sum + jnp.where(is_large, 0, logit))

    def most_heads_an_item(self, schedule: Schedule) -> int:
        """How many query heads an item of `along_keys` may sum over."""
        return self.problem.sizes.N

    @abc.abstractmethod
    def key_tile(self) -> TileShape:
        """The tiles of `along_keys`."""

    @abc.abstractmethod
    def along_keys(self, schedule: Schedule, heads: int) -> tuple[Any, Any, Any]:
        """dQ, or None if a sweep makes it, and then dK and dV for `heads` heads.

        Parts of a sum are float32: they may cancel, or overflow float16 where the sum does not.
        """

    @abc.abstractmethod
    def reduction_tile(self, side: int, by_tile: bool) -> TileShape:
        """The tiles of `reduction`."""

    @abc.abstractmethod
    def reduction(
        self, side: int, by_tile: bool, schedule: Schedule, items: Any, outputs: dict[str, Any]
    ) -> dict[str, jax.Array]:
        """Sums of these shapes, by what they are the gradient of.

        `items` are its batch rows and heads. dQ is [B, T, N, H], the gradient of a matrix of bias
        is [*items, rows, columns], and all others are [B, N, rows]. Spare rows may be left out.
        """

    def _of_keys(self) -> Gradients:
        problem, (B, _, S, N, K, *_) = self.problem, self.problem.sizes
        schedule, parts = by_key(problem, self.key_tile()), N // K
        # An item sums dK and dV over a whole group of query heads, if they walk the same tiles and
        # that keeps the GPU busy.
        if schedule.walks.count.shape[1] == 1:
            items = B * K * ceil_div(S, schedule.tile.keys)
            fewest = ceil_div(parts, self.most_heads_an_item(schedule))
            divisors = (p for p in range(fewest, parts) if parts % p == 0)
            parts = next(
                (p for p in divisors if items * p >= _ENOUGH_GROUPS * self.device.cores), parts
            )
        d_query, *in_parts = self.along_keys(schedule, K * parts)
        d_key, d_value = (sum_heads(x, K).astype(self.dtype) for x in in_parts)
        found = {"key": d_key, "value": d_value}
        if d_query is not None:
            found["query"] = d_query
        return found

    def _reduced(self) -> Gradients:
        problem, found = self.problem, {}
        wanted = tables.wanted(problem)
        of_queries, of_keys = (
            [x.name for x in wanted if (x.kind == KEY) == side] for side in (0, 1)
        )
        if self.reduces_d_query:
            extra = [TOTAL, *(WEIGHTED + name for name in of_queries)] if wanted else []
            sums = self._along_rows(0, of_queries + extra)
            found["query"] = sums[SCORE]
        if wanted:
            # A table's gradient sums many rows of dS, each of which misses its true sum by the
            # roundings in delta. That error is now known.
            missed = self._missed(sums[TOTAL]) / problem.terms.gain
            sums = {name: sums[name] - missed * sums[WEIGHTED + name] for name in of_queries}
            if of_keys:
                exact = self.delta.at[..., : problem.sizes.T].add(missed)
                sums |= dataclasses.replace(self, delta=exact)._along_rows(1, of_keys)
        if "bias" in problem.wanted and problem.terms.has_matrix_bias:
            found["bias"] = self._of_bias()
        return found | tables.pull_back(problem, sums if wanted else {})

    def _missed(self, totals: jax.Array) -> jax.Array:
        """What delta lacks. With the sink's cotangent, those of a row's logits add up to lse's."""
        problem, T = self.problem, self.problem.sizes.T
        if not problem.has_all_keys:  # Then nothing is known of their sum.
            return jnp.zeros_like(totals)
        if problem.terms.sinks is not None:
            delta = self.delta[..., :T] * problem.terms.gain
            totals -= sink_weights(problem, self.result, T) * delta
        return jnp.where(self.result.lse == -jnp.inf, 0, totals - self.d_result.lse)

    def _along_rows(self, side: int, names: list[str]) -> dict[str, jax.Array]:
        """These sums for each query (side 0), and then dQ too, or for each key."""
        problem, tile = self.problem, self.reduction_tile(side, by_tile=False)
        B, N, length = problem.sizes.B, problem.sizes.N, problem.sizes[1 + side]
        per_row = jax.ShapeDtypeStruct((B, N, round_up(length, LARGEST_TILE)), jnp.float32)
        outputs: dict[str, Any] = dict.fromkeys(names, per_row)
        if side == 0:
            outputs[SCORE] = jax.ShapeDtypeStruct(problem.query.shape, self.dtype)
        schedule = (by_key if side else by_query)(problem, tile)
        sums = self.reduction(side, False, schedule, (B, N), outputs)
        return sums | {name: sums[name][..., :length] for name in names}

    def _of_bias(self) -> jax.Array:
        problem, tile = self.problem, self.reduction_tile(0, by_tile=True)
        bias = problem.terms.bias
        (rows, heads, T, S), sharers = bias.shape, _sharers(problem)
        filled = round_up(T, tile.queries), round_up(S, tile.keys)
        items = rows * heads * ceil_div(T, tile.queries) * ceil_div(S, tile.keys)
        count = sharers.shape[2]
        wished = ceil_div(_ENOUGH_ITEMS * self.device.cores, items)
        steps = ceil_div(count, max(min(wished, count // _FEWEST_STEPS), 1))
        parts = ceil_div(count, steps)
        sharers = np.pad(sharers, ((0, 0), (0, 0), (0, parts * steps - count)), constant_values=-1)
        sharers = np.concatenate(np.split(sharers, parts, axis=2))
        dtype = jnp.float32 if parts > 1 else limits.bias_dtype(bias.dtype)
        outputs = {"bias": jax.ShapeDtypeStruct((parts * rows, heads, *filled), dtype)}
        schedule = by_tile(problem, tile, sharers)
        sums = self.reduction(0, True, schedule, (parts * rows, heads), outputs)["bias"]
        return sums.reshape(parts, rows, heads, *filled)[..., :T, :S].sum(0).astype(bias.dtype)


def needs_reduction(problem: Problem) -> bool:
    """Whether a sweep must make dQ, or visits the queries anyway."""
    return problem.reproducible or bool(tables.wanted(problem))


def _sharers(problem: Problem) -> np.ndarray:
    """For each row and head of the bias, b * N + n of all that share it."""
    (rows, heads, *_), N = problem.terms.bias.shape, problem.sizes.N
    sizes, own = zip(*problem.terms.bias_batch, (N, heads), strict=True)
    order = np.argsort([size == 1 for size in own], kind="stable")
    numbers = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    return numbers.transpose(order).reshape(rows, heads, -1)
