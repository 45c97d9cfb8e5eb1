"""Tile sizes and pipeline depths, by compute capability, kind of product and head size.

Those for 9.0 are the fastest of a search on an H200, or for wide heads on an H100. Those for 8.x
come from timing their code on an H200, except for wide heads. Those for 10.x follow the shape of
its instructions. tests/backends/triton holds each entry to its card's shared memory and
registers.
"""

import math
from typing import Literal, NamedTuple

from jax.lax import Precision

from jflash._backends.base import Device
from jflash._jax.numbers import ceil_div, power_of_two, round_up
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: The shortest side of a product in Triton.
FEWEST_ROWS = 16
#: Heads past this size are *wide*. They share the tables' row for `WIDE`.
_WIDEST_WHOLE = 256
WIDE = 576

#: How the tensor cores multiply: 16-bit inputs, float32 rounded to TF32, or all bits of float32.
Products = Literal["16 bits", "tf32", "exact"]


class TritonConfig(NamedTuple):
    """A block keeps `rows` queries or keys, and takes `columns` of the others at each step.

    With a `depth` it keeps none of their operands, and the products that sum over the head load so
    many columns of both at a time. `stages` is then for that inner loop.
    """

    rows: int
    columns: int
    warps: int
    stages: int
    depth: int | None = None

    def tile(self, side: Side) -> TileShape:
        """The schedule's tile, for a kernel whose rows are this side."""
        if side is Side.KEY:
            return TileShape(self.columns, self.rows, word_bits=8)
        return TileShape(self.rows, self.columns, word_bits=8)

    def for_dependent_loads(self) -> "TritonConfig":
        """Triton shares the stages between a load and the one that it waits for."""
        return self._replace(stages=2 * self.stages - 1)


class HeadChunks(NamedTuple):
    """How a kernel cuts the heads of keys or of values, as in `plan.TiledTensor`."""

    widths: tuple[int, ...]
    depth: int | None

    def begins_with(self, other: "HeadChunks") -> bool:
        """Whether a block that holds these chunks holds the other's too."""
        return self.depth is None and self.widths[: len(other.widths)] == other.widths


class TritonTuning(NamedTuple):
    """The tiles of all kernels of one call.

    Attributes:
      forward: The forward kernel's.
      keys: Those of the kernel for dK and dV, and of the reduction kernel along keys.
      values: If not None, dV gets a launch of its own, with these.
      queries: Those of the reduction kernel along queries.
      bias: Those of the kernel for dBias.
      adds_dq: Whether the kernel for dK and dV adds dQ atomically, where it may. That saves two of
        seven products, which pays only where products are slow.
    """

    forward: TritonConfig
    keys: TritonConfig
    values: TritonConfig | None
    queries: TritonConfig
    bias: TritonConfig
    adds_dq: bool


class StoredTuning(NamedTuple):
    """For a pass that takes its tiles of scores through global memory.

    Attributes:
      scores: The tiles of the kernel that stores them.
      sums: Those of the kernel that multiplies them. A stored tile holds whole ones. In the forward
        pass, both have the same rows.
      slice: A block of that kernel makes up to this many columns of a result.
      shares: This many blocks store the tiles of one walk, as a round has too few for even loads.
    """

    scores: TritonConfig
    sums: TritonConfig
    slice: int
    shares: int


#: For each kind of product and width: `forward`, `keys`, `queries` and `adds_dq`.
_Sizes = tuple[int, int, int, int] | tuple[int, int, int, int, int]
_Table = dict[tuple[Products, int], tuple[_Sizes, _Sizes, _Sizes, bool]]

