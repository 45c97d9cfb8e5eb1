"""What the forward kernel's warpgroups read, and what they share."""

from typing import NamedTuple

from jflash._backends.mosaic.combine import EpilogueInputs
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SlicedPipeline
from jflash._backends.mosaic.tensor import Tensor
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
    keys: SlicedPipeline
    values: SlicedPipeline  # Without any slice where the keys' serve.
    stored: tuple[SlicedPipeline, ...] | None  # 8-bit keys and values, before the converter.
    relay: Relay | None  # For wide heads.
    gauge: Ref | None  # Unless it stands beside the values.
    staging: Ref  # None if the output goes to memory from the registers.
    terms: TermPipelines
    work_tiles: Pipeline
    wants_work: Ref  # None unless a second warp finds the work tiles. See `ForwardProducer`.
    landed: list[Ref]  # One for each warp that loads keys or values.
