"""Tile sizes and pipeline depths, by compute capability, kind of product and head size.

tests/backends/triton holds each entry to its card's shared memory and registers.
docs/design.md says how they were chosen.
"""

from typing import NamedTuple

from jax.lax import Precision

from jflash._backends.base import Device
from jflash._jax.numbers import power_of_two
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape

#: The shortest side of a product in Triton.
FEWEST_ROWS = 16


class Config(NamedTuple):
    """A block keeps `rows` queries or keys, and takes `columns` of the others at each step."""

    rows: int
    columns: int
    warps: int
    stages: int

    def tile(self, side: int) -> TileShape:
        """With queries (side 0) or keys (side 1) as its rows."""
        sides = (self.columns, self.rows) if side else (self.rows, self.columns)
        return TileShape(*sides, word_bits=8)


class Tuning(NamedTuple):
    """Attributes:
    forward: The forward kernel's.
    keys, queries: Those of the backward kernels whose rows these are.
    bias: That of the kernel for dBias.
    adds_dq: Whether the kernel for dK and dV adds dQ atomically, where it may. That saves two of
      seven products, which pays only where products are slow.
    """

    forward: Config
    keys: Config
    queries: Config
    bias: Config
    adds_dq: bool


#: For each kind of product and width: `forward`, `keys`, `queries` and `adds_dq`.
_Table = dict[tuple[str, int], tuple]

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
_AMPERE = _SMALL | {
    ("16 bits", 128): ((128, 64, 4, 2), (64, 64, 4, 2), (128, 32, 4, 2), False),
    ("16 bits", 256): ((64, 64, 4, 2), (64, 64, 8, 2), (64, 32, 4, 2), False),
    ("tf32", 128): ((64, 32, 4, 2), (64, 32, 4, 1), (64, 32, 4, 1), False),
    ("tf32", 256): ((64, 16, 4, 2), (32, 16, 4, 1), (32, 16, 4, 1), False),
}
#: `wgmma`, which needs 64 rows, in the 227 KiB of 9.0.
_HOPPER = _AMPERE | {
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
_BLACKWELL = _AMPERE | {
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

#: The kernel for dBias keeps no operand, so it takes the heads in chunks of this many columns.
_CHUNK = 64
#: The forward kernel has registers for a second sum of this many columns of the values.
SUMMED_APART = 128
#: In wider heads, a branch in a backward kernel makes Triton share the products badly among warps.
WIDEST_BRANCHED = 128
_BIAS = {"16 bits": (64, 64, 4, 2), "tf32": (64, 32, 4, 2), "exact": (32, 32, 4, 1)}


def of(problem: Problem, device: Device) -> Tuning:
    kind, columns = products(problem), max(width(max(problem.sizes[-2:])), 64)
    *configs, adds_dq = TABLES[device.capability][kind, columns]
    forward, keys, queries = (_with_terms(Config(*each), problem) for each in configs)
    bias = Config(*_BIAS[kind])
    if chunks(problem)[0] > 128:
        bias = bias._replace(rows=FEWEST_ROWS)
    return Tuning(forward, keys, queries, bias, adds_dq)


def products(problem: Problem) -> str:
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
    keys, values = map(width, problem.sizes[-2:])
    return keys if products(problem) == "exact" else min(keys, _CHUNK), min(values, _CHUNK)


def _with_terms(config: Config, problem: Problem) -> Config:
    """The terms take registers, and each stage holds a tile of a matrix of bias."""
    terms = problem.terms
    if config.rows == 128 and (terms.change_logits or terms.dropout):
        config = config._replace(warps=8)
    if terms.has_matrix_bias and config.stages > 1 and max(*problem.sizes[-2:], config.rows) > 64:
        config = config._replace(columns=max(config.columns // 2, FEWEST_ROWS))
    return config
