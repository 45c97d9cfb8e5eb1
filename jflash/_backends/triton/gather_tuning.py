"""Tile sizes of the kernels that gather. Only those for 9.0 in 16 bits were timed."""

from typing import NamedTuple

from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._backends.triton.tuning import TritonConfig
from jflash._jax.numbers import power_of_two
from jflash._problem.problem import Problem
from jflash._schedule.gather import Selection

#: So many neighbouring queries go through the strips together that a run has about this many rows.
ROWS_A_RUN = 1024
#: The packs that go from tile to tile together.
LISTS_TOGETHER = 64
#: A block takes the pairs of about this many rows.
_ROWS_A_SPAN = 1024


class ByKeyConfig(NamedTuple):
    """A step has this many `rows`, and a block a `span` of pairs."""

    rows: int
    warps: int
    stages: int
    span: int


class ByKeyTuning(NamedTuple):
    """A strip has up to this many `keys`."""

    keys: int
    forward: ByKeyConfig
    backward: ByKeyConfig


class ByQueryTuning(NamedTuple):
    """A kernel's rows are keys, and its columns are those of a head. A pack has up to `heads`."""

    scores: TritonConfig
    d_query: TritonConfig
    heads: int


#: By the width of the head: `keys`, and the rows, warps and stages of each pass.
_Table = dict[int, tuple[int, tuple[int, int, int], tuple[int, int, int]]]
_HOPPER: _Table = {
    64: (128, (64, 4, 3), (64, 8, 3)),
    128: (64, (64, 4, 3), (128, 8, 3)),
    256: (32, (64, 4, 3), (64, 8, 3)),
}
_OTHERS: _Table = {
    64: (64, (64, 4, 3), (32, 4, 3)),
    128: (64, (64, 4, 3), (32, 8, 3)),
    256: (32, (32, 4, 3), (16, 8, 1)),
}
_FLOAT32: _Table = {
    64: (32, (32, 4, 3), (32, 4, 1)),
    128: (32, (32, 4, 1), (16, 4, 1)),
    256: (16, (16, 4, 1), (16, 8, 1)),
}


def by_key(problem: Problem, device: Device) -> ByKeyTuning:
    table = _HOPPER if device.capability == 90 else _OTHERS
    if tuning.products(problem) != "16 bits":
        table = _FLOAT32
    keys, *passes = table[tuning.widest(problem)]
    selection = Selection.of(problem)
    assert selection is not None
    span = max(_ROWS_A_SPAN // power_of_two(selection.group), 2)
    return ByKeyTuning(keys, *(ByKeyConfig(*each, span) for each in passes))


def by_query(problem: Problem, device: Device) -> ByQueryTuning:
    width = min(tuning.width(problem.sizes.H), 128)
    if device.capability == 90:
        return ByQueryTuning(TritonConfig(128, 64, 8, 3), TritonConfig(64, width, 8, 3), 128)
    return ByQueryTuning(TritonConfig(32, 64, 4, 2), TritonConfig(32, width, 4, 2), 32)
