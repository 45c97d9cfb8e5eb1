"""The gradients that the sweep kernel makes: a reproducible dQ, and those of the score terms."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import sink_weights
from jflash._backends.hopper import tables, terms, tuning, work
from jflash._backends.hopper.launch import Role, launch
from jflash._backends.hopper.masking import Tests
from jflash._backends.hopper.ring import Ring, Tensor, landing_barrier
from jflash._backends.hopper.score_mod import KEY
from jflash._backends.hopper.sweep_kernel import TOTAL, WEIGHTED, Inputs, Kernel, Shared
from jflash._backends.hopper.terms import SCORE
from jflash._problem import Gradients, Problem, Result
from jflash._schedule import Schedule, by_key, by_query, by_tile
from jflash._static import StaticFloat, ceil_div, round_up

#: The rows that share a tile of the bias are split until each multiprocessor has this many items,
_ENOUGH_ITEMS = 8
#: but into parts of no fewer than this, as each part's sum takes memory.
_FEWEST_STEPS = 16


def makes_d_query(problem: Problem) -> bool:
    """Whether it must, or visits the queries anyway."""
    return problem.reproducible or bool(tables.wanted(problem))


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """`lse` and `delta` are [B, N, T in whole tiles of 128], as the backward kernel takes them."""

    problem: Problem
    result: Result
    d_result: Result
    lse: jax.Array
    delta: jax.Array
    multiprocessors: int

    def gradients(self) -> Gradients:
        problem, found = self.problem, {}
        wanted = tables.wanted(problem)
        of_queries, of_keys = (
            [x.name for x in wanted if (x.kind == KEY) == side] for side in (0, 1)
        )
        if makes_d_query(problem):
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
        if problem.terms.sinks is not None:
            delta = self.delta[..., :T] * problem.terms.gain
            totals -= sink_weights(problem, self.result, T) * delta
        totals *= self.result.rescale
        return jnp.where(self.result.lse == -jnp.inf, 0, totals - self.d_result.lse)

    def _along_rows(self, side: int, names: list[str]) -> dict[str, jax.Array]:
        """These sums for each query (side 0), and then dQ too, or for each key."""
        problem, config = self.problem, tuning.sweep(self.problem, by_tile=False)
        B, N, length = problem.sizes.B, problem.sizes.N, problem.sizes[1 + side]
        per_row = jax.ShapeDtypeStruct((B, N, round_up(length, 128)), jnp.float32)
        outputs: dict[str, Any] = dict.fromkeys(names, per_row)
        if side == 0:
            outputs[SCORE] = jax.ShapeDtypeStruct(problem.query.shape, problem.query.dtype)
        schedule = (by_key if side else by_query)(problem, config.tile(side))
        sums = self._run(config, side, schedule, (B, N), outputs)
        return sums | {name: sums[name][..., :length] for name in names}

    def _of_bias(self) -> jax.Array:
        problem, config = self.problem, tuning.sweep(self.problem, by_tile=True)
        bias, tile = problem.terms.bias, config.tile(0)
        (rows, heads, T, S), sharers = bias.shape, _sharers(problem)
        filled = round_up(T, tile.queries), round_up(S, tile.keys)
        items, count = rows * heads * math.prod(filled) // math.prod(tile), sharers.shape[2]
        wished = ceil_div(_ENOUGH_ITEMS * self.multiprocessors, items)
        steps = ceil_div(count, max(min(wished, count // _FEWEST_STEPS), 1))
        parts = ceil_div(count, steps)
        sharers = np.pad(sharers, ((0, 0), (0, 0), (0, parts * steps - count)), constant_values=-1)
        sharers = np.concatenate(np.split(sharers, parts, axis=2))
        dtype = jnp.float32 if parts > 1 else tuning.bias_dtype(bias.dtype)
        outputs = {"bias": jax.ShapeDtypeStruct((parts * rows, heads, *filled), dtype)}
        schedule = by_tile(problem, tile, sharers)
        sums = self._run(config, 0, schedule, (parts * rows, heads), outputs)["bias"]
        return sums.reshape(parts, rows, heads, *filled)[..., :T, :S].sum(0).astype(bias.dtype)

    def _run(
        self, config: tuning.Sweep, side: int, schedule: Schedule, items: Any, outputs: Any
    ) -> Any:
        problem, tile = self.problem, schedule.tile
        queue = work.Queue.of(schedule, items[0], items[1], self.multiprocessors)
        length = round_up(problem.sizes.T, tile.queries)
        per_query = {"lse": self.lse[..., :length], "delta": self.delta[..., :length]}
        operands = terms.Operands.of(problem, tile, side, **per_query)
        tensors = (problem.query, self.d_result.out), (problem.key, problem.value)
        pairs = [
            (Tensor.of(first, padding, size), Tensor.of(second, padding, size))
            for (first, second), padding, size in zip(
                tensors, problem.padding(), tile, strict=False
            )
        ]

        def rings(stages: int, rows: int) -> tuple[Ring, ...]:
            sizes, dtype = problem.sizes[-2:], problem.query.dtype
            return tuple(Ring.of_loads(stages, rows, size, dtype, readers=2) for size in sizes)

        def roles(inputs: Inputs, outputs: Any, shared: Shared, counter: Any) -> list[Role]:
            return Kernel(config, queue, counter, inputs, outputs, shared).roles()

        # Only dQ takes an item's scale, and the items of a bias are not the batch's.
        scaled = dataclasses.replace(problem, scale=StaticFloat(1)) if config.by_tile else problem
        sums, _ = launch(
            "jflash_bias" if config.by_tile else "jflash_sweep",
            roles,
            Inputs(
                pairs[side],
                pairs[1 - side],
                Tests.of(schedule),
                operands,
                queue.tables(scaled, schedule),
            ),
            outputs,
            Shared(
                rings(config.row_stages, 128),
                rings(config.stages, config.columns),
                operands.rings(config.stages, config.bias_stages, readers=2, bias_readers=2),
                work.announcements(readers=2),
                landing_barrier(),
            ),
            updated=queue.new_counter(),
            warpgroups=3,
            blocks=queue.blocks,
        )
        return sums


def _sharers(problem: Problem) -> np.ndarray:
    """For each row and head of the bias, b * N + n of all that share it."""
    (rows, heads, *_), N = problem.terms.bias.shape, problem.sizes.N
    sizes, own = zip(*problem.terms.bias_batch, (N, heads), strict=True)
    order = np.argsort([size == 1 for size in own], kind="stable")
    numbers = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    return numbers.transpose(order).reshape(rows, heads, -1)
