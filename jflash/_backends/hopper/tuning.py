"""Tile sizes and pipeline depths, by head size.

A block has 227 KiB of shared memory, and 512 registers a thread to share among its warpgroups.
ptxas keeps 26 of a warpgroup's registers from its accumulators. docs/kernels.md gives the reasons.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from jflash._backends.gpu import diagonals, score_mod, tables
from jflash._backends.gpu.limits import are_gathered, bias_dtype
from jflash._backends.gpu.pack_gqa import MOST_ROWS, PackGqa
from jflash._backends.hopper import costs
from jflash._jax.numbers import ceil_div, is_symbolic, round_up
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Side, Sizes

#: What is left beside the barriers and the announcements of work tiles.
SHARED_BYTES = 225 * 1024
#: The most that the offsets of 64 queries take: two addends of 16 bytes each, and a float32.
#: `Offsets.words` has the same sum, but `import jflash` must not load that module's Pallas.
_OFFSET_BYTES = 64 * (2 * 16 + 4)
#: `ForwardConfig.registers` where the consumers need all that the producer can spare.
_FOR_CONSUMERS = 240, 24
#: More loads in flight only make an H100's memory slower.
_NARROW_STAGES = 3
#: The columns in a slice of wide heads.
SLICE = 128
#: A matrix on its way from the leader to the follower.
_RELAY_BYTES = 64 * 128
#: A ring must hold all slices of the widest tile.
_FEWEST_SLOTS = 5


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
        correction. See `forward_block.gauge_value`.
      gauge_beside_values: Whether that is part of the product with the values, which is faster.
      early_keys: For how many of a tile's keys the weights are made while the last tile's are
        still in use. They take registers of their own.
      registers: Of each consumer, and of the producer.
      stored_stages: How many tiles of 8-bit keys and values shared memory holds.
      converters: The warpgroups that convert those.
      key_widths, value_widths: The columns of their slices.
      leading_slices: For wide heads, how many of the values' are the leader's. 0 for other heads.
      shares_slices: Whether the keys' slices serve as the values'.
      held_slices: How many of the queries' the leader keeps in its registers, which saves power.
      follower_registers: Of that warpgroup.
    """

    warpgroups: int
    keys: int
    query_in_registers: bool = False
    query_stages: int = 1
    ping_pong: bool = True
    staging_columns: int = 128
    stages: int = 2
    bias_stages: int = 2
    has_gauge: bool = False
    gauge_beside_values: bool = False
    early_keys: int = 64
    registers: tuple[int, int] = (232, 40)
    stored_stages: int = 0
    converters: int = 0
    key_widths: tuple[int, ...] = ()
    value_widths: tuple[int, ...] = ()
    leading_slices: int = 0
    shares_slices: bool = False
    held_slices: int = 0
    follower_registers: int = 0

    @property
    def is_wide(self) -> bool:
        return self.leading_slices > 0

    @property
    def consumers(self) -> int:
        """With the follower."""
        return self.warpgroups + self.is_wide

    @property
    def tile(self) -> TileShape:
        return TileShape(64 * self.warpgroups, self.keys)

    def shared_bytes(self, problem: Problem) -> int:
        H, Hv = _row_bytes(problem.sizes)
        Hv *= not self.shares_slices
        own = self.tile.queries * (self.query_stages * H + 2 * self.staging_columns)
        own += (_RELAY_BYTES + 1024) * self.is_wide  # With four numbers for each row.
        own += 8 * 128 * self.gauge_is_apart  # Eight lines of shared memory.
        streamed = self.stages * self.keys * (H + Hv + 128 * self.gauge_beside_values)
        stored = sum(round_up(size, 128) for size in (H // 2, Hv // 2))
        streamed += self.stored_stages * self.keys * stored
        return own + streamed + term_bytes(problem, self, self.tile)

    @property
    def converter_registers(self) -> int:
        left = 512 - self.warpgroups * self.registers[0] - self.registers[1]
        left -= self.follower_registers
        return left // self.converters // 8 * 8

    @property
    def gauge_is_apart(self) -> bool:
        return self.has_gauge and not self.gauge_beside_values

    @property
    def prefetches_queries(self) -> bool:
        """Whether the next work tile's queries can arrive while this one runs."""
        return self.query_in_registers or self.query_stages > 1


class NarrowConfig(NamedTuple):
    """The narrow kernel's shape.

    Attributes:
      rows: Of queries in a tile, 8 or 16.
      keys: In a tile. Each 64 have a warpgroup.
      stages: How many tiles of keys and of values shared memory holds.
      run: How many of a query's sums the epilogue takes as one row.
      loaders: The warps that load keys and values. A second one delays the start a little.
    """

    rows: int
    keys: int
    stages: int
    run: int
    loaders: int

    @property
    def tile(self) -> TileShape:
        return TileShape(self.rows, self.keys)


class BackwardConfig(NamedTuple):
    """The backward kernel's shape. A tile has 64 queries.

    Attributes:
      keys: In a tile. With 128, each of two warpgroups makes dK and dV for 64 of them. With 64,
        one makes dV and the other dK.
      makes_dq: If not, there is no warpgroup for that, and the others have its registers.
      overlaps: Whether a warpgroup's registers hold the scores and dP together.
      sends_shortened: Whether dV's warpgroup sends the weights to dK's as `ptx.shortened` makes
        them. That is faster than `sends_rounding_error`.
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
    sends_shortened: bool = False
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

    def dq_slices(self, H: int) -> int:
        return ceil_div(H, self.dq_columns)

    @property
    def holds_keys(self) -> bool:
        """Whether a warpgroup's registers hold its keys and values too.

        Without dQ, ptxas before 13.1 can put dS into those registers.
        """
        return self.overlaps and self.makes_dq

    @property
    def sends_rounding_error(self) -> bool:
        """Whether dV's warpgroup sends dK's the weights in two parts: round(P), P - round(P)."""
        return self.keys == 64 and self.makes_dq and not self.sends_shortened

    def shared_bytes(self, problem: Problem) -> int:
        H, Hv = _row_bytes(problem.sizes)
        held = self.keys * (self.key_stages * H + self.value_stages * Hv)
        held += self.stages * 64 * (H + Hv)
        own = self.keys * 2 * self.staging_columns + round_up(self.stages * _OFFSET_BYTES, 1024)
        own += 64 * 128 * (self.keys == 64)  # The weights on their way to dK's warpgroup.
        if self.makes_dq:
            own += (
                self.ds_stages * self.keys * 128
                + self.dq_stages * round_up(self.dq_columns, 32) * 256
            )
            own += 1024 * (1 + (self.dq_stages > 0))
        return own + held + term_bytes(problem, self, self.tile)


class ReductionConfig(NamedTuple):
    """The reduction kernel's shape.

    Attributes:
      by_tile: Whether it sums whole tiles, of the bias or along diagonals, and not rows of tiles.
      columns: In a tile.
      stages: How many tiles of the columns' two tensors shared memory holds.
      row_stages: The same for the rows'.
      bias_stages: How many tiles of a bias.
      rows: In a tile. With 64, for wide heads, the columns' tensors pass through a ring, and
        `stages` is only that of the tables.
    """

    by_tile: bool
    columns: int
    stages: int
    row_stages: int
    bias_stages: int
    rows: int = 128

    def tile(self, side: Side) -> TileShape:
        """With this side as its rows."""
        sides = self.rows, self.columns
        return TileShape(*(sides if side is Side.QUERY else sides[::-1]))

    def shared_bytes(self, problem: Problem) -> int:
        # The peak, the log-sum, delta and the scale are tables too.
        terms = term_bytes(problem, self, self.tile(Side.QUERY), more_tables=4)
        row_bytes = _row_bytes(problem.sizes)
        if not is_wide(problem.sizes):
            return (self.row_stages * 128 + self.stages * self.columns) * sum(row_bytes) + terms
        return 64 * sum(row_bytes) + _RELAY_BYTES + _FEWEST_SLOTS * self._slot_bytes + terms

    def slots(self, problem: Problem, makes_dv: bool) -> int:
        """As many as fit into the ring. For dV, the rows have no values."""
        H, Hv = _row_bytes(problem.sizes)
        terms = term_bytes(problem, self, self.tile(Side.QUERY), more_tables=4)
        left = SHARED_BYTES - 64 * (H + Hv * (not makes_dv)) - _RELAY_BYTES - terms
        assert left >= _FEWEST_SLOTS * self._slot_bytes, "the kernel would hang"
        return min(left // self._slot_bytes, 16)

    @property
    def _slot_bytes(self) -> int:
        return self.columns * 2 * SLICE


class Staged(Protocol):
    """How many steps' tables shared memory holds, and how many tiles of a bias."""

    @property
    def stages(self) -> int: ...

    @property
    def bias_stages(self) -> int: ...


KernelConfig = TypeVar("KernelConfig", ForwardConfig, BackwardConfig, ReductionConfig)


def is_wide(sizes: Sizes) -> bool:
    """Whether two warpgroups share a tile of 64 rows, and its operands pass in slices."""
    return max(sizes.H, sizes.Hv) > 256


def slice_widths(size: int) -> tuple[int, ...]:
    """Of one operand of wide heads. Zeros fill it up, so that each warpgroup has a slice."""
    columns = max(round_up(size, 16), SLICE + 16)
    return tuple(min(SLICE, columns - first) for first in range(0, columns, SLICE))


def leading_slices(widths: tuple[int, ...]) -> int:
    """How many of a sum's slices the leader makes. It needs registers for the scores too."""
    return len(widths) // 2


def pack(problem: Problem) -> PackGqa | None:
    return PackGqa.of(problem, 64 if is_wide(problem.sizes) else MOST_ROWS)


def forward(problem: Problem, cores: int) -> ForwardConfig:
    sizes = problem.sizes
    if is_wide(sizes):
        return _wide_forward(problem)
    widest = max(sizes.H, sizes.Hv)
    is_packed = problem.visibility.boundaries is not None
    finds_max = problem.wants_max_logits and not (problem.is_quantised or problem.kv.is_paged)
    has_extras = problem.wants_out_correction or finds_max
    if pack_gqa := PackGqa.of(problem):
        problem = jax.eval_shape(pack_gqa.with_packed_bias, problem)
        best = ForwardConfig(ceil_div(pack_gqa.rows, 64), keys=128 if widest <= 128 else 64)
        best = best._replace(query_stages=2, staging_columns=0, ping_pong=False)
        best = best._replace(registers=_FOR_CONSUMERS)
    elif sizes.Hv > 128 or sizes.H > 192:
        best = ForwardConfig(2, keys=64, early_keys=0)
        if not is_packed:  # Otherwise the producer has more to keep.
            best = best._replace(registers=_FOR_CONSUMERS)
        if widest <= 192 and _may_be_narrowed(problem):
            best = best._replace(keys=96, staging_columns=64)
    elif sizes.H > 128:
        best = ForwardConfig(2, keys=128, staging_columns=64)
    elif sizes.Hv == 128 and is_plain(problem) and is_packed and _has_spare_registers(problem):
        # Without the staging, the queries' second stage can make room for a third of the keys.
        best = ForwardConfig(2, keys=128, query_in_registers=True, stages=3, early_keys=32)
        best = best._replace(registers=_FOR_CONSUMERS)
    elif sizes.Hv == 128 and is_plain(problem) and has_extras and not is_packed:
        # Beside the staging, there is no room for both a second tile of queries and the gauge.
        # The search for the largest logit is cheapest in this shape too.
        best = ForwardConfig(2, keys=128, query_in_registers=True, early_keys=48)
        best = best._replace(registers=_FOR_CONSUMERS)
    elif widest <= 64 and is_plain(problem):
        best = ForwardConfig(2, keys=128, query_stages=4, stages=4, early_keys=32)
    else:
        best = ForwardConfig(2, keys=128, query_stages=2)
    if problem.terms.dropout is not None:  # Its words take the registers.
        best = best._replace(early_keys=min(best.early_keys, 32), registers=_FOR_CONSUMERS)
    best = _narrowed(problem, best)
    if not pack_gqa and (taller := _with_three_warpgroups(problem)):
        best = min(best, taller, key=lambda x: costs.forward(problem, x.tile, cores))
    if is_packed:
        best = best._replace(staging_columns=0)
    if problem.batch_invariant:  # A tile's width decides the bits, so nothing else may decide it.
        has_room = sizes.H <= 192 and sizes.Hv <= 128 and problem.terms.bias is None
        best = best._replace(keys=128 if has_room else 64)
    if problem.is_quantised:
        best = _with_converter(best)
    if problem.wants_out_correction:
        best = best._replace(has_gauge=True, gauge_beside_values=sizes.Hv in (64, 128))
    savings = {
        "stages": 2,
        "gauge_beside_values": False,
        "staging_columns": 64,
        "query_stages": 1,
        "stored_stages": 2,
        "keys": best.keys if problem.batch_invariant else 64,
    }
    last = [("bias_stages", 1), ("stored_stages", 1), ("stages", 1)]
    best = best._replace(
        key_widths=(round_up(sizes.H, 16),), value_widths=(round_up(sizes.Hv, 16),)
    )
    return _fitted(problem, best, [*savings.items(), *last])


def _wide_forward(problem: Problem) -> ForwardConfig:
    """A latent's slices stay for two products, so it needs two stages."""
    if pack_gqa := pack(problem):
        problem = jax.eval_shape(pack_gqa.with_packed_bias, problem)
    keys, values = map(slice_widths, problem.sizes[-2:])
    is_latent = problem.kv.is_latent
    best = ForwardConfig(
        1,
        keys=32 if problem.batch_invariant else 64,  # As many as fit beside 8-bit tiles.
        staging_columns=0,
        stages=2,
        bias_stages=1,
        has_gauge=problem.wants_out_correction,
        registers=(240, 56),
        key_widths=keys,
        value_widths=values,
        leading_slices=leading_slices(values),
        shares_slices=is_latent,
        follower_registers=208,
    )
    if problem.is_quantised:
        best = best._replace(keys=32, stored_stages=3, converters=1)
        best = best._replace(registers=(208, 40), follower_registers=184)
    elif is_plain(problem) and not (problem.batch_invariant or best.has_gauge):
        best = best._replace(held_slices=int(problem.visibility.has_only_ranges()))
    savings = [("stored_stages", 2), ("stages", 1 + is_latent), ("keys", 32), ("stored_stages", 1)]
    return _fitted(problem, best, savings)


def narrow(problem: Problem) -> NarrowConfig | None:
    """None unless the narrow kernel serves. It takes decoding steps whose mask is one range."""
    *_, H, Hv = problem.sizes
    visibility = problem.visibility
    pack = PackGqa.of(problem)
    if pack is None or pack.rows > 16 or problem.wants_normaliser or problem.batch_invariant:
        return None
    if is_wide(problem.sizes):
        return None
    if visibility.boundaries is not None and not visibility.has_single_queries:
        return None
    if not visibility.is_one_range() or problem.terms.names() - {"soft_cap", "slopes", "sinks"}:
        return None
    if problem.kv.scales_by_token[1] and problem.query.dtype == jnp.float16:
        return None  # The weights times the values' scales would leave its range.
    rows = round_up(pack.rows, 8)
    run = next(x for x in range(8, Hv + 1, 8) if Hv % x == 0 and Hv // x * pack.rows <= 64)
    if run > 64 or rows * Hv > 2048:
        return None
    # Widening 8 bits takes twice the warps, and so does keeping up with the loads of small heads.
    keys = 128 if problem.is_quantised or H + Hv <= 128 else 64
    stage = keys * sum(round_up(size * problem.kv.key.dtype.itemsize, 128) for size in (H, Hv))
    records = keys // 16 * rows * 4 * (Hv + 36)
    stages = min((SHARED_BYTES - records) // stage, _NARROW_STAGES)
    takes_many_copies = problem.kv.is_paged and math.gcd(keys, problem.kv.page_size) < keys // 4
    return NarrowConfig(rows, keys, stages, run, loaders=1 + takes_many_copies)


def _has_spare_registers(problem: Problem) -> bool:
    """Whether packed queries fit into the consumers' registers, and leave the producer enough."""
    needs_more = problem.is_quantised or problem.batch_invariant or problem.wants_out_correction
    needs_more |= problem.kv.is_paged and are_gathered(problem.kv.page_size)
    return problem.visibility.is_one_range() and not needs_more


def _with_converter(config: ForwardConfig) -> ForwardConfig:
    """A block has at most four warpgroups, so only a lone consumer has two converters."""
    config = config._replace(stages=2, stored_stages=4)
    if config.warpgroups == 1:
        return config._replace(converters=2, registers=(232, 40))
    return config._replace(converters=1, early_keys=0, registers=(208, 32))


def _with_three_warpgroups(problem: Problem) -> ForwardConfig | None:
    """Small heads are bound by the softmax, which a third warpgroup hides better."""
    sizes, visibility = problem.sizes, problem.visibility
    widest = max(sizes.H, sizes.Hv)
    block = visibility.block_size()
    # Its taller tiles waste more across blocks, and across documents, which `costs` cannot see.
    has_short_walks = visibility.has_documents() and not _has_long_prompts(problem)
    if has_short_walks or (block and block[0] % 192):
        return None
    if problem.is_quantised or (problem.batch_invariant and widest > 64):  # For lack of registers.
        return None
    config = ForwardConfig(3, keys=128, early_keys=0, registers=(160, 32))
    if widest <= 32 and _has_only_a_narrow_bias(problem):
        return config._replace(query_in_registers=True, staging_columns=64)
    if widest <= 64 and _only_adds_windows(problem) and not problem.batch_invariant:
        return config._replace(query_stages=2)
    if not is_plain(problem) or widest > (96 if visibility.has_only_ranges() else 64):
        return None
    # The smallest heads wait for their loads. At head size 56, four stages would spill.
    config = config._replace(query_stages=2, stages=4 if widest <= 48 else 2)
    if widest > 64:
        config = config._replace(keys=96, staging_columns=64)
    return _narrowed(problem, config)


def _has_long_prompts(problem: Problem) -> bool:
    """Whether shapes suggest that. A page table has rows for far more sequences than prompts."""
    sequences = problem.visibility.sequences
    if sequences is None or is_symbolic(sequences):
        return False
    return 1024 * (2 if problem.kv.is_paged else sequences) <= problem.sizes.T


def _narrowed(problem: Problem, config: ForwardConfig) -> ForwardConfig:
    """With as many tiles of keys, but no wider than they need be."""
    if not _may_be_narrowed(problem):
        return config
    S = problem.sizes.S
    return config._replace(keys=round_up(ceil_div(S, ceil_div(S, config.keys)), 16))


def _may_be_narrowed(problem: Problem) -> bool:
    """Tables need whole words of keys, and a converter needs whole warps."""
    return is_plain(problem) and problem.visibility.has_only_ranges() and not problem.is_quantised


def backward(problem: Problem, makes_dq: bool) -> BackwardConfig:
    sizes = problem.sizes
    if max(sizes.H, sizes.Hv) <= 64:
        best = BackwardConfig(
            128, overlaps=True, stages=4, key_stages=2, value_stages=2, dq_columns=sizes.H
        )
    elif max(sizes.H, sizes.Hv) <= 128:
        best = BackwardConfig(keys=128, overlaps=not makes_dq, staging_columns=0)
        if sizes.H <= 96 and sizes.Hv <= 96:
            best = best._replace(dq_columns=sizes.H, registers=(200, 80, 32))
    else:
        best = BackwardConfig(keys=64, key_stages=2, value_stages=2, dq_stages=0)
        if is_plain(problem):  # The terms need the registers of the producer and of a wider dQ.
            best = best._replace(dq_columns=128 if sizes.H > 192 else 64, registers=(192, 96, 32))
        # With these terms, the weights travel times a derivative that may lie outside [0, 2).
        if problem.terms.soft_cap is None and problem.terms.score_mod is None:
            best = best._replace(sends_shortened=problem.query.dtype == jnp.bfloat16)
    if not makes_dq:
        registers = (240, 0, 24) if best.keys == 128 else (232, 0, 40)
        best = best._replace(makes_dq=False, registers=registers)
    order = "value_stages", "key_stages", "bias_stages", "ds_stages", "dq_stages", "stages"
    return _fitted(problem, best, [("staging_columns", 64), *((name, 1) for name in order)])


def reduction(problem: Problem, by_tile: bool) -> ReductionConfig:
    sizes = problem.sizes
    terms = problem.terms
    if is_wide(sizes):
        best = ReductionConfig(by_tile, 64, stages=1, row_stages=1, bias_stages=1, rows=64)
        return _fitted(problem, best, [("columns", 32)])
    # A tile of 128 columns leaves no registers for derivatives, or for a wide dQ.
    has_room = terms.soft_cap is None and terms.score_mod is None and not tables.wanted(problem)
    has_room |= _only_adds_windows(problem)
    columns = 128 if has_room and (by_tile or sizes.H <= 128) else 64
    best = ReductionConfig(
        by_tile, columns, stages=2, row_stages=2, bias_stages=1 if by_tile else 2
    )
    order = ("columns", "row_stages") if by_tile else ("row_stages", "columns")
    savings = [(name, 64 if name == "columns" else 1) for name in (*order, "bias_stages", "stages")]
    return _fitted(problem, best, [*savings, ("columns", 32)])


def is_plain(problem: Problem) -> bool:
    """Whether no term adds work for each score."""
    return not problem.terms.change_logits and problem.terms.dropout is None


def _only_adds_windows(problem: Problem) -> bool:
    """Whether all that the terms do to a score is to add tables along diagonals, as in T5."""
    terms = problem.terms
    if terms.score_mod is None or terms.names() - {"score_mod", "sinks"}:
        return False
    return (
        diagonals.have_windows(problem)
        and score_mod.split(terms.score_mod.program).only_adds_diagonals
    )


def _has_only_a_narrow_bias(problem: Problem) -> bool:
    """As triangle attention has. Shared memory holds two tall tiles only of a 16-bit bias."""
    terms = problem.terms
    has_others = any(x is not None for x in (terms.soft_cap, terms.score_mod, terms.dropout))
    return terms.has_matrix_bias and bias_dtype(terms.bias.dtype).itemsize == 2 and not has_others


def _fitted(
    problem: Problem, config: KernelConfig, savings: Iterable[tuple[str, int]]
) -> KernelConfig:
    """Lowers one field after another until the terms fit into shared memory."""
    for name, most in savings:
        if config.shared_bytes(problem) > SHARED_BYTES:
            config = config._replace(**{name: min(getattr(config, name), most)})
    return config


def _row_bytes(sizes: Sizes) -> tuple[int, int]:
    """What one key and one value take in shared memory."""
    H, Hv = (sum(slice_widths(x)) if is_wide(sizes) else x for x in sizes[-2:])
    return 2 * round_up(H, 64), 2 * round_up(Hv, 64)


def term_bytes(problem: Problem, config: Staged, tile: TileShape, more_tables: int = 0) -> int:
    terms = problem.terms
    count = len(tables.of(terms)) + diagonals.room(problem) + more_tables
    words = config.stages * count * max(tile.queries, tile.keys)
    row = tile.keys * bias_dtype(terms.bias.dtype).itemsize if terms.has_matrix_bias else 0
    return round_up(4 * words, 1024) + config.bias_stages * tile.queries * round_up(row, 128)
