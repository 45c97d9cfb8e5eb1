"""The tiles of the kernels for tangents and second derivatives, whose blocks hold twice as much."""

from typing import NamedTuple

from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._backends.triton.tuning import FEWEST_ROWS, Products, TritonConfig
from jflash._problem.problem import Problem


class DerivativeTuning(NamedTuple):
    tangent: TritonConfig
    curvature: TritonConfig


_Sizes = tuple[int, int, int, int]
_Table = dict[tuple[Products, int], tuple[_Sizes, _Sizes]]

#: These fit into the shared memory of every card.
_ANY_CARD: _Table = {
    ("16 bits", 64): ((64, 32, 4, 2), (64, 32, 4, 2)),
    ("16 bits", 128): ((64, 16, 4, 2), (32, 32, 4, 1)),
    ("16 bits", 256): ((32, 16, 4, 2), (16, 16, 4, 1)),
    ("tf32", 64): ((64, 32, 4, 1), (32, 32, 4, 1)),
    ("tf32", 128): ((32, 16, 4, 1), (16, 16, 4, 1)),
    ("exact", 64): ((32, 32, 4, 1), (32, 16, 4, 1)),
    ("exact", 128): ((16, 16, 4, 1), (16, 16, 4, 1)),
}
#: The fastest of a search on an H100.
_HOPPER: _Table = _ANY_CARD | {
    ("16 bits", 64): ((64, 64, 4, 3), (64, 64, 4, 2)),
    ("16 bits", 128): ((128, 64, 8, 2), (128, 32, 8, 3)),
    ("16 bits", 256): ((32, 32, 4, 2), (32, 32, 4, 2)),
}


def widest(problem: Problem) -> int:
    return max(width for kind, width in _ANY_CARD if kind == tuning.products(problem))


def of(problem: Problem, device: Device) -> DerivativeTuning:
    table = _HOPPER if device.capability == 90 else _ANY_CARD
    configs = (TritonConfig(*x) for x in table[tuning.products(problem), tuning.widest(problem)])
    if problem.terms.has_matrix_bias:  # Each stage holds a tile of it, and one of its tangent.
        configs = (x._replace(columns=max(x.columns // 2, FEWEST_ROWS)) for x in configs)
    if problem.terms.names() or not problem.visibility.has_only_ranges():  # And their tables.
        configs = (x._replace(stages=min(x.stages, 2)) for x in configs)
    return DerivativeTuning(*configs)
