"""Estimates of a launch's time in microseconds, for choices that depend on the whole shape.

The constants were fitted on an H100.
"""

import math
from typing import NamedTuple

import numpy as np

from jflash._jax.numbers import ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side

#: Of one multiprocessor, and of the memory.
_FLOP = 5e6
_BYTES = 2.5e6
_LAUNCH = 2.5
#: How many bytes all multiprocessors can share in the L2 cache.
_CACHE = 25e6
#: What it costs to combine splits, in steps: once, and for each row of tiles that a block serves.
_COMBINE_COST = 6
_COMBINE_COST_A_ROW = 3


class Walks(NamedTuple):
    """One head's work tiles: how many they are, and their mean and greatest number of steps."""

    work_tiles: int
    mean: float
    longest: float

    @classmethod
    def of(cls, problem: Problem, tile: TileShape, side: Side) -> "Walks":
        """With this side as their rows. Of the masks, only the static reach counts."""
        rows, columns = problem.sizes.lengths[side], problem.sizes.lengths[side.other]
        height, width = tile[side], tile[side.other]
        whole = ceil_div(columns, width)
        # What a row of tiles visits beyond a slanted edge, on average.
        edge = (height + width - math.gcd(height, width)) / 2
        left, right = problem.visibility.mask.reach()
        longest = min(whole, max((left + right + 2 * edge) / width, 1))
        mean = longest
        if min(left, right) < math.inf:
            mean = (max(columns - rows / 2, columns / 2) + min(left, right) + edge) / width
        return cls(ceil_div(rows, height), min(mean, longest), longest)

    def time(self, heads: int, cores: int, step: float, between: float) -> float:
        """Of the busiest block, given that of a step, and what a work tile takes besides."""
        mean, longest = (x * step + between for x in (self.mean, self.longest))
        for_each_block = self.work_tiles * heads / cores
        if self.mean > 0.9 * self.longest:
            return math.ceil(for_each_block) * longest
        return max((for_each_block + 0.2) * mean, longest)


def forward(problem: Problem, tile: TileShape, cores: int) -> float:
    """For head sizes below 128, where the softmax weighs as much as the products."""
    B, _, _, N, _, H, Hv = problem.sizes
    products = 2 * tile.queries * (H + Hv) / _FLOP
    # A third warpgroup fills the gaps that two leave, but has no registers to overlap its own.
    softmax, between = (0.0077, 1.65) if tile.queries == 128 else (0.0093, 2.7)
    step = tile.keys * max(products, softmax)
    return Walks.of(problem, tile, Side.QUERY).time(B * N, cores, step, between)


def stream_k_slowdown(problem: Problem, tile: TileShape, side: Side) -> float:
    """How much longer a step takes if each row of tiles of this side reads its columns alone.

    Under stream-K they do, where whole rows would share them through the L2 cache.
    """
    B, T, S, N, K, H, Hv = problem.sizes
    if problem.sizes.lengths[side] <= tile[side]:
        return 1
    if side == Side.KEY:
        return 2 if B * T * N * query_bytes(problem) > _CACHE else 1
    is_shared_by_a_team = N // K % 2 == 0
    return 2 if B * S * K * 2 * (H + Hv) > _CACHE and not is_shared_by_a_team else 1


def stream_k_pays(
    schedule: Schedule, batch: int, heads: int, cores: int, tiles: int, slowdown: float
) -> bool:
    """Whether Stream-K beats whole rows, by the steps of the busiest block.

    A traced walk counts as all `tiles`. A step of a split takes `slowdown` times as long.
    """
    counts = schedule.walks.count
    if not isinstance(counts, np.ndarray):
        counts = np.full(counts.shape, tiles)
    rows_a_block = batch * heads * counts.shape[2] / cores
    fair_share = rows_a_block * counts.mean()
    in_splits = slowdown * fair_share + _COMBINE_COST + _COMBINE_COST_A_ROW * rows_a_block
    in_whole_rows = max(counts.max(), math.ceil(rows_a_block) * counts.min(), fair_share)
    return bool(in_splits < 0.9 * in_whole_rows)


def query_bytes(problem: Problem) -> int:
    """What the backward kernel touches for each query of a head: Q, dO, and dQ in float32."""
    *_, H, Hv = problem.sizes
    return 2 * H + 2 * Hv + 4 * H


def backward_step(problem: Problem, tile: TileShape) -> float:
    *_, H, Hv = problem.sizes
    return max(2 * tile.queries * tile.keys * (3 * H + 2 * Hv) / _FLOP, 0.85)


def backward(problem: Problem, tile: TileShape, parts: int, cores: int, slowdown: float) -> float:
    """If the query heads of each GQA group are split into this many parts."""
    B, _, S, N, K, H, Hv = problem.sizes
    step = backward_step(problem, tile) * slowdown
    walks = Walks.of(problem, tile, Side.KEY)
    time = walks.time(B * K * parts, cores, step * N / (K * parts), between=step + 1)
    if parts > 1:  # They are written and read in float32.
        time += 2 * _LAUNCH + 8 * parts * B * S * K * (H + Hv) / _BYTES
    return time
