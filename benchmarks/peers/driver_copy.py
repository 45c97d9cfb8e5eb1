"""The CUDA driver's copy, through torch: the bar for an operation that is bound by memory."""

import numpy as np

from benchmarks.arrays import normal
from benchmarks.case import Call
from benchmarks.peers import in_torch


def build(moved: int) -> Call:
    """A copy that reads and writes about so many bytes in all. It is too long to need a graph."""
    rows = 256
    source = in_torch.tensor(
        normal(0, (rows, moved // (2 * rows * np.float32().nbytes)), "float32")
    )
    target = source.clone()
    return Call(lambda: [target.copy_(source)])
