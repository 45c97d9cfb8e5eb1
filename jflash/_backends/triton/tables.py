"""Inside a kernel: the score terms' tables, by name. Names are resolved at compile time."""

import triton
import triton.language as tl

from jflash._backends.gpu.diagonals import PLACES
from jflash._backends.triton.plan import TermTable, TritonPlan
from jflash._backends.triton.tile import KEY, Buffers, TileIndex, along_side, table_start

_QUERY_PLACE, _KEY_PLACE = (tl.constexpr(x.name) for x in PLACES)


@triton.constexpr_function
def has_table(name: str, names: tuple[str, ...]) -> bool:
    return name in names


@triton.constexpr_function
def position(name: str, names: tuple[str, ...]) -> int:
    return names.index(name)


@triton.jit
def load_table(name: tl.constexpr, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """Its values on a tile of scores: a scalar, [rows, 1], [1, columns] or [rows, columns]."""
    return _load(plan.tables[position(name, plan.table_names)], buffers, at, plan)


@triton.jit
def own_rows(at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """The token in each row of a plain tile, [rows, 1]. As in a table, the last one repeats."""
    length: tl.constexpr = plan.keys.length if plan.side == KEY else plan.queries.length
    rows = at.row * plan.rows + tl.arange(0, plan.rows)[:, None]
    return rows if length % plan.rows == 0 else tl.minimum(rows, length - 1)


@triton.jit
def column_parts(plan: TritonPlan) -> tuple[tl.tensor, tl.tensor]:
    """A tile's columns as a sum, each [1, columns].

    A thread's columns share the first part, and the second is a constant for each of them. Taken
    apart, they need no register for each column.
    """
    column = tl.arange(0, plan.columns)[None, :]
    return column & 6, column & ~6


@triton.jit
def _load(table: TermTable, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    if table.side is None:
        words = _along_diagonals(table, buffers, at, plan)
    else:
        words = _of_tokens(table, buffers, at, plan)
    return words.to(tl.float32, bitcast=True) if table.is_float else words


@triton.jit
def _of_tokens(table: TermTable, buffers: Buffers, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    batch = at.batch if table.side == plan.side else at.batch + at.sequence
    start = table_start(buffers.words, table.packed, batch, at.head)
    return tl.load(start) if table.packed.is_scalar else along_side(start, at, table.side, plan)


@triton.jit
def _along_diagonals(
    table: TermTable, buffers: Buffers, at: TileIndex, plan: TritonPlan
) -> tl.tensor:
    """From either of the layouts in `gpu.diagonals`."""
    start = table_start(buffers.words, table.packed, at.batch, at.head)
    if has_table(_QUERY_PLACE, plan.table_names):
        start += _of_tokens(
            plan.tables[position(_QUERY_PLACE, plan.table_names)], buffers, at, plan
        )
        start += _of_tokens(plan.tables[position(_KEY_PLACE, plan.table_names)], buffers, at, plan)
    else:
        length: tl.constexpr = plan.keys.length if plan.side == KEY else plan.queries.length
        rows: tl.constexpr = (length + plan.rows - 1) // plan.rows * plan.rows
        shared, constant = column_parts(plan)
        start += rows - own_rows(at, plan) + at.column * plan.columns + shared
        start += constant
    return load_in_place(start)


@triton.jit
def load_in_place(pointers: tl.tensor) -> tl.tensor:
    """Each thread loads the words of its own scores. `tl.load` would go through shared memory."""
    addresses = pointers.to(tl.int64, bitcast=True)
    ptx: tl.constexpr = "ld.global.nc.b32 $0, [$1];"
    return tl.inline_asm_elementwise(ptx, "=r,l", [addresses], tl.int32, True, 1)