#: `mma.sync`, in the 99 KiB of compute capability 8.6, 8.9 and 12.
_SMALL: _Table = {
    ("16 bits", 64): ((128, 32, 4, 2), (128, 32, 4, 2), (128, 32, 4, 2), False),
    ("16 bits", 128): ((128, 64, 8, 2), (64, 64, 4, 2), (128, 32, 8, 2), False),
    ("16 bits", 256): ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2), False),
    ("16 bits", WIDE): ((64, 32, 8, 3, 64), (32, 64, 8, 3, 64), (32, 64, 8, 3, 64), False),
    ("tf32", 64): ((128, 32, 4, 2), (64, 32, 4, 2), (128, 32, 4, 2), True),
    ("tf32", 128): ((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1), False),
    ("tf32", 256): ((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), False),
    ("tf32", WIDE): ((32, 32, 8, 3, 64), (32, 32, 8, 3, 64), (32, 32, 8, 3, 64), False),
    ("exact", 64): ((128, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2), True),
    ("exact", 128): ((64, 16, 4, 2), (16, 32, 4, 1), (16, 32, 4, 1), True),
    ("exact", 256): ((16, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1), False),
    ("exact", WIDE): ((32, 32, 8, 2, 64), (32, 32, 8, 2, 64), (32, 32, 8, 2, 64), False),
}
#: The same instructions, in the 163 KiB of 8.0.
_AMPERE: _Table = _SMALL | {
    ("16 bits", 128): ((128, 64, 4, 2), (64, 64, 4, 2), (128, 32, 4, 2), False),
    ("16 bits", 256): ((64, 64, 4, 2), (64, 64, 8, 2), (64, 32, 4, 2), False),
    ("16 bits", WIDE): ((64, 32, 8, 2), (32, 64, 8, 3, 64), (32, 64, 8, 3, 64), False),
    ("tf32", 128): ((64, 32, 4, 2), (64, 32, 4, 1), (64, 32, 4, 1), False),
    ("tf32", 256): ((64, 16, 4, 2), (32, 16, 4, 1), (32, 16, 4, 1), False),
}
#: `wgmma`, which needs 64 rows, in the 227 KiB of 9.0.
_HOPPER: _Table = _AMPERE | {
    ("16 bits", 64): ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), False),
    ("16 bits", 128): ((64, 64, 4, 3), (64, 64, 4, 2), (128, 64, 8, 3), False),
    ("16 bits", 256): ((128, 64, 8, 2), (64, 64, 8, 2), (128, 32, 8, 3), False),
    ("16 bits", WIDE): ((64, 32, 8, 2), (64, 128, 8, 3, 64), (64, 128, 8, 3, 64), False),
    ("tf32", 64): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 2), True),
    ("tf32", 128): ((128, 32, 8, 2), (32, 32, 4, 1), (64, 32, 4, 1), True),
    ("tf32", 256): ((64, 32, 4, 1), (32, 16, 4, 1), (32, 16, 4, 1), True),
    ("exact", 64): ((128, 64, 8, 3), (64, 32, 4, 1), (128, 64, 8, 2), True),
    ("exact", 128): ((64, 32, 4, 2), (64, 16, 4, 1), (64, 16, 4, 1), True),
    ("exact", 256): ((64, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1), True),
}
#: `tcgen05`, which needs 128 rows for its full rate, and keeps its sums in 512 columns of tensor
#: memory. 10.0 and 10.3 have 227 KiB.
_BLACKWELL: _Table = _AMPERE | {
    ("16 bits", 64): ((128, 64, 4, 2), (128, 64, 8, 2), (128, 64, 4, 2), False),
    ("16 bits", 128): ((128, 64, 8, 2), (128, 64, 8, 2), (128, 64, 8, 2), False),
    ("16 bits", 256): ((128, 64, 8, 2), (32, 32, 4, 2), (128, 32, 8, 2), False),
    # Wide sums, or six products, would overflow tensor memory. Below 64 rows, Triton uses
    # `mma.sync`.
    ("16 bits", WIDE): ((32, 32, 8, 3), (32, 64, 8, 3, 64), (32, 64, 8, 3, 64), False),
    ("exact", 64): ((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1), True),
    ("exact", 128): ((32, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1), True),
}
#: Every compute capability for which Triton 3.6 writes PTX that can be assembled.
TABLES = {80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}
TABLES |= dict.fromkeys((86, 87, 89, 120, 121), _SMALL)

