"""Operations written in PTX, where Pallas has none, or one that is slow to run or to compile.

Matrices in registers have the layout that `tile` describes. JAX's interpreter cannot run PTX, so
the tests replace these functions by plain Pallas.
"""

from jflash._backends.mosaic.ptx.accumulator import (
    accumulate,
    park,
    plus_parked,
    send_parked,
    take_back,
)
from jflash._backends.mosaic.ptx.arrivals import expect_arrival, is_last_to_arrive
from jflash._backends.mosaic.ptx.barriers import (
    await_count,
    await_turn,
    count_up,
    fence,
    give_turn,
    take_ticket,
)
from jflash._backends.mosaic.ptx.dequantise import dequantise
from jflash._backends.mosaic.ptx.diagonals import store_diagonal_sums
from jflash._backends.mosaic.ptx.global_memory import (
    gather,
    load_rows,
    load_strips,
    store,
    store_addends,
    store_rows,
    store_strips,
)
from jflash._backends.mosaic.ptx.narrow import (
    load_queries,
    narrow_scores,
    narrow_sums,
    over_keys,
    rows_as_columns,
    store_transposed,
)
from jflash._backends.mosaic.ptx.registers import (
    any_in_warp,
    bitcast,
    copied,
    even_and_odd,
    fma,
    function,
    hide,
    opaque,
    opaque_zero,
    own_largest,
    pin,
    shortened,
    widened,
)
from jflash._backends.mosaic.ptx.runs import load_runs, store_runs
from jflash._backends.mosaic.ptx.scattered import await_gather, start_gather
from jflash._backends.mosaic.ptx.shared_memory import (
    any_nonzero,
    fill,
    load_diagonals,
    load_matrix,
    load_tile,
    load_words,
    store_matrix,
    zero_rows,
    zero_rows_between,
)
from jflash._backends.mosaic.ptx.threads import from_lane, lane, take, thread

__all__ = [
    "accumulate",
    "any_in_warp",
    "any_nonzero",
    "await_count",
    "await_gather",
    "await_turn",
    "bitcast",
    "copied",
    "count_up",
    "dequantise",
    "even_and_odd",
    "expect_arrival",
    "fence",
    "fill",
    "fma",
    "from_lane",
    "function",
    "gather",
    "give_turn",
    "hide",
    "is_last_to_arrive",
    "lane",
    "load_diagonals",
    "load_matrix",
    "load_queries",
    "load_rows",
    "load_runs",
    "load_strips",
    "load_tile",
    "load_words",
    "narrow_scores",
    "narrow_sums",
    "opaque",
    "opaque_zero",
    "over_keys",
    "own_largest",
    "park",
    "pin",
    "plus_parked",
    "rows_as_columns",
    "send_parked",
    "shortened",
    "start_gather",
    "store",
    "store_addends",
    "store_diagonal_sums",
    "store_matrix",
    "store_rows",
    "store_runs",
    "store_strips",
    "store_transposed",
    "take",
    "take_back",
    "take_ticket",
    "thread",
    "widened",
    "zero_rows",
    "zero_rows_between",
]
