"""Inside a kernel: runs a `score_mod`'s instructions on a tile.

Kernels that do so are compiled without fusion, so that all of them round a logit alike.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from jflash._backends.triton.instructions import Instruction
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.tables import column_parts, load_table, own_rows
from jflash._backends.triton.tile import KEY, Buffers, TileIndex


@triton.jit
def evaluate(score: tl.tensor, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tuple:
    """All values of `plan.score_mod`, by their places. The compiler drops those that go unread."""
    values = (score,)  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(plan.score_mod.instructions)):
        values += (_value(plan.score_mod.instructions[i], values, buffers, at, plan),)
    return values


@triton.jit
def _value(
    step: Instruction, values: tl.tuple, buffers: Buffers, at: TileIndex, plan: TritonPlan
) -> tl.tensor:
    x = values[step.first]
    if step.name == "table":
        value = _from_word(load_table(step.detail, buffers, at, plan), step.dtype)
    elif step.name == "constant":
        value = _from_word(tl.full((), step.detail, tl.int32), step.dtype)
    elif step.name == "i - j":
        value = _distance(1, step.detail, _dtype(step.dtype), at, plan)
    elif step.name == "j - i":
        value = _distance(-1, step.detail, _dtype(step.dtype), at, plan)
    elif step.name == "convert":
        value = x.to(_dtype(step.dtype))
    elif step.name == "round":
        value = x.to(_dtype(step.dtype)).to(tl.float32)
    elif step.name == "opaque":  # All grids have one axis, which no compiler knows.
        value = x | tl.program_id(2).to(x.dtype)
    elif step.name == "where":
        value = tl.where(x, values[step.second], values[step.third])
    elif step.name == "fma":
        value = tl.fma(x, values[step.second], values[step.third])
    else:
        value = _arithmetic(step.name, x, values[step.second])
    return value


@triton.jit
def _distance(
    sign: tl.constexpr, offset: tl.constexpr, dtype: tl.constexpr, at: TileIndex, plan: TritonPlan
) -> tl.tensor:
    """sign * (i - j), in one instruction for each score."""
    by_row: tl.constexpr = -sign if plan.side == KEY else sign
    first = by_row * (own_rows(at, plan) - at.column * plan.columns) + sign * offset
    shared, constant = column_parts(plan)
    return (first - by_row * shared).to(dtype) + (-by_row * constant).to(dtype)


@triton.jit
def _arithmetic(name: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if name == "add":
        value = x + y
    elif name == "sub":
        value = x - y
    elif name == "mul":
        value = x * y
    elif name == "div":
        value = x / y
    elif name == "quotient":
        value = x // y
    elif name == "remainder":
        value = x % y
    elif name == "abs":
        value = tl.abs(x)
    elif name == "max":
        value = tl.maximum(x, y, tl.PropagateNan.ALL)
    elif name == "min":
        value = tl.minimum(x, y, tl.PropagateNan.ALL)
    elif name == "and":
        value = x & y
    elif name == "or":
        value = x | y
    elif name == "xor":
        value = x ^ y
    elif name == "eq":
        value = x == y
    elif name == "ne":
        value = x != y
    elif name == "lt":
        value = x < y
    elif name == "le":
        value = x <= y
    elif name == "gt":
        value = x > y
    elif name == "ge":
        value = x >= y
    else:
        value = from_library(name, x, y)
    return value


@triton.jit
def from_library(name: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A function of float32, to within a few roundings. Triton's own are far rougher."""
    if name == "pow":
        value = libdevice.pow(x, y)
    elif name == "sqrt":  # The library's calls a subroutine, which stalls products in flight.
        value = tl.sqrt(x)
    elif name == "to int32":  # As in JAX, these stop at the ends of the range, and NaN becomes 0.
        value = libdevice.float2int_rz(x)
    elif name == "to uint32":
        value = libdevice.float2uint_rz(x).to(tl.uint32)
    else:
        value = getattr(libdevice, name)(x)
    return value


@triton.jit
def _from_word(word: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return word != 0 if dtype == "bool" else word.to(_dtype(dtype), bitcast=True)


@triton.constexpr_function
def _dtype(name: str) -> tl.dtype:
    return getattr(tl, name)