#: The forward kernel's tiles for a wide latent in 16 bits, whose values take no shared memory.
_LATENT = dict.fromkeys(TABLES, (32, 32, 8, 2)) | dict.fromkeys((100, 103), (32, 64, 8, 3))
_LATENT |= dict.fromkeys((80, 90), (64, 64, 8, 2))

#: The `StoredTuning` of wide heads in 16 bits, for the forward and for the backward pass.
_STORED_WEIGHTS = {90: ((128, 128, 4, 3, 64), (128, 64, 8, 4), 256, 8)}
_STORED_SCORES = dict.fromkeys(TABLES, ((128, 128, 8, 3, 64), (128, 32, 8, 3), 256, 16))
_STORED_SCORES |= dict.fromkeys((90, 100, 103), ((128, 128, 8, 4, 64), (128, 64, 8, 3), 256, 16))
#: Stored tiles take at most this many bytes, and this many times those of the queries.
_MOST_STORED_BYTES = 2**30
_TIMES_THE_QUERIES = 8
#: The forward pass stores its weights from this many keys on. A round must hold all walks, or else
#: this many for each multiprocessor.
_FEWEST_STORED_KEYS = 1024
_STORED_WALKS_A_CORE = 0.5

#: A multiprocessor's shared memory, in KiB.
_SHARED_MEMORY = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}
_SHARED_MEMORY |= dict.fromkeys((86, 89, 120, 121), 100)
#: From this many rows on, 9.0 multiplies with `wgmma` and 10.x with `tcgen05`.
_WARPGROUP_ROWS = 64
#: A step of decoding takes up to this many keys, and this many bytes of them and their values.
_DECODING_KEYS = 64
_DECODING_BYTES = 2**15
#: That of a wide latent takes this many, and half as many where the values lie apart.
_WIDE_DECODING_KEYS = 32
#: With this many outputs in a tile, four warps have no registers for the sums of earlier legs.
_LARGE_OUTPUT = 128 * 128
#: The registers let about this many warps of the forward kernel share a multiprocessor.
_RESIDENT_WARPS = 16

#: The kernel for dBias keeps no operand, so it takes the heads in chunks of this many columns.
#: No wide head has a narrower chunk.
_CHUNK = 64
#: The forward kernel has registers for a second sum of this many columns of the values.
_SUMMED_APART = 128
#: A chunk has at most this many columns if a block holds it, and this many if not.
_HELD = 512
_STREAMED = 128
#: In wider heads, a branch in a backward kernel makes Triton share the products badly among warps.
WIDEST_BRANCHED = 128
_BIAS = {"16 bits": (64, 64, 4, 2), "tf32": (64, 32, 4, 2), "exact": (32, 32, 4, 1)}


def of(problem: Problem, device: Device) -> TritonTuning:
    kind = products(problem)
    row = TABLES[device.capability][kind, widest(problem)]
    forward, keys, queries = (_with_terms(TritonConfig(*each), problem) for each in row[:3])
    if is_wide(problem) and problem.terms.score_mod is not None:  # Its derivatives would spill.
        keys, queries = (x._replace(columns=min(x.columns, 64)) for x in (keys, queries))
    # No block has the registers for a wide dK and dV. dV alone takes two products, as O does.
    values = forward if is_wide(problem) else None
    if is_wide(problem) and problem.kv.is_latent and _has_free_tiles(problem):
        forward = _with_terms(TritonConfig(*_LATENT[device.capability]), problem)
        if problem.is_quantised:  # A tile lies in shared memory before and after its conversion.
            is_tight = TABLES[device.capability] is _SMALL
            most = FEWEST_ROWS if is_tight else _WIDE_DECODING_KEYS
            forward = forward._replace(columns=min(forward.columns, most))
    if problem.batch_invariant and forward.rows * widest(problem) >= _LARGE_OUTPUT:
        forward = forward._replace(warps=8)
    bias = TritonConfig(*_BIAS[kind])
    if kind == "exact" and problem.sizes.H > 128 and not is_wide(problem):
        bias = bias._replace(rows=FEWEST_ROWS)
    return TritonTuning(forward, keys, values, queries, bias, adds_dq=row[3])


