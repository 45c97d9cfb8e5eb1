"""Tile sizes and pipeline depths, by compute capability, kind of product and head size.

Those for 9.0 are the fastest of a search on an H200. Those for 8.x come from timing their code on
the same card, and those for 10.x follow the shape of its instructions. tests/backends/triton holds
each entry to its card's shared memory and registers.
"""

from typing import Literal, NamedTuple

from jax.lax import Precision

from jflash._backends.base import Device
from jflash._jax.numbers import power_of_two
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: The shortest side of a product in Triton.
FEWEST_ROWS = 16

#: How the tensor cores multiply: 16-bit inputs, float32 rounded to TF32, or all bits of float32.
Products = Literal["16 bits", "tf32", "exact"]


class TritonConfig(NamedTuple):
    """A block keeps `rows` queries or keys, and takes `columns` of the others at each step."""

    rows: int
    columns: int
    warps: int
    stages: int

    def tile(self, side: Side) -> TileShape:
        """The schedule's tile, for a kernel whose rows are this side."""
        if side is Side.KEY:
            return TileShape(self.columns, self.rows, word_bits=8)
        return TileShape(self.rows, self.columns, word_bits=8)


class TritonTuning(NamedTuple):
    """The tiles of all kernels of one call.

    Attributes:
      forward: The forward kernel's.
      keys: Those of the kernel for dK and dV, and of the reduction kernel along keys.
      queries: Those of the reduction kernel along queries.
      bias: Those of the kernel for dBias.
      adds_dq: Whether the kernel for dK and dV adds dQ atomically, where it may. That saves two of
        seven products, which pays only where products are slow.
    """

    forward: TritonConfig
    keys: TritonConfig
    queries: TritonConfig
    bias: TritonConfig
    adds_dq: bool


#: For each kind of product and width: `forward`, `keys`, `queries` and `adds_dq`.
_Sizes = tuple[int, int, int, int]
_Table = dict[tuple[Products, int], tuple[_Sizes, _Sizes, _Sizes, bool]]

#: `mma.sync`, in the 99 KiB of compute capability 8.6, 8.9 and 12.
_SMALL: _Table = {
    ("16 bits", 64): ((128, 32, 4, 2), (128, 32, 4, 2), (128, 32, 4, 2), False),
    ("16 bits", 128): ((128, 64, 8, 2), (64, 64, 4, 2), (128, 32, 8, 2), False),
    ("16 bits", 256): ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2), False),
    ("tf32", 64): ((128, 32, 4, 2), (64, 32, 4, 2), (128, 32, 4, 2), True),
    ("tf32", 128): ((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1), False),
    ("tf32", 256): ((32, 32, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1), False),
    ("exact", 64): ((128, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2), True),
    ("exact", 128): ((64, 16, 4, 2), (16, 32, 4, 1), (16, 32, 4, 1), True),
    ("exact", 256): ((16, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1), False),
}
#: The same instructions, in the 163 KiB of 8.0.
_AMPERE: _Table = _SMALL | {
    ("16 bits", 128): ((128, 64, 4, 2), (64, 64, 4, 2), (128, 32, 4, 2), False),
    ("16 bits", 256): ((64, 64, 4, 2), (64, 64, 8, 2), (64, 32, 4, 2), False),
    ("tf32", 128): ((64, 32, 4, 2), (64, 32, 4, 1), (64, 32, 4, 1), False),
    ("tf32", 256): ((64, 16, 4, 2), (32, 16, 4, 1), (32, 16, 4, 1), False),
}
#: `wgmma`, which needs 64 rows, in the 227 KiB of 9.0.
_HOPPER: _Table = _AMPERE | {
    ("16 bits", 64): ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), False),
    ("16 bits", 128): ((64, 64, 4, 3), (64, 64, 4, 2), (128, 64, 8, 3), False),
    ("16 bits", 256): ((128, 64, 8, 2), (64, 64, 8, 2), (128, 32, 8, 3), False),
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
    # Six products would overflow tensor memory. Below 64 rows, Triton uses `mma.sync`.
    ("exact", 64): ((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1), True),
    ("exact", 128): ((32, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1), True),
}
#: Every compute capability for which Triton 3.6 writes PTX that can be assembled.
TABLES = {80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL, 103: _BLACKWELL}
TABLES |= dict.fromkeys((86, 87, 89, 120, 121), _SMALL)

