"""The XLA back end: the tiled algorithm as `lax` loops over the schedule. It runs anywhere.

One step takes a tile of scores for all heads of a few batch rows, which therefore share a walk.
On a CPU, those whose masks differ go one by one.
"""

import dataclasses
from contextlib import AbstractContextManager

import jax

from jflash._backends import gathered
from jflash._backends.base import Backend, ForwardLaunch, Pass
from jflash._backends.gathered import Route
from jflash._backends.xla.backward import backward
from jflash._backends.xla.forward import forward
from jflash._jax.numbers import ceil_div, is_symbolic, largest_divisor, power_of_two, round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._problem.terms import TERM_NAMES
from jflash._schedule.walks import TileShape
from jflash._sizes import Side


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    """With `is_differentiable`, JAX can differentiate both passes, in either mode, at some cost."""

    name = "xla"
    score_terms = TERM_NAMES

    def unsupported(self, problem: Problem, which: Pass) -> str | None:
        return None

    def head_multiple_for(self, problem: Problem) -> int:
        """XLA would fuse a product of single numbers with the subtraction of its own rounding."""
        return 2 if problem.sizes.H <= 1 else 1

    def forward(self, problem: Problem) -> Result:
        if gathered.route(problem, self.device, problem.is_for_backward) is Route.BY_QUERY:
            return gathered.forward_on_copies(self, problem)
        with _precision_of(problem):
            return forward(problem, self.tile(problem), self.is_differentiable)

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        if gathered.route(problem, self.device, is_training=True) is Route.BY_QUERY:
            return gathered.backward_on_copies(self, problem, result, d_result)
        tile = self.tile(problem)
        products_round = self.device.platform != "cpu"
        with _precision_of(problem):
            return backward(problem, result, d_result, tile, self.is_differentiable, products_round)

    def forward_launch(self, problem: Problem) -> ForwardLaunch:
        if gathered.route(problem, self.device, problem.is_for_backward) is Route.BY_QUERY:
            return gathered.launch_of(problem, Route.BY_QUERY)
        tile = self.tile(problem)
        heads = min(tile.heads, problem.sizes.N // problem.sizes.K)
        return ForwardLaunch((heads * tile.queries, tile.keys), heads)

    def tile(self, problem: Problem) -> TileShape:
        B, T, S, N, K, H, _ = problem.sizes
        # A CPU wants a step's scores in its cache. An accelerator wants few, large steps.
        on_cpu = self.device.platform == "cpu"
        scores = 2**19 if on_cpu else 2**26
        edge = (512 if min(T, S) > 2048 else 256) if on_cpu else 1024
        if problem.batch_invariant:  # XLA orders a product's sums by its shape.
            _, by_head = problem.visibility.varies()
            return TileShape(*((32, 256) if on_cpu else (128, 1024)), 1, 1 if by_head else N)
        if (sequences := problem.visibility.sequences) is not None:
            # Each sequence starts a tile, so tiles should not be far larger than the mean one.
            sequences = 1 if is_symbolic(sequences) else max(sequences, 1)
            mean_keys = S if problem.kv.is_paged else ceil_div(S, sequences)
            queries = 1 if problem.visibility.has_single_queries else _for_mean(T, T // sequences)
            _, by_head = problem.visibility.varies()
            heads = 1 if by_head and on_cpu else N
            return TileShape(min(queries, edge), min(_for_mean(S, mean_keys), edge), 1, heads)
        queries = _even_share(T, edge)
        keys = _even_share(S, edge * min(edge // queries, 8))  # Few queries leave room for more.
        if on_cpu and (block := problem.visibility.block_size()):
            queries = min(_fitting(block[Side.QUERY], edge), T)
            keys = min(_fitting(block[Side.KEY], edge), S)
        # Those that go one by one skip their own hidden tiles, and not only those of all.
        can_skip = on_cpu and (queries < T or keys < S)
        by_row, by_head = (can_skip and each for each in problem.visibility.varies())
        heads = 1 if by_head else N
        batch = 1 if by_row else _even_share(B, max(scores // (heads * queries * keys), 1))
        if problem.kv.is_latent:
            # Few queries make few scores, and a step would gather the whole cache.
            gathered = 2**21 if on_cpu else 2**24
            batch = _even_share(B, min(batch, max(gathered // (keys * K * H), 1)))
        if (bias := problem.terms.bias) is not None and 1 < len(bias) < B:
            # A step's batch rows must share one row of the bias, or have neighbouring ones.
            run, _ = problem.terms.bias_batch[-1]
            batch = largest_divisor(run, batch)
        return TileShape(queries, keys, batch, heads)


def _precision_of(problem: Problem) -> AbstractContextManager[None]:
    return jax.default_matmul_precision(problem.precision.name.lower())


def _for_mean(total: int, mean: int) -> int:
    """A tile's edge for packed sequences of this mean length."""
    return min(max(power_of_two(mean), 32), total)


def _fitting(block: int, most: int) -> int:
    """A tile's edge that lines up with blocks. Below 64, steps cost more than skipping saves."""
    if block < 64:
        return round_up(128, block)
    return next((edge for edge in range(most, 63, -1) if block % edge == 0), most)


def _even_share(total: int, most: int) -> int:
    """The size of each of the fewest equal parts, of at most `most`, that cover `total`."""
    return ceil_div(total, ceil_div(total, most))
