"""The block-sparse matrices of the sparse suite, and the plain softmax of a row of blocks."""

import numpy as np

from benchmarks.arrays import normal, to_numpy
from benchmarks.case import Expected
from jflash.sparse import BSR

SIDE = 8192
BLOCKS = (16, 32, 64, 128)


def stored_blocks(side: int, block: int) -> int:
    return round(0.1 * (side // block) ** 2)


def random_bsr(side: int, block: int, *batch: int) -> BSR:
    """A tenth of the blocks, in bf16. The last is among them, as the checks read the last row."""
    count = side // block
    others = np.random.default_rng(0).choice(count**2 - 1, stored_blocks(side, block) - 1, False)
    stored = np.append(np.sort(others), count**2 - 1)
    indptr = np.searchsorted(stored // count, np.arange(count + 1))
    # `normal` loops over the first axis, which must therefore be short.
    data = normal(0, (block, *batch, len(stored), block)).reshape(*batch, -1, block, block)
    return BSR(data, stored % count, indptr, (side, side))


def last_row(bsr: BSR) -> slice:
    """Where the last row's blocks are stored."""
    return slice(int(np.asarray(bsr.indptr)[-2]), None)


def softmax_of_row(blocks: np.ndarray) -> np.ndarray:
    """Of [..., blocks, height, width], over the blocks and their columns."""
    weights = np.exp(blocks - blocks.max((-3, -1), keepdims=True))
    return weights / weights.sum((-3, -1), keepdims=True)


def softmax_of_last_row(bsr: BSR) -> Expected:
    where = (*[slice(-1, None)] * (bsr.data.ndim - 3), last_row(bsr))
    return Expected(where, softmax_of_row(to_numpy(bsr.data[where])))
