"""Tile sizes and pipeline depths, by head size.

A block has 227 KiB of shared memory, and 512 registers a thread to share among its warpgroups.
ptxas keeps 26 of a warpgroup's registers from its accumulators. docs/design.md gives the reasons.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends.gpu import tables
from jflash._backends.gpu.limits import bias_dtype
from jflash._backends.mosaic.pack_gqa import Packing
from jflash._jax.numbers import ceil_div, round_up
from jflash._masks import atoms
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Sizes

#: What is left beside the barriers and the announcements of items.
_SHARED_BYTES = 225 * 1024


class Forward(NamedTuple):
    """The forward kernel's shape.

    Attributes:
      warpgroups: That compute, with 64 queries each.
      keys: In a tile.
      query_in_registers: Whether queries leave shared memory at the start of their item.
      query_stages: How many items' queries shared memory holds.
      take_turns: Whether the warpgroups start their products in turn, so that one's softmax
        runs under another's products.
      staging_columns: Of the buffer through which a warpgroup stores its output and
        the output's remainder. Packs need none.
      stages: How many tiles of keys and of values shared memory holds.
      bias_stages: How many tiles of a bias.
      has_gauge: Whether a product with a constant sums the rounded weights, for the remainder.
      gauge_beside_values: Whether that is part of the product with the values, which is faster.
      skips_rescaling: Whether a warp branches around the rescaling where no reference moves.
    """

    warpgroups: int
    keys: int
    query_in_registers: bool = False
    query_stages: int = 1
    take_turns: bool = False
    staging_columns: int = 128
    stages: int = 2
    bias_stages: int = 2
    has_gauge: bool = False
    gauge_beside_values: bool = False
    skips_rescaling: bool = True

    @property
    def tile(self) -> TileShape:
        return TileShape(64 * self.warpgroups, self.keys)

    def shared_bytes(self, problem: Problem) -> int:
        (H, Hv), queries = _row_bytes(problem.sizes), self.tile.queries
        own = queries * (self.query_stages * H + 2 * self.staging_columns)
        own += 8 * 128 * self.gauge_is_apart  # Eight lines of shared memory.
        streamed = self.stages * self.keys * (H + Hv + 128 * self.gauge_beside_values)
        return own + streamed + _term_bytes(problem, self, self.tile)

    @property
    def gauge_is_apart(self) -> bool:
        return self.has_gauge and not self.gauge_beside_values

    @property
    def prefetches_queries(self) -> bool:
        """Whether the next item's queries can arrive while this item runs."""
        return self.query_in_registers or self.query_stages > 1

    @property
    def registers(self) -> tuple[int, int]:
        """Of each computing warpgroup, and of the producer."""
        return (240, 24) if self.warpgroups <= 2 else (160, 32)


class Backward(NamedTuple):
    """The backward kernel's shape. A tile has 64 queries.

    Attributes:
      keys: In a tile. With 128, each of two warpgroups makes dK and dV for 64 of them. With 64,
        one makes dV and the other dK.
      makes_dq: If not, there is no warpgroup for that, and the others have its registers.
      overlaps: Whether a warpgroup's registers hold the scores and dP together.
      holds_keys: Whether they also hold its keys and values.
      sends_float16: Whether dV's warpgroup sends the weights to dK's as float16, for three more
        bits than bfloat16 has. That is faster than sending a remainder.
      stages: How many tiles of queries and of dO shared memory holds.
      bias_stages: How many tiles of a bias.
      key_stages, value_stages: How many items' keys and values it holds.
      exchange_stages: How many tiles of dS it holds.
      dq_stages: How many pieces of dQ it holds for TMA to add. With none, the threads add them.
      dq_columns: In a piece of dQ.
      staging_columns: Of the buffer through which a warpgroup stores dK and dV.
      registers: Of each warpgroup that makes dK or dV, of dQ's, and of the producer.
    """

    keys: int
    makes_dq: bool = True
    overlaps: bool = False
    holds_keys: bool = False
    sends_float16: bool = False
    stages: int = 2
    bias_stages: int = 2
    key_stages: int = 1
    value_stages: int = 1
    exchange_stages: int = 2
    dq_stages: int = 2
    dq_columns: int = 64
    staging_columns: int = 64
    registers: tuple[int, int, int] = (208, 64, 32)

    @property
    def tile(self) -> TileShape:
        return TileShape(64, self.keys)

    @property
    def weight_factor(self) -> float:
        """The kernel's weights are this much too large. Float16 then holds them from 1e-11 to 3."""
        return 2.0**14 if self.sends_float16 else 1.0

    def stores_dq(self, problem: Problem) -> bool:
        """Whether one tile has all keys, so that dQ needs no sum, and there is room to stage it."""
        return not problem.is_unrounded and self.keys >= problem.sizes.S and self.dq_stages > 0

    def shared_bytes(self, problem: Problem) -> int:
        H, Hv = _row_bytes(problem.sizes)
        held = self.keys * (self.key_stages * H + self.value_stages * Hv)
        held += self.stages * 64 * (H + Hv)
        own = self.keys * 2 * self.staging_columns + round_up(self.stages * 512, 1024)
        own += 64 * 128 * (self.keys == 64)
        if self.makes_dq:
            own += self.exchange_stages * self.keys * 128 + self.dq_stages * self.dq_columns * 256
        return own + held + _term_bytes(problem, self, self.tile)


