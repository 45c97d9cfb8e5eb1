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
from jflash._backends.mosaic.ptx.barriers import (
    await_count,
    await_turn,
    count_up,
    fence,
    give_turn,
    take_ticket,
)
from jflash._backends.mosaic.ptx.dequantise import dequantise
from jflash._backends.mosaic.ptx.global_memory import (
    gather,
    load_rows,
    load_strips,
    prefetch,
    store,
    store_addends,
    store_rows,
    store_strips,
)
from jflash._backends.mosaic.ptx.registers import (
    any_in_warp,
    bitcast,
    copied,
    fma,
    function,
    hide,
    opaque,
    opaque_zero,
    pin,
    widened,
)
from jflash._backends.mosaic.ptx.shared_memory import (
    any_nonzero,
    fill,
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
    "await_turn",
    "bitcast",
    "copied",
    "count_up",
    "dequantise",
    "fence",
    "fill",
    "fma",
    "from_lane",
    "function",
    "gather",
    "give_turn",
    "hide",
    "lane",
    "load_matrix",
    "load_rows",
    "load_strips",
    "load_tile",
    "load_words",
    "opaque",
    "opaque_zero",
    "park",
    "pin",
    "plus_parked",
    "prefetch",
    "send_parked",
    "store",
    "store_addends",
    "store_matrix",
    "store_rows",
    "store_strips",
    "take",
    "take_back",
    "take_ticket",
    "thread",
    "widened",
    "zero_rows",
    "zero_rows_between",
]