#: A multiprocessor's shared memory, in KiB.
_SHARED_MEMORY = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}
_SHARED_MEMORY |= dict.fromkeys((86, 89, 120, 121), 100)
#: From this many rows on, 9.0 multiplies with `wgmma` and 10.x with `tcgen05`.
_WARPGROUP_ROWS = 64
#: A step of decoding takes up to this many keys, and this many bytes of them and their values.
_DECODING_KEYS = 64
_DECODING_BYTES = 2**15
#: With this many outputs in a tile, four warps have no registers for the sums of earlier legs.
_LARGE_OUTPUT = 128 * 128
#: The registers let about this many warps of the forward kernel share a multiprocessor.
_RESIDENT_WARPS = 16

#: The kernel for dBias keeps no operand, so it takes the heads in chunks of this many columns.
_CHUNK = 64
#: The forward kernel has registers for a second sum of this many columns of the values.
SUMMED_APART = 128
#: In wider heads, a branch in a backward kernel makes Triton share the products badly among warps.
WIDEST_BRANCHED = 128
_BIAS = {"16 bits": (64, 64, 4, 2), "tf32": (64, 32, 4, 2), "exact": (32, 32, 4, 1)}


def of(problem: Problem, device: Device) -> TritonTuning:
    kind = products(problem)
    row = TABLES[device.capability][kind, _widest(problem)]
    forward, keys, queries = (_with_terms(TritonConfig(*each), problem) for each in row[:3])
    if problem.batch_invariant and forward.rows * _widest(problem) >= _LARGE_OUTPUT:
        forward = forward._replace(warps=8)
    bias = TritonConfig(*_BIAS[kind])
    if chunks(problem)[0] > 128:
        bias = bias._replace(rows=FEWEST_ROWS)
    return TritonTuning(forward, keys, queries, bias, adds_dq=row[3])


def for_few_queries(problem: Problem, device: Device, rows: int) -> TritonConfig:
    """The forward kernel's, where a tile needs only this many rows."""
    usual = of(problem, device).forward
    height = width(rows)
    if (problem.batch_invariant or problem.is_for_backward) and _is_by_warpgroups(usual, device):
        # Other kernels must get the same bits, so the products keep their instruction.
        height = max(height, _WARPGROUP_ROWS) if device.capability == 90 else usual.rows
    if height >= usual.rows:
        return usual
    if height >= _WARPGROUP_ROWS:
        return usual._replace(rows=height, warps=4)
    keys = _DECODING_BYTES // (2 * _widest(problem) * problem.query.dtype.itemsize)
    keys = usual.columns if problem.batch_invariant else min(keys, _DECODING_KEYS)
    return TritonConfig(height, keys, warps=4, stages=3 if products(problem) == "16 bits" else 2)


def workers(problem: Problem, device: Device, config: TritonConfig) -> int:
    """About how many blocks of the forward kernel run at once."""
    buffers = config.stages if _is_by_warpgroups(config, device) else max(config.stages - 1, 1)
    keys = buffers * config.columns * sum(x.itemsize for x in problem.kv.dtypes)
    size = (keys + config.rows * problem.query.dtype.itemsize) * _widest(problem)
    fitting = _SHARED_MEMORY[device.capability] * 1024 // size
    return device.cores * max(min(fitting, _RESIDENT_WARPS // config.warps), 1)


def _is_by_warpgroups(config: TritonConfig, device: Device) -> bool:
    return device.capability in (90, 100, 103) and config.rows >= _WARPGROUP_ROWS


def _widest(problem: Problem) -> int:
    return max(width(problem.sizes.H), width(problem.sizes.Hv), 64)


def products(problem: Problem) -> Products:
    if problem.query.dtype.itemsize == 2:
        return "16 bits"
    return "exact" if problem.precision == Precision.HIGHEST else "tf32"


def width(size: int) -> int:
    """A tile's columns for a head of this size. Triton's tiles are powers of two."""
    return max(power_of_two(size), FEWEST_ROWS)


def chunks(problem: Problem) -> tuple[int, int]:
    """How many columns of the keys and of the values the kernel for dBias takes at a time.

    In chunks, the parts of an exact score would add up in another order than in the forward pass.
    """
    keys, values = map(width, (problem.sizes.H, problem.sizes.Hv))
    return keys if products(problem) == "exact" else min(keys, _CHUNK), min(values, _CHUNK)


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