class Sweep(NamedTuple):
    """The sweep kernel's shape. A tile has 128 rows.

    Attributes:
      by_tile: Whether an item is a tile of the bias, and not a row of tiles.
      columns: In a tile.
      stages: How many tiles of the columns' two tensors shared memory holds.
      row_stages: The same for the rows'.
      bias_stages: How many tiles of a bias.
    """

    by_tile: bool
    columns: int
    stages: int
    row_stages: int
    bias_stages: int

    def tile(self, side: int) -> TileShape:
        """With queries (side 0) or keys (side 1) as its rows."""
        return TileShape(self.columns, 128) if side else TileShape(128, self.columns)

    def shared_bytes(self, problem: Problem) -> int:
        rows = self.row_stages * 128 + self.stages * self.columns
        terms = _term_bytes(problem, self, self.tile(0), more_tables=4)
        return rows * sum(_row_bytes(problem.sizes)) + terms


Config = TypeVar("Config", Forward, Backward, Sweep)


def forward(problem: Problem) -> Forward:
    sizes, block = problem.sizes, problem.visibility.block_size()
    is_plain = _is_plain(problem)
    if packing := Packing.of(problem):
        problem = jax.eval_shape(packing.problem, problem)
        keys = 128 if max(sizes.H, sizes.Hv) <= 128 else 64
        best = Forward(ceil_div(packing.rows, 64), keys, query_stages=2, staging_columns=0)
    elif sizes.Hv > 128 or sizes.H > 192:
        best = Forward(2, keys=64, take_turns=True)
    elif sizes.H > 128:
        best = Forward(2, keys=128, take_turns=True, staging_columns=64)
    elif max(sizes.H, sizes.Hv) > 64 and is_plain:
        best = Forward(2, keys=128, query_in_registers=True)
    elif max(sizes.H, sizes.Hv) > 64:
        best = Forward(2, keys=128, query_stages=2, take_turns=True)
    elif not is_plain:
        best = Forward(2, keys=128, query_in_registers=True, take_turns=True)
    # Small heads are bound by the softmax, which a third warpgroup hides better. Its taller
    # tiles waste more at the end of a short sequence, along the diagonal, and across blocks.
    elif sizes.T > 2048 and sizes.S > 128 and (block is None or block[0] % 192 == 0):
        best = Forward(3, keys=128, query_stages=2, take_turns=True)
    else:
        best = Forward(2, keys=128, query_in_registers=True, query_stages=4, stages=4)
    is_small = max(sizes.H, sizes.Hv) <= 64 and not packing
    if is_small and sizes.S > 512 and not problem.is_for_backward:
        # Here the branch costs more than it saves: it parts the exponentials from the other work.
        is_unmasked = not list(atoms(problem.visibility.mask))
        take_turns = not is_plain or (best.warpgroups == 2 and is_unmasked)
        best = best._replace(skips_rescaling=False, take_turns=take_turns)
    if is_plain and problem.visibility.has_only_ranges():  # Tables need whole words of keys.
        tiles = ceil_div(sizes.S, best.keys)
        best = best._replace(keys=round_up(ceil_div(sizes.S, tiles), 16))
    if problem.wants_out_correction:
        best = best._replace(has_gauge=True, gauge_beside_values=sizes.Hv in (64, 128))
    savings = {
        "stages": 2,
        "gauge_beside_values": False,
        "staging_columns": 64,
        "query_stages": 1,
        "keys": 64,
    }
    last = [("bias_stages", 1), ("stages", 1)]
    return _fitted(problem, best, [*savings.items(), *last])


