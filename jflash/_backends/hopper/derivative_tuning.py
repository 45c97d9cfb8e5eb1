"""Tile sizes and pipeline depths of the kernels for tangents and second derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

from jflash._backends.hopper import tuning
from jflash._jax.numbers import round_up
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: Two sums of this many columns take half of a warpgroup's registers.
WIDEST = 128


class DerivativeConfig(NamedTuple):
    """The shape of either kernel.

    Attributes:
      columns: In a tile.
      stages: How many tiles of the columns' tensors shared memory holds.
      row_stages: The same for the rows'.
      bias_stages: How many tiles of a bias, and of its tangent.
      staging_columns: Of the buffer through which a warpgroup stores its results. With none, they
        go straight from the registers.
      held_columns: How many of the first tensor's a warpgroup keeps in registers, never all.
        With both operands in shared memory, a product of 64 columns takes its whole bandwidth.
      rows: In a tile.
    """

    columns: int
    stages: int = 3
    row_stages: int = 2
    bias_stages: int = 2
    staging_columns: int = 128
    held_columns: int = 0
    rows: int = 128

    @property
    def overlaps(self) -> bool:
        """Whether a warpgroup may wait for a step's tiles while the last step's are in use."""
        return self.stages > 1

    def tile(self, side: Side) -> TileShape:
        """With this side as its rows."""
        sides = self.rows, self.columns
        return TileShape(*(sides if side is Side.QUERY else sides[::-1]))


class Holding(NamedTuple):
    """What a launch keeps in shared memory.

    Attributes:
      rows, columns: The head sizes of each side's tensors.
      more_tables: How many, beside those of the terms.
      biases: How many times a matrix of bias counts.
    """

    side: Side
    rows: Sequence[int]
    columns: Sequence[int]
    more_tables: int
    biases: int = 1


def tangent(problem: Problem, holding: Holding) -> DerivativeConfig:
    """A step has two tiles of products in registers, and the terms need as many again."""
    columns = 128 if _is_small(problem) else 64
    is_plain = tuning.is_plain(problem)
    config = DerivativeConfig(columns if is_plain else columns // 2)
    has_registers = (
        is_plain and problem.visibility.has_only_ranges() and not problem.is_for_backward
    )
    if has_registers and problem.sizes.H > 64:
        config = config._replace(held_columns=64)
    return _fitted(problem, holding, config)


def curvature(problem: Problem, holding: Holding) -> DerivativeConfig:
    """A step has four tiles of products in registers."""
    columns = 64 if _is_small(problem) and tuning.is_plain(problem) else 32
    return _fitted(problem, holding, DerivativeConfig(columns))


def _is_small(problem: Problem) -> bool:
    return max(problem.sizes.H, problem.sizes.Hv) <= 64


def _fitted(problem: Problem, holding: Holding, config: DerivativeConfig) -> DerivativeConfig:
    """Lowers one field after another until all fits. The last, a kilobyte, is for a gauge."""

    def shared_bytes(config: DerivativeConfig) -> int:
        rows, columns = (sum(2 * round_up(x, 64) for x in sizes) for sizes in holding[1:3])
        held = config.rows * (config.row_stages * rows + 2 * config.staging_columns)
        with_biases = config._replace(bias_stages=config.bias_stages * holding.biases)
        tile = config.tile(holding.side)
        terms = tuning.term_bytes(problem, with_biases, tile, holding.more_tables)
        return held + config.stages * config.columns * columns + terms + 1024

    savings = [("stages", 2), ("staging_columns", 64), ("row_stages", 1), ("staging_columns", 0)]
    for name, most in [*savings, ("bias_stages", 1), ("stages", 1)]:
        if shared_bytes(config) > tuning.SHARED_BYTES:
            config = config._replace(**{name: min(getattr(config, name), most)})
    return config