def for_stored_scores(problem: Problem, device: Device) -> StoredTuning | None:
    """None unless the backward pass should store P and dS, where it has room for them."""
    if not _may_store(problem):
        return None
    scores, sums, *rest = _STORED_SCORES[device.capability]
    return StoredTuning(TritonConfig(*scores), TritonConfig(*sums), *rest)


def for_stored_weights(problem: Problem, device: Device) -> StoredTuning | None:
    """None unless a forward pass without row tiles should store its weights."""
    B, T, S, N, *_ = problem.sizes
    if not _may_store(problem):
        return None
    if device.capability not in _STORED_WEIGHTS or S < _FEWEST_STORED_KEYS:
        return None
    scores, sums, *rest = _STORED_WEIGHTS[device.capability]
    config = _with_terms(TritonConfig(*scores), problem)
    walks = room_for_scores(problem) // (config.rows * round_up(S, config.columns))
    if walks < min(B * N * ceil_div(T, config.rows), _STORED_WALKS_A_CORE * device.cores):
        return None
    return StoredTuning(config, TritonConfig(*sums), *rest)


def _may_store(problem: Problem) -> bool:
    return is_wide(problem) and products(problem) == "16 bits"


def with_mask_tests(config: TritonConfig) -> TritonConfig:
    """Beside a stored tile, four warps have no registers for tests other than a range."""
    return config._replace(warps=max(config.warps, 8))


def room_for_scores(problem: Problem) -> int:
    """How many numbers of the queries' dtype a pass may store at a time."""
    B, T, _, N, _, H, _ = problem.sizes
    most = _MOST_STORED_BYTES // problem.query.dtype.itemsize
    return min(most, _TIMES_THE_QUERIES * B * T * N * H)


