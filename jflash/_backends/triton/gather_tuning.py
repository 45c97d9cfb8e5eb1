"""Tile sizes of the kernels that gather. Only those for 9.0 in 16 bits were timed."""

from typing import NamedTuple

from jflash._backends import gathered
from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._backends.triton.tuning import TritonConfig
from jflash._jax.numbers import ceil_div, power_of_two
from jflash._problem.problem import Problem
from jflash._schedule.gather import Selection
from jflash._sizes import Side

#: The fewest rows that a block gathers, and the most for each `Side` of a kernel's rows.
_FEWEST_GATHERED = 512
_MOST_GATHERED = {Side.QUERY: 1024, Side.KEY: 4096}
_BLOCKS_A_CORE = 8
#: The packs that go from tile to tile together.
LISTS_TOGETHER = 128
#: A block reads so many parts of each row together, and writes so many numbers.
_PARTS_AT_ONCE = 16
_ADDED = 1024


class ByKeyTuning(NamedTuple):
    """The rows of the first two are queries, and those of the last are keys."""

    forward: TritonConfig
    d_query: TritonConfig
    d_keys: TritonConfig


class ByQueryTuning(NamedTuple):
    """A kernel's rows are keys, and its columns are those of a head. A pack has up to `heads`."""

    scores: TritonConfig
    d_query: TritonConfig
    heads: int


#: By the width of the head. A row's kernels have 64 rows or more, or none has, as their products
#: must be of one kind.
_Table = dict[int, tuple[tuple[int, int, int, int], ...]]
_HOPPER: _Table = {
    64: ((64, 64, 4, 1), (64, 64, 4, 1), (64, 64, 4, 3)),
    128: ((64, 64, 4, 1), (64, 64, 4, 1), (64, 32, 4, 5)),
    256: ((64, 32, 4, 1), (64, 32, 4, 1), (64, 64, 8, 3)),
}
_OTHERS: _Table = {
    64: ((64, 64, 4, 1), (64, 64, 4, 1), (64, 32, 4, 3)),
    128: ((64, 64, 4, 1), (64, 32, 4, 1), (64, 32, 4, 3)),
    256: ((32, 32, 4, 1), (32, 32, 4, 1), (32, 32, 4, 1)),
}
_FLOAT32: _Table = {
    64: ((32, 32, 4, 1),) * 3,
    128: ((32, 32, 4, 1), (16, 32, 4, 1), (16, 32, 4, 1)),
    256: ((16, 16, 4, 1),) * 3,
}


def by_key(problem: Problem, device: Device) -> ByKeyTuning:
    table = _HOPPER if device.capability == 90 else _OTHERS
    if tuning.products(problem) != "16 bits":
        table = _FLOAT32
    forward, d_query, d_keys = (TritonConfig(*each) for each in table[tuning.widest(problem)])
    block = gathered.selection_of(problem).block

    def fitted(config: TritonConfig) -> TritonConfig:
        if block <= config.columns:
            return config._replace(columns=tuning.width(block))
        if table is _HOPPER:  # The loop over a strip's tiles needs a pipeline.
            return config._replace(rows=128, warps=8, stages=3)
        return config

    return ByKeyTuning(fitted(forward), fitted(d_query), d_keys)


def pairs_a_block(selection: Selection, queries: int, side: Side, device: Device) -> int:
    """In a round of so many queries, for the kernel whose rows are this side's. A power of two.

    With more, a block loads its strip and adds to dK and dV less often. But its queries then spread
    further, and the parts push them out of the L2 cache.
    """
    B, _, S, N, K, _, _ = selection.problem.sizes
    rows = B * queries * N * selection.count
    rows_a_strip = rows // (B * K * ceil_div(S, selection.block))
    most = min(_MOST_GATHERED[side], rows_a_strip, rows // (_BLOCKS_A_CORE * device.cores))
    return max(power_of_two(max(most, _FEWEST_GATHERED)) // power_of_two(selection.group), 2)


def parts(strips: int, size: int) -> tuple[int, TritonConfig]:
    """How many strips' parts a block adds up at a time, and its tile of each."""
    at_once = min(power_of_two(strips), _PARTS_AT_ONCE)
    columns = tuning.width(size)
    return at_once, TritonConfig(max(_ADDED // columns, 1), columns, 4, 1)


def by_query(problem: Problem, device: Device) -> ByQueryTuning:
    width = min(tuning.width(problem.sizes.H), 128)
    if device.capability == 90:
        return ByQueryTuning(TritonConfig(128, 64, 8, 3), TritonConfig(64, width, 8, 3), 128)
    return ByQueryTuning(TritonConfig(32, 64, 4, 2), TritonConfig(32, width, 4, 2), 32)
