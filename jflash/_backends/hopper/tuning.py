"""Tile sizes and pipeline depths, by head size.

A block has 227 KiB of shared memory, and 512 registers a thread to share among its warpgroups.
ptxas keeps 26 of a warpgroup's registers from its accumulators. docs/kernels.md gives the reasons.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends.gpu import tables
from jflash._backends.gpu.limits import bias_dtype
from jflash._backends.mosaic.pack_gqa import PackGqa
from jflash._jax.numbers import ceil_div, round_up
from jflash._masks import atoms
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Side, Sizes

#: What is left beside the barriers and the announcements of work tiles.
_SHARED_BYTES = 225 * 1024


class ForwardConfig(NamedTuple):
    """The forward kernel's shape.

    Attributes:
      warpgroups: The consumers, with 64 queries each.
      keys: In a tile.
      query_in_registers: Whether queries leave shared memory at the start of their work tile.
      query_stages: How many work tiles' queries shared memory holds.
      ping_pong: Whether the warpgroups start their products in turn, so that one takes its
        softmax while another's products run.
      staging_columns: Of the buffer through which a warpgroup stores its output and the output
        correction. GQA packing needs none.
      stages: How many tiles of keys and of values shared memory holds.
      bias_stages: How many tiles of a bias.
      has_gauge: Whether a product with a constant sums the rounded weights, for the output
        correction. See `forward_kernel._gauge`.
      gauge_beside_values: Whether that is part of the product with the values, which is faster.
      skips_rescaling: Whether a warp branches around the rescaling where no reference moves.
    """

    warpgroups: int
    keys: int
    query_in_registers: bool = False
    query_stages: int = 1
    ping_pong: bool = False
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
        H, Hv = _row_bytes(problem.sizes)
        own = self.tile.queries * (self.query_stages * H + 2 * self.staging_columns)
        own += 8 * 128 * self.gauge_is_apart  # Eight lines of shared memory.
        streamed = self.stages * self.keys * (H + Hv + 128 * self.gauge_beside_values)
        return own + streamed + _term_bytes(problem, self, self.tile)

    @property
    def gauge_is_apart(self) -> bool:
        return self.has_gauge and not self.gauge_beside_values

    @property
    def prefetches_queries(self) -> bool:
        """Whether the next work tile's queries can arrive while this one runs."""
        return self.query_in_registers or self.query_stages > 1

    @property
    def registers(self) -> tuple[int, int]:
        """Of each consumer, and of the producer."""
        return (240, 24) if self.warpgroups <= 2 else (160, 32)


class BackwardConfig(NamedTuple):
    """The backward kernel's shape. A tile has 64 queries.

    Attributes:
      keys: In a tile. With 128, each of two warpgroups makes dK and dV for 64 of them. With 64,
        one makes dV and the other dK.
      makes_dq: If not, there is no warpgroup for that, and the others have its registers.
      overlaps: Whether a warpgroup's registers hold the scores and dP together.
      holds_keys: Whether they also hold its keys and values.
      sends_float16: Whether dV's warpgroup sends the weights to dK's as float16, for three more
        bits than bfloat16 has. That is faster than `sends_rounding_error`.
      stages: How many tiles of queries and of dO shared memory holds.
      bias_stages: How many tiles of a bias.
      key_stages, value_stages: How many work tiles' keys and values it holds.
      ds_stages: How many tiles of dS it holds.
      dq_stages: How many slices of dQ it holds for TMA to add. With none, the threads add them.
      dq_columns: In a slice of dQ.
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
    ds_stages: int = 2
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

    @property
    def sends_rounding_error(self) -> bool:
        """Whether dV's warpgroup sends dK's the weights in two parts: round(P), P - round(P)."""
        return self.keys == 64 and self.makes_dq and not self.sends_float16

    def stores_dq(self, problem: Problem) -> bool:
        """Whether one tile has all keys, so that dQ needs no sum, and there is room to stage it."""
        return not problem.is_unrounded and self.keys >= problem.sizes.S and self.dq_stages > 0

    def shared_bytes(self, problem: Problem) -> int:
        H, Hv = _row_bytes(problem.sizes)
        held = self.keys * (self.key_stages * H + self.value_stages * Hv)
        held += self.stages * 64 * (H + Hv)
        own = self.keys * 2 * self.staging_columns + round_up(self.stages * 512, 1024)
        own += 64 * 128 * (self.keys == 64)  # The weights on their way to dK's warpgroup.
        if self.makes_dq:
            own += self.ds_stages * self.keys * 128 + self.dq_stages * self.dq_columns * 256
        return own + held + _term_bytes(problem, self, self.tile)


class ReductionConfig(NamedTuple):
    """The reduction kernel's shape. A tile has 128 rows.

    Attributes:
      by_tile: Whether a work tile is a tile of the bias, and not a row of tiles.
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

    def tile(self, side: Side) -> TileShape:
        """With this side as its rows."""
        return TileShape(128, self.columns) if side is Side.QUERY else TileShape(self.columns, 128)

    def shared_bytes(self, problem: Problem) -> int:
        rows = self.row_stages * 128 + self.stages * self.columns
        # The peak, the log-sum, delta and the scale are tables too.
        terms = _term_bytes(problem, self, self.tile(Side.QUERY), more_tables=4)
        return rows * sum(_row_bytes(problem.sizes)) + terms


KernelConfig = TypeVar("KernelConfig", ForwardConfig, BackwardConfig, ReductionConfig)


