"""Tile sizes and pipeline depths of the block-sparse kernels."""

from typing import Any, NamedTuple

from jflash._backends.base import Device
from jflash._backends.triton.tuning import width as side


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swaps: bool = False


def for_sample(height: int, width: int, free: int, dtype: Any, device: Device) -> Config:
    return Config(min(side(height), 64), min(side(width), 64), 32, 4, 2)


def for_multiply(height: int, width: int, free: int, dtype: Any, device: Device) -> Config:
    return Config(min(side(height), 64), 64, min(side(width), 32), 4, 2)


def splits(programs: int, steps: int, device: Device) -> int:
    return max(min(device.cores // programs, steps // 8), 1)


def for_softmax(height: int, width: int, mean: float, dtype: Any, is_backward: bool) -> Config:
    return Config(4, min(side(width), 128), 4, 4, 1)
