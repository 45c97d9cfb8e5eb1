"""What the narrow kernel's warpgroups read, share and write."""

import dataclasses
from typing import NamedTuple

import jax

from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.query_rows import QueryRows
from jflash._backends.mosaic.tensor import Tensor
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import SchedulerTables
from jflash._schedule.conditions import Range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NarrowInputs:
    """In global memory.

    Attributes:
      query: [B * T * N, H].
      scales: Of 8-bit keys and of values. Each is None, or as `scales_of_rows` takes it.
      by_token: For each, whether its scale differs from token to token.
      ranges: The schedule's. `lo` is None if it hides nothing.
      alibi: Its slopes and the queries' positions, laid out like the ranges, or two None.
      sinks: [B or 1, N], or None.
    """

    query: Ref
    rows: QueryRows
    key: Tensor
    value: Tensor
    scales: tuple[Ref | None, Ref | None]
    ranges: Range
    alibi: tuple[Ref | None, Ref | None]
    sinks: Ref | None
    tables: SchedulerTables
    by_token: tuple[bool, bool] = dataclasses.field(metadata={"static": True})
    plan: TermsPlan = dataclasses.field(metadata={"static": True})


class NarrowShared(NamedTuple):
    """A block's shared memory. An entry of `sums` has a record for each warp and row of queries."""

    keys: Pipeline
    values: Pipeline
    sums: Pipeline
    work_tiles: Pipeline


class NarrowOutputs(NamedTuple):
    """In global memory.

    Attributes:
      out: [B * T * N * Hv / width, width], for the width of the epilogue's runs.
      lse: [B * T * N, 8]. Its odd columns hold the largest logit instead.
      splits: Flat. A record for each row of the scheduler's slots.
      arrivals: [blocks, 2]. A counter for the row that each block starts and others end.
    """

    out: Ref
    lse: Ref
    splits: Ref
    arrivals: Ref
