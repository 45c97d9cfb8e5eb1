"""What a kernel knows of its schedule at compile time: its work tiles, and its masks' tests."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jflash._backends.base import Device
from jflash._backends.triton.packing import PackedTable, Packer, Packers
from jflash._jax.numbers import ceil_div
from jflash._schedule.conditions import Bits, Condition, Negation, Range, SameId
from jflash._schedule.walks import Schedule

#: Unequal work tiles go longest first, for so many heads at a time that each multiprocessor gets
#: this many. All multiprocessors then end together, and the keys of those few heads stay in L2.
_WORK_TILES_TOGETHER = 4


class MaskTest(NamedTuple):
    """One of the schedule's conditions, as tables.

    Attributes:
      kind: "and" and "or" join the two tests before them, and "not" negates one. They have no
        tables.
      first: A range's `lo`, the rows' ids, or for bits each row's class.
      second: A range's `hi`, the columns' ids, or the words of bits. An end of a range that hides
        nothing is None.
      cell: How many columns share a bit.
      words: How many words of bits a row of a tile has.
      tiles: How many tiles a class has, or if the bits are listed, how many classes a pattern has.
      is_listed: As in `Bits`.
    """

    kind: Literal["range", "ids", "bits", "and", "or", "not"]
    first: PackedTable | None = None
    second: PackedTable | None = None
    cell: int = 1
    words: int = 1
    tiles: int = 1
    is_listed: bool = False


class WorkGrid(NamedTuple):
    """The work tiles of a launch, `batch * heads * tiles` in all. One block serves one.

    Attributes:
      entries: From `Schedule.longest_first`, each `length` words long. Under split-KV, they are
        from `Schedule.in_order`.
      runs: As in the schedule's `TileEncoding`.
      together: How many heads have their work tiles ordered by length together.
      listing: The schedule's.
    """

    entries: PackedTable
    length: int
    runs: int | None
    batch: int
    heads: int
    tiles: int
    together: int
    listing: PackedTable | None = None

    @property
    def work_tiles(self) -> int:
        return self.batch * self.heads * self.tiles


def work_grid(
    schedule: Schedule,
    batch_and_heads: tuple[int, int],
    packers: Packers,
    device: Device,
    listed_heads: int = 0,
    is_split: bool = False,
) -> WorkGrid:
    """`listed_heads` is B * N if the walks list heads, and 0 if they list tiles."""
    batch, heads = batch_and_heads
    schedule = schedule.in_groups(heads)
    counts = schedule.walks.count
    entries = schedule.in_order() if is_split else schedule.longest_first()
    tiles = counts.shape[2]
    # A list has a word for each tile of scores, and Triton's tiles are small: halve its memory.
    if schedule.encoding.runs is None and max(*entries.shape[2:], listed_heads) < 2**15:
        entries = entries.astype(np.int16)
    together = 1
    if not isinstance(counts, np.ndarray) or counts.min() < counts.max():
        wished = ceil_div(_WORK_TILES_TOGETHER * device.cores, tiles)
        together = ceil_div(batch * heads, max(batch * heads // wished, 1))
    packed = packers.walks.add(entries)
    listing = packers.walks.add(schedule.listing) if schedule.encoding.is_flat else None
    runs = schedule.encoding.runs
    return WorkGrid(packed, entries.shape[3], runs, batch, heads, tiles, together, listing)


def mask_tests(condition: Condition, masks: Packer, bits: Packer) -> Iterator[MaskTest]:
    """A flat list in postfix order, as Triton's time to hash a constant doubles with each level."""
    match condition:
        case Range(lo, hi):
            yield MaskTest("range", masks.add(lo), masks.add(hi))
        case SameId(rows, columns):
            yield MaskTest("ids", masks.add(rows), masks.add(columns))
        case Bits(words, classes):
            *_, tiles, count = words.shape
            tables = masks.add(classes), bits.add(words)
            yield MaskTest("bits", *tables, condition.cell, count, tiles, condition.is_listed)
        case Negation(part):
            yield from mask_tests(part, masks, bits)
            yield MaskTest("not")
        case _:
            for index, part in enumerate(condition.parts):
                yield from mask_tests(part, masks, bits)
                if index:
                    yield MaskTest("or" if condition.is_union else "and")
