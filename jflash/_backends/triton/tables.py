"""Inside a kernel: the score terms' tables, by name. Names are resolved at compile time."""

import triton
import triton.language as tl

from jflash._backends.triton.plan import TermTable, TritonPlan
from jflash._backends.triton.tile import KEY, Buffers, TileIndex, along_side, table_start


@triton.constexpr_function
def has_table(name: str, names: tuple[str, ...]) -> bool:
    return name in names


@triton.constexpr_function
def position(name: str, names: tuple[str, ...]) -> int:
    return names.index(name)


@triton.jit
def load_table(name: tl.constexpr, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """Its values on a tile of scores: a scalar, [rows, 1] or [1, columns]."""
    return _load(plan.tables[position(name, plan.table_names)], buffers, at, plan)


@triton.jit
def own_rows(at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """The token in each row of a plain tile, [rows, 1]. As in a table, the last one repeats."""
    length: tl.constexpr = plan.keys.length if plan.side == KEY else plan.queries.length
    rows = at.row * plan.rows + tl.arange(0, plan.rows)[:, None]
    return rows if length % plan.rows == 0 else tl.minimum(rows, length - 1)


@triton.jit
def _load(table: TermTable, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    batch = at.batch if table.side == plan.side else at.batch + at.sequence
    start = table_start(buffers.words, table.packed, batch, at.head)
    words = tl.load(start) if table.packed.is_scalar else along_side(start, at, table.side, plan)
    return words.to(tl.float32, bitcast=True) if table.is_float else words
