"""Which of the backward kernel's ways to share the work, and to sum dQ, are the fastest.

The limits were measured on an H100. `BackwardPlan` knows which ways are possible.
"""

import dataclasses

from jflash._backends.hopper import costs, tuning
from jflash._backends.mosaic import folded_walks
from jflash._jax.numbers import ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side

#: What the queries, dO and dQ of one tile may take in all heads of a work tile. See `_drifts`.
_CACHED_BYTES = 128 * 1024
#: With more steps than this, `DqSum.IN_ORDER` starts work tiles too far apart to share the cache.
_LONG_CHAIN = 140
#: Up to so many parts of dQ for a tile of queries, turns pay: with groups of heads, and without.
_FEW_VISITS = 8
_SOME_VISITS = 20
#: The same under a mask that may bring an earlier work tile later to the same queries.
_FEWEST_VISITS = 4
#: Past this many, the reduction kernel only ties above head size 192, and takes time to compile.
_REDUCED_VISITS = 12
#: How much longer a step takes in folded walks, and in walks that drift.
_FOLDED = 1.04
_DRIFTING = 1.4


def parts_of_a_group(problem: Problem, schedule: Schedule, cores: int) -> int:
    """Among how many work tiles to share the query heads of a GQA group."""
    _, _, _, N, K, *_ = problem.sizes

    def time(parts: int) -> float:
        slowdown = Choices(problem, schedule, K * parts, cores).slowdown
        return costs.backward(problem, schedule.tile, parts, cores, slowdown)

    return min((parts for parts in range(1, N // K + 1) if N // K % parts == 0), key=time)


@dataclasses.dataclass(frozen=True)
class Choices:
    """For a kernel that makes `heads` heads of dK and dV on this many multiprocessors."""

    problem: Problem
    schedule: Schedule
    heads: int
    cores: int

    @property
    def gains_by_turns(self) -> bool:
        """Whether dQ's parts should take turns, to save zeroing the accumulator and finishing it.

        That slows each step, and far more so where blocks reach the same queries at the same time.
        Under a causal mask, a window or a layout, they come a few steps apart.
        """
        if self._is_triangle and self._query_heads > 1:  # Here, too many steps apart.
            return self._visits <= _FEW_VISITS and not self._drifts
        return self._has_layout or (self._has_band and self._may_be_short(_SOME_VISITS))

    @property
    def gains_by_order(self) -> bool:
        """Whether they should take turns in a fixed order, in which other heads fill the waits."""
        B, _, S, *_ = self.problem.sizes
        # At the launch, each work tile waits for all earlier ones of its head. Up to three will do.
        has_heads_enough = B * self.heads * min(ceil_div(S, 128), 3) > self.cores
        if not has_heads_enough or not self._is_short_chain:
            return False
        if self._has_band:
            return self._is_triangle and self._query_heads > 1 and self._visits <= _FEW_VISITS
        has_whole_rows = self.schedule.rest is None and not self.problem.visibility.has_documents()
        return self._visits <= (_SOME_VISITS if has_whole_rows else _FEWEST_VISITS)

    @property
    def gains_by_reduction(self) -> bool:
        """Whether two more products cost less than adding dQ's parts, one for every 64 keys."""
        B, T, _, N, _, H, Hv = self.problem.sizes
        fills_the_gpu = B * N * ceil_div(T, 128) >= self.cores
        pays = H <= 192 or self._may_be_short(_REDUCED_VISITS)
        return H > 128 and Hv <= H and pays and fills_the_gpu and tuning.is_plain(self.problem)

    @property
    def gains_by_folding(self) -> bool:
        """Whether `FoldedWalks` should keep the blocks at the same queries."""
        return self._is_triangle and (self._drifts or self._query_heads > 2)

    @property
    def slowdown(self) -> float:
        """Of a step, through what the blocks do not find in the L2 cache, or through folding."""
        _, T, S, N, K, *_ = self.problem.sizes
        # Parts of dK and dV for fewer heads, or for more keys, would outgrow dQ's accumulator.
        if not self._drifts or self._query_heads <= 2 or S > T:
            return 1
        can_take_turns = tuning.backward(self.problem, makes_dq=True).dq_stages > 0
        is_chained = self.problem.reproducible and can_take_turns
        if not self._is_triangle or (is_chained and not self._is_short_chain):
            return _DRIFTING
        # An odd group could avoid folding only as single heads, which would triple the memory.
        return 1 if N // K % 2 else _FOLDED

    def _may_be_short(self, most_visits: int) -> bool:
        """Whether `_visits` are at most these. Documents and layouts count as short."""
        is_sparse = self.problem.visibility.has_documents() or self._has_layout
        return is_sparse or self._visits <= most_visits

    @property
    def _drifts(self) -> bool:
        """Whether a tile of queries leaves the L2 cache between the visits of two neighbours.

        Under a band, their walks begin a tile or two apart, and a tile takes a step for each head.
        """
        tile_bytes = 64 * costs.query_bytes(self.problem)
        return self._has_band and self._query_heads * tile_bytes > _CACHED_BYTES

    @property
    def _has_band(self) -> bool:
        return folded_walks.has_band(self.problem.visibility.mask)

    @property
    def _has_layout(self) -> bool:
        return self.problem.visibility.block_size() is not None

    @property
    def _is_triangle(self) -> bool:
        return folded_walks.is_triangle(self.problem, self.schedule)

    @property
    def _is_short_chain(self) -> bool:
        steps = costs.Walks.of(self.problem, self.schedule.tile, Side.KEY).mean * self._query_heads
        return steps <= _LONG_CHAIN

    @property
    def _visits(self) -> float:
        """How many tiles of 128 keys a tile of queries meets, on average."""
        return costs.Walks.of(self.problem, TileShape(64, 128), Side.QUERY).mean

    @property
    def _query_heads(self) -> int:
        return self.problem.sizes.N // self.heads
