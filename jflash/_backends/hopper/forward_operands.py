"""What the forward kernel's warpgroups read, and what they share."""

from typing import NamedTuple

from jflash._backends.mosaic.combine import EpilogueInputs
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, Tensor
from jflash._backends.mosaic.terms import TermOperands, TermPipelines
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import SchedulerTables


class ForwardInputs(NamedTuple):
    """In global memory. Without split-KV, the sinks are head words and not the epilogue's."""

    query: Ref
    key: Tensor
    value: Tensor
    scales: tuple[Ref | None, Ref | None]  # Of 8-bit keys and values.
    tests: MaskTests
    terms: TermOperands
    tables: SchedulerTables
    epilogue: EpilogueInputs


class ForwardShared(NamedTuple):
    """A block's shared memory."""

    queries: Pipeline
    keys: Pipeline
    values: Pipeline
    stored: tuple[Pipeline, ...] | None  # 8-bit keys and values, on their way to the converter.
    gauge: Ref | None  # Unless it stands beside the values.
    staging: Ref  # None under split-KV, which stores from the registers.
    terms: TermPipelines
    work_tiles: Pipeline
    wants_work: Ref  # None unless a second warp finds the work tiles. See `ForwardProducer`.
    landed: list[Ref]  # One for each warp that loads keys or values.