def backward(problem: Problem, makes_dq: bool) -> Backward:
    sizes = problem.sizes
    if max(sizes.H, sizes.Hv) <= 64:
        # Without dQ, ptxas before 13.1 can put dS into the registers that hold the keys.
        best = Backward(
            128, overlaps=True, holds_keys=makes_dq, stages=4, key_stages=2, value_stages=2
        )
    elif max(sizes.H, sizes.Hv) <= 128:
        best = Backward(keys=128, overlaps=not makes_dq, staging_columns=128)
        if sizes.T * sizes.N <= 512 * sizes.K:  # Short items would mostly wait for their keys.
            best = best._replace(key_stages=2, dq_stages=1, staging_columns=64)
    else:
        best = Backward(keys=64, key_stages=2, value_stages=2, dq_stages=0, registers=(208, 72, 24))
        if _is_plain(problem):  # The terms need the registers of the producer and of a wider dQ.
            best = best._replace(dq_columns=128 if sizes.H > 192 else 64, registers=(192, 96, 32))
        # With these terms, all that a row sends may lie outside float16's range.
        terms = problem.terms
        if all(x is None for x in (terms.sinks, terms.soft_cap, terms.score_mod)):
            best = best._replace(sends_float16=problem.query.dtype == jnp.bfloat16)
    if not makes_dq:
        best = best._replace(makes_dq=False, registers=(240, 0, 24))
    order = "value_stages", "key_stages", "bias_stages", "exchange_stages", "dq_stages", "stages"
    return _fitted(problem, best, [("staging_columns", 64), *((name, 1) for name in order)])


def sweep(problem: Problem, by_tile: bool) -> Sweep:
    sizes, terms = problem.sizes, problem.terms
    # A tile of 128 columns leaves no registers for derivatives, or for a wide dQ.
    is_wide = terms.soft_cap is None and terms.score_mod is None and not tables.wanted(problem)
    columns = 128 if is_wide and (by_tile or sizes.H <= 128) else 64
    best = Sweep(by_tile, columns, stages=2, row_stages=2, bias_stages=1 if by_tile else 2)
    order = ("columns", "row_stages") if by_tile else ("row_stages", "columns")
    savings = [(name, 64 if name == "columns" else 1) for name in (*order, "bias_stages", "stages")]
    return _fitted(problem, best, [*savings, ("columns", 32)])


def _is_plain(problem: Problem) -> bool:
    return not problem.terms.change_logits and problem.terms.dropout is None


def _fitted(problem: Problem, config: Config, savings: Iterable[tuple[str, int]]) -> Config:
    """Lowers one field after another until the terms fit into shared memory."""
    for name, most in savings:
        if config.shared_bytes(problem) > _SHARED_BYTES:
            config = config._replace(**{name: min(getattr(config, name), most)})
    return config


def _row_bytes(sizes: Sizes) -> tuple[int, int]:
    return 2 * round_up(sizes.H, 64), 2 * round_up(sizes.Hv, 64)


def _term_bytes(problem: Problem, config: Any, tile: TileShape, more_tables: int = 0) -> int:
    terms = problem.terms
    words = config.stages * (len(tables.of(terms)) + more_tables) * max(tile.queries, tile.keys)
    scores = config.bias_stages * tile.queries * tile.keys
    bias = scores * bias_dtype(terms.bias.dtype).itemsize if terms.has_matrix_bias else 0
    return round_up(4 * words, 1024) + bias
