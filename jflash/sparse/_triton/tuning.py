"""Tile sizes and pipeline depths of the block-sparse kernels.

They were measured on an H200, among those that fit every card. tests/sparse/triton
holds them to each card's shared memory and registers.
"""

from typing import NamedTuple

import numpy as np

from jflash._backends.base import Device
from jflash._backends.triton.tuning import width as product_side
from jflash._jax.numbers import ceil_div, power_of_two
from jflash.sparse._problem import BlockGrid, SparseSoftmax


class SparseConfig(NamedTuple):
    """A program makes `rows` by `columns` of a product, and adds `depth` terms at each step.

    In a softmax, a step takes `depth` such tiles.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def for_sample(layout: BlockGrid, free: int, dtype: np.dtype, device: Device) -> SparseConfig:
    """For the sampled product."""
    most = _longest_side(dtype, device)
    rows, columns = (min(product_side(x), most) for x in (layout.height, layout.width))
    is_large = dtype.itemsize == 4 or rows + columns > 128
    depth = min(product_side(free), 32 if is_large else 64)
    warps = 4 if rows * columns > 1024 else 2
    stages = 4 if dtype.itemsize == 2 and rows >= 64 else 3
    return SparseConfig(rows, columns, depth, warps, stages)


def for_multiply(
    layout: BlockGrid, free: int, batch: int, dtype: np.dtype, device: Device
) -> SparseConfig:
    """For sparse times dense. Tiles narrow until there is a program for each multiprocessor."""
    rows = min(product_side(layout.height), _longest_side(dtype, device))
    columns = min(product_side(free), 256 if dtype.itemsize == 2 and rows < 128 else 128)
    strips = batch * layout.groups * layout.rows * ceil_div(layout.height, rows)
    while columns > 32 and strips * ceil_div(free, columns) < device.cores:
        columns //= 2
    depth = min(product_side(layout.width), 32)
    # Triton gives half of the stages to the indices, on which the tiles' addresses depend.
    stages = 7 if depth * dtype.itemsize == 32 else 5
    return SparseConfig(rows, columns, depth, warps=4, stages=stages)


def splits(programs: int, steps: int, device: Device) -> int:
    """How many programs share the steps of each sampled tile, so that few blocks fill the GPU."""
    return max(min(2 * device.cores // programs, steps // 16), 1)


def for_softmax(problem: SparseSoftmax, is_backward: bool) -> SparseConfig:
    """A step covers about a mean row, or half of a causal one.

    A thread takes 64 bytes of it. In long rows it takes 128 if its registers hold nothing else, so
    that fewer rows are under way and the cache holds them.
    """
    layout = problem.pattern.layout
    dtype = problem.blocks.dtype
    per_warp = 32 * 64 // dtype.itemsize
    columns = min(power_of_two(layout.width), 128)
    mean = problem.pattern.entries * ceil_div(layout.width, columns) / (layout.groups * layout.rows)
    covered = mean * (1.2 if is_backward else 0.4 if problem.is_causal else 0.8)
    is_plain = not is_backward and not problem.is_causal and problem.relative is None
    if is_plain and covered * columns > 12 * per_warp:
        per_warp *= 2
    depth = min(power_of_two(int(covered)), 8 * per_warp // columns)
    rows = max(4 * per_warp // (depth * columns), 2 if columns * dtype.itemsize < 64 else 1)
    rows = min(rows, power_of_two(layout.height))
    warps = max(rows * columns * depth // per_warp, 1)
    return SparseConfig(rows, columns, depth, warps, stages=1)


def _longest_side(dtype: np.dtype, device: Device) -> int:
    """On compute capability 10, six products of 64 rows would overflow tensor memory."""
    return 128 if dtype.itemsize == 2 else 32 if device.capability // 10 == 10 else 64
