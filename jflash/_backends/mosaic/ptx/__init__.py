"""Operations written in PTX, where Pallas has none, or one that is slow to run or to compile.

Matrices in registers have the layout that `tile` describes. JAX's interpreter cannot run PTX, so
the tests replace these functions by plain Pallas.
"""

from jflash._backends.mosaic.ptx.accumulator import accumulate, load_accumulated, zero_accumulated
from jflash._backends.mosaic.ptx.barriers import await_turn, fence, give_turn, take_ticket
from jflash._backends.mosaic.ptx.global_memory import (
    gather,
    load_rows,
    load_strips,
    store,
    store_rows,
    store_strips,
)
from jflash._backends.mosaic.ptx.registers import (
    any_in_warp,
    fma,
    function,
    hide,
    opaque,
    opaque_zero,
    pin,
    widened,
)
from jflash._backends.mosaic.ptx.shared_memory import (
    fill,
    load_matrix,
    load_tile,
    load_words,
    store_matrix,
    zero_rows,
    zero_rows_between,
)

__all__ = [
    "accumulate",
    "any_in_warp",
    "await_turn",
    "fence",
    "fill",
    "fma",
    "function",
    "gather",
    "give_turn",
    "hide",
    "load_accumulated",
    "load_matrix",
    "load_rows",
    "load_strips",
    "load_tile",
    "load_words",
    "opaque",
    "opaque_zero",
    "pin",
    "store",
    "store_matrix",
    "store_rows",
    "store_strips",
    "take_ticket",
    "widened",
    "zero_accumulated",
    "zero_rows",
    "zero_rows_between",
]
