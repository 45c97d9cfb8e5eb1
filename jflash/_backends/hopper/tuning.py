"""Tile sizes and pipeline depths, by head size.

A block has 227 KiB of shared memory, and 512 registers a thread to share among its warpgroups.
ptxas keeps 26 of a warpgroup's registers from its accumulators. docs/design.md gives the reasons.
"""

from typing import NamedTuple

from jflash._problem import Problem, Sizes
from jflash._schedule import TileShape
from jflash._static import round_up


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
        the output's remainder.
      stages: How many tiles of keys and of values shared memory holds.
    """

    warpgroups: int
    keys: int
    query_in_registers: bool = False
    query_stages: int = 1
    take_turns: bool = False
    staging_columns: int = 128
    stages: int = 2

    @property
    def tile(self) -> TileShape:
        return TileShape(64 * self.warpgroups, self.keys)

    @property
    def prefetches_queries(self) -> bool:
        """Whether the next item's queries can arrive while this item runs."""
        return self.query_in_registers or self.query_stages > 1

    @property
    def registers(self) -> tuple[int, int]:
        """Of each computing warpgroup, and of the producer."""
        return (240, 24) if self.warpgroups == 2 else (160, 32)


class Backward(NamedTuple):
    """The backward kernel's shape. A tile has 64 queries.

    Attributes:
      keys: In a tile. With 128, each of two warpgroups makes dK and dV for 64 of them. With 64,
        one makes dV and the other dK.
      roomy: Whether a warpgroup's registers hold its keys, its values and two tiles of scores.
      stages: How many tiles of queries and of dO shared memory holds.
      key_stages: How many items' keys and values it holds.
      exchange_stages: How many tiles of dS it holds.
      dq_stages: How many pieces of dQ it holds for TMA to add. With none, the threads add them.
      dq_columns: In a piece of dQ.
      staging_columns: Of the buffer through which a warpgroup stores dK and dV.
      registers: Of each warpgroup that makes dK or dV, of dQ's, and of the producer.
    """

    keys: int
    roomy: bool = False
    stages: int = 2
    key_stages: int = 1
    exchange_stages: int = 2
    dq_stages: int = 2
    dq_columns: int = 64
    staging_columns: int = 64
    registers: tuple[int, int, int] = (208, 64, 32)

    @property
    def tile(self) -> TileShape:
        return TileShape(64, self.keys)


def forward(problem: Problem) -> Forward:
    sizes, block = problem.sizes, problem.visibility.block_size()
    if sizes.Hv > 128 or sizes.H > 192:
        return Forward(2, keys=64, take_turns=True)
    if sizes.H > 128:
        return Forward(2, keys=128, take_turns=True, staging_columns=64)
    if max(sizes.H, sizes.Hv) > 64:
        return Forward(2, keys=128, query_in_registers=True, staging_columns=256)
    # Small heads are bound by the softmax, which a third warpgroup hides better. Its taller
    # tiles waste more at the end of a short sequence, along the diagonal, and across blocks.
    if sizes.T > 2048 and (block is None or block[0] % 192 == 0):
        return Forward(3, keys=128, query_stages=2)
    return Forward(2, keys=128, query_in_registers=True, take_turns=True)


def backward(sizes: Sizes) -> Backward:
    widest = max(sizes.H, sizes.Hv)
    if widest <= 64:
        return Backward(keys=128, roomy=True, stages=4, key_stages=2)
    if widest <= 128:
        return Backward(keys=128, staging_columns=128)
    return Backward(
        keys=64,
        exchange_stages=1,
        dq_stages=0,
        dq_columns=64 if round_up(sizes.H, 64) % 128 else 128,
        registers=(192, 104, 24),
    )
