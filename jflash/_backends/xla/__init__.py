"""The XLA back end: the tiled algorithm as `lax` loops over the schedule. It runs anywhere.

One step takes a tile of scores for all heads of a few batch rows, which therefore share a walk.
On a CPU, those whose masks differ go one by one.
"""

import dataclasses
from typing import Any

import jax

from jflash._backends.base import Backend, Pass
from jflash._backends.xla.backward import backward
from jflash._backends.xla.forward import forward
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import TileShape


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    """With `is_differentiable`, JAX can differentiate both passes, in either mode, at some cost."""

    name = "xla"

    def unsupported(self, problem: Problem, which: Pass) -> str | None:
        return None

    def forward(self, problem: Problem) -> Result:
        with _precision_of(problem):
            return forward(problem, self.tile(problem), self.is_differentiable)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        tile, products_round = self.tile(problem), self.device.platform != "cpu"
        with _precision_of(problem):
            return backward(problem, result, d_result, tile, self.is_differentiable, products_round)

    def tile(self, problem: Problem) -> TileShape:
        B, T, S, N, *_ = problem.sizes
        # A CPU wants a step's scores in its cache. An accelerator wants few, large steps.
        on_cpu, side, scores = self.device.platform == "cpu", 1024, 2**26
        if on_cpu:
            side, scores = 512 if min(T, S) > 2048 else 256, 2**19
        queries = _even_share(T, side)
        keys = _even_share(S, side * min(side // queries, 8))
        if on_cpu and (block := problem.visibility.block_size()):
            queries, keys = min(_fitting(block[0], side), T), min(_fitting(block[1], side), S)
        can_skip = on_cpu and (queries < T or keys < S)
        by_row, by_head = (can_skip and each for each in problem.visibility.varies())
        heads = 1 if by_head else N
        batch = 1 if by_row else _even_share(B, max(scores // (heads * queries * keys), 1))
        if (bias := problem.terms.bias) is not None and 1 < len(bias) < B:
            # A step's batch rows must share one row of the bias, or have neighbouring ones.
            run, _ = problem.terms.bias_batch[-1]
            batch = next(size for size in range(batch, 0, -1) if run % size == 0)
        return TileShape(queries, keys, batch, heads)


def _precision_of(problem: Problem) -> Any:
    return jax.default_matmul_precision(problem.precision.name.lower())


def _fitting(block: int, most: int) -> int:
    """A tile's side that lines up with blocks. Below 64, steps cost more than skipping saves."""
    if block < 64:
        return round_up(128, block)
    return next((side for side in range(most, 63, -1) if block % side == 0), most)


def _even_share(total: int, most: int) -> int:
    """The size of each of the fewest equal parts, of at most `most`, that cover `total`."""
    return ceil_div(total, ceil_div(total, most))