def forward(problem: Problem) -> ForwardConfig:
    sizes = problem.sizes
    block = problem.visibility.block_size()
    is_plain = _is_plain(problem)
    if pack_gqa := PackGqa.of(problem):
        problem = jax.eval_shape(pack_gqa.with_packed_bias, problem)
        keys = 128 if max(sizes.H, sizes.Hv) <= 128 else 64
        best = ForwardConfig(ceil_div(pack_gqa.rows, 64), keys, query_stages=2, staging_columns=0)
    elif sizes.Hv > 128 or sizes.H > 192:
        best = ForwardConfig(2, keys=64, ping_pong=True)
    elif sizes.H > 128:
        best = ForwardConfig(2, keys=128, ping_pong=True, staging_columns=64)
    elif max(sizes.H, sizes.Hv) > 64 and is_plain:
        best = ForwardConfig(2, keys=128, query_in_registers=True)
    elif max(sizes.H, sizes.Hv) > 64:
        best = ForwardConfig(2, keys=128, query_stages=2, ping_pong=True)
    elif not is_plain:
        best = ForwardConfig(2, keys=128, query_in_registers=True, ping_pong=True)
    # Small heads are bound by the softmax, which a third warpgroup hides better. Its taller
    # tiles waste more at the end of a short sequence, along the diagonal, and across blocks.
    elif sizes.T > 2048 and sizes.S > 128 and (block is None or block[0] % 192 == 0):
        best = ForwardConfig(3, keys=128, query_stages=2, ping_pong=True)
    else:
        best = ForwardConfig(2, keys=128, query_in_registers=True, query_stages=4, stages=4)
    is_small = max(sizes.H, sizes.Hv) <= 64 and not pack_gqa
    if is_small and sizes.S > 512 and not problem.is_for_backward:
        # Here the branch costs more than it saves: ptxas cannot interleave the code around it.
        is_unmasked = not list(atoms(problem.visibility.mask))
        ping_pong = not is_plain or (best.warpgroups == 2 and is_unmasked)
        best = best._replace(skips_rescaling=False, ping_pong=ping_pong)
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


def backward(problem: Problem, makes_dq: bool) -> BackwardConfig:
    sizes = problem.sizes
    if max(sizes.H, sizes.Hv) <= 64:
        # Without dQ, ptxas before 13.1 can put dS into the registers that hold the keys.
        best = BackwardConfig(
            128, overlaps=True, holds_keys=makes_dq, stages=4, key_stages=2, value_stages=2
        )
    elif max(sizes.H, sizes.Hv) <= 128:
        best = BackwardConfig(keys=128, overlaps=not makes_dq, staging_columns=128)
        if sizes.T * sizes.N <= 512 * sizes.K:  # Short work tiles would mostly wait for their keys.
            best = best._replace(key_stages=2, dq_stages=1, staging_columns=64)
    else:
        best = BackwardConfig(
            keys=64, key_stages=2, value_stages=2, dq_stages=0, registers=(208, 72, 24)
        )
        if _is_plain(problem):  # The terms need the registers of the producer and of a wider dQ.
            best = best._replace(dq_columns=128 if sizes.H > 192 else 64, registers=(192, 96, 32))
        # With these terms, all that a row sends may lie outside float16's range.
        terms = problem.terms
        if all(x is None for x in (terms.sinks, terms.soft_cap, terms.score_mod)):
            best = best._replace(sends_float16=problem.query.dtype == jnp.bfloat16)
    if not makes_dq:
        best = best._replace(makes_dq=False, registers=(240, 0, 24))
    order = "value_stages", "key_stages", "bias_stages", "ds_stages", "dq_stages", "stages"
    return _fitted(problem, best, [("staging_columns", 64), *((name, 1) for name in order)])


def reduction(problem: Problem, by_tile: bool) -> ReductionConfig:
    sizes = problem.sizes
    terms = problem.terms
    # A tile of 128 columns leaves no registers for derivatives, or for a wide dQ.
    is_wide = terms.soft_cap is None and terms.score_mod is None and not tables.wanted(problem)
    columns = 128 if is_wide and (by_tile or sizes.H <= 128) else 64
    best = ReductionConfig(
        by_tile, columns, stages=2, row_stages=2, bias_stages=1 if by_tile else 2
    )
    order = ("columns", "row_stages") if by_tile else ("row_stages", "columns")
    savings = [(name, 64 if name == "columns" else 1) for name in (*order, "bias_stages", "stages")]
    return _fitted(problem, best, [*savings, ("columns", 32)])


def _is_plain(problem: Problem) -> bool:
    """Whether no term adds work for each score."""
    return not problem.terms.change_logits and problem.terms.dropout is None


def _fitted(
    problem: Problem, config: KernelConfig, savings: Iterable[tuple[str, int]]
) -> KernelConfig:
    """Lowers one field after another until the terms fit into shared memory."""
    for name, most in savings:
        if config.shared_bytes(problem) > _SHARED_BYTES:
            config = config._replace(**{name: min(getattr(config, name), most)})
    return config


def _row_bytes(sizes: Sizes) -> tuple[int, int]:
    """What one key and one value take in shared memory."""
    return 2 * round_up(sizes.H, 64), 2 * round_up(sizes.Hv, 64)


def _term_bytes(
    problem: Problem, config: KernelConfig, tile: TileShape, more_tables: int = 0
) -> int:
    terms = problem.terms
    words = config.stages * (len(tables.of(terms)) + more_tables) * max(tile.queries, tile.keys)
    scores = config.bias_stages * tile.queries * tile.keys
    bias = scores * bias_dtype(terms.bias.dtype).itemsize if terms.has_matrix_bias else 0
    return round_up(4 * words, 1024) + bias
