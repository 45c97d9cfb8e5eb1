"""The Triton back end: dense, masked, in float32, and beside the Hopper back end."""

import dataclasses
import functools

from benchmarks import machine, ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import GIB, Case
from benchmarks.suites import dense, masks
from benchmarks.suites.common import attention_case

_case = functools.partial(attention_case, implementation="triton")


def _in_float32(precision: str) -> Case:
    shape = Shape.of(B=4, T=4096, N=16, H=64, dtype="float32")
    attention = Attention(shape, causal=True, precision=precision)
    case = _case(f"float32, {precision}", attention, ["jax.nn"], group="float32")
    return dataclasses.replace(case, scratch=28 * GIB)  # jax.nn holds all the scores.


def _beside_hopper(shape: Shape, has_hopper: bool) -> Case:
    attention = Attention(shape)
    others = {"Hopper back end": ours.contender(attention, "hopper", "variant")}
    return _case(str(shape), attention, (), others if has_hopper else {}, group="small")


def cases() -> list[Case]:
    grid = [
        _case(name, each, ["FlashAttention-2"], group="dense")
        for name, each in dense.grid().items()
        if each.shape.H <= 128
    ]
    masked = [
        _case(name, each, ["FlexAttention"], group="masks")
        for name, each in masks.mask_set().items()
    ]
    has_hopper = machine.has_hopper()
    small = [
        _beside_hopper(Shape.of(B, T, 16, H), has_hopper)
        for B, T in [(4, 4096), (64, 256), (256, 128), (512, 64), (2048, 16)]
        for H in (16, 32, 64, 128)
    ]
    return [*grid, *masked, _in_float32("default"), _in_float32("highest"), *small]