def slice_of_values(problem: Problem, config: StoredTuning) -> tuple[int, ...]:
    """The chunks in a slice of the output. They are alike, and none lies wholly past the end."""
    chunk = min(width(problem.sizes.Hv), _SUMMED_APART)
    return (chunk,) * math.gcd(ceil_div(problem.sizes.Hv, chunk), config.slice // chunk)


def for_few_queries(problem: Problem, device: Device, rows: int) -> TritonConfig:
    """The forward kernel's, where a tile needs only this many rows."""
    usual = of(problem, device).forward
    height = width(rows)
    if (problem.batch_invariant or problem.is_for_backward) and _is_by_warpgroups(usual, device):
        # Other kernels must get the same bits, so the products keep their instruction.
        height = max(height, _WARPGROUP_ROWS) if device.capability == 90 else usual.rows
    if height >= usual.rows:
        return usual
    if is_wide(problem):
        return _for_few_wide_queries(problem, usual, height)
    if height >= _WARPGROUP_ROWS:
        return usual._replace(rows=height, warps=4)
    keys = _DECODING_BYTES // (2 * widest(problem) * problem.query.dtype.itemsize)
    keys = usual.columns if problem.batch_invariant else min(keys, _DECODING_KEYS)
    return TritonConfig(height, keys, warps=4, stages=3 if products(problem) == "16 bits" else 2)


def _for_few_wide_queries(problem: Problem, usual: TritonConfig, height: int) -> TritonConfig:
    if not _has_free_tiles(problem):
        return usual._replace(rows=height)
    keys = _WIDE_DECODING_KEYS if problem.kv.is_latent else _WIDE_DECODING_KEYS // 2
    stages = 2 if problem.is_quantised else 3
    return TritonConfig(height, keys, warps=height // 4, stages=stages)


def _has_free_tiles(problem: Problem) -> bool:
    """Whether a wide call may leave the table's tiles: it has 16 bits, and no bits to match."""
    must_match = problem.batch_invariant or problem.is_for_backward
    return products(problem) == "16 bits" and not must_match


def workers(problem: Problem, device: Device, config: TritonConfig) -> int:
    """About how many blocks of the forward kernel run at once."""
    buffers = config.stages if _is_by_warpgroups(config, device) else max(config.stages - 1, 1)
    dtypes = problem.kv.dtypes[:1] if problem.kv.is_latent else problem.kv.dtypes
    keys = buffers * config.columns * sum(x.itemsize for x in dtypes)
    size = (keys + config.rows * problem.query.dtype.itemsize) * widest(problem)
    fitting = _SHARED_MEMORY[device.capability] * 1024 // size
    return device.cores * max(min(fitting, _RESIDENT_WARPS // config.warps), 1)


def _is_by_warpgroups(config: TritonConfig, device: Device) -> bool:
    return device.capability in (90, 100, 103) and config.rows >= _WARPGROUP_ROWS


def is_wide(problem: Problem) -> bool:
    return max(problem.sizes.H, problem.sizes.Hv) > _WIDEST_WHOLE


def widest(problem: Problem) -> int:
    """The width under which the tables list the call."""
    return WIDE if is_wide(problem) else max(width(problem.sizes.H), width(problem.sizes.Hv), 64)


def products(problem: Problem) -> Products:
    if problem.query.dtype.itemsize == 2:
        return "16 bits"
    return "exact" if problem.precision == Precision.HIGHEST else "tf32"


def width(size: int) -> int:
    """A tile's columns for a head of this size. Triton's tiles are powers of two."""
    return max(power_of_two(size), FEWEST_ROWS)


def head_chunks(
    problem: Problem, config: TritonConfig, sums_apart: bool = False
) -> tuple[HeadChunks, HeadChunks]:
    """Those of the keys and of the values. `sums_apart` asks for room for a chunk's second sum."""
    *_, H, Hv = problem.sizes
    most = _HELD if config.depth is None else _STREAMED
    keys, values = _widths(H, most), _widths(Hv, _SUMMED_APART if sums_apart else most)
    # In other chunks, the parts of an exact score would add up in another order than in training.
    if problem.kv.is_latent and config.depth is None and products(problem) != "exact":
        keys = _widths(H, max(values[0], _CHUNK))
        values = keys[: ceil_div(Hv, keys[0])]
    return HeadChunks(keys, config.depth), HeadChunks(values, config.depth)


def _widths(size: int, most: int) -> tuple[int, ...]:
    """Powers of two up to `most` that cover a head. The last of a wide head may be less."""
    if size <= _WIDEST_WHOLE:
        first = min(width(size), most)
        return (first,) * ceil_div(size, first)
    first = min(width(size), most)
    if size <= first * 3 // 4:
        first //= 2
    whole, rest = divmod(size, first)
    return (first,) * whole + (max(width(rest), _CHUNK),) * (rest > 0)


def chunks_for_bias(problem: Problem, device: Device) -> tuple[HeadChunks, HeadChunks]:
    """The kernel for dBias has only depths. An exact score keeps the forward pass's order."""
    keys, values = map(width, (problem.sizes.H, problem.sizes.Hv))
    if products(problem) == "exact":
        depth = of(problem, device).forward.depth or keys
    else:
        depth = min(keys, _CHUNK)
    return HeadChunks((), depth), HeadChunks((), min(values, _CHUNK))


def _with_terms(config: TritonConfig, problem: Problem) -> TritonConfig:
    """The terms take registers, and each stage holds a tile of a matrix of bias."""
    terms = problem.terms
    if config.rows == 128 and (terms.change_logits or terms.dropout):
        config = config._replace(warps=8)
    is_large = max(problem.sizes.H, problem.sizes.Hv, config.rows) > 64
    # A single query's bias is no matrix, and its tiles must be as wide as those of many.
    has_matrix = terms.bias is not None if problem.batch_invariant else terms.has_matrix_bias
    if has_matrix and config.stages > 1 and is_large:
        config = config._replace(columns=max(config.columns // 2, FEWEST_ROWS))
    return config
