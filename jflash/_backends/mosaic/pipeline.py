"""Pipelines in shared memory, between the warpgroups that fill them and those that read them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.tensor import IdleRows, Reader, Tensor, TensorTile
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, chunk_columns
from jflash._jax.numbers import Numeric, ceil_div, round_up

#: In any entry of a pipeline: those of 576 columns.
_MOST_CHUNKS = 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A circular buffer of `stages` slots, each with a barrier for "full" and one for "free".

    Entry n, counted from the start of the kernel, lives in slot n % stages.

        a writer              acquire(n), fill the slot, publish(n)
        a reader   open(),    wait(n), read the slot, release(n)

    Attributes:
      arrivals: How many make a slot full: one for each writer, or for each TMA copy.
      columns: Of an entry that is a `Tile`.
    """

    data: Ref
    full: Ref
    free: Ref
    stages: int = dataclasses.field(metadata={"static": True})
    arrivals: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, data: Ref, stages: int, *, arrivals: int, readers: int, columns: int = 0
    ) -> "Pipeline":
        """What `launch` is to allocate. `data` has the stages as its first axis."""
        full = plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(data, full, free, stages, arrivals, columns)

    @classmethod
    def of_loads(
        cls,
        stages: int,
        rows: int,
        columns: int,
        dtype: DTypeLike,
        *,
        readers: int,
        extra_copies: int = 0,
        has_spare: bool = False,
        pieces: int = 1,
    ) -> "Pipeline":
        """A pipeline of tiles for `load`.

        An entry is full once `extra_copies` of the writer's own have arrived too. With
        `has_spare`, a chunk that `load` leaves alone follows each tile. `pieces` is the tensor's.
        """
        columns = round_up(columns, 16)  # The depth of one instruction. TMA fills up with zeros.
        data = Tile.buffer(stages, rows, columns + CHUNK * has_spare, dtype)
        arrivals = ceil_div(columns, chunk_columns(dtype)) * pieces + extra_copies
        return cls.of(data, stages, arrivals=arrivals, readers=readers, columns=columns)

    def slot(self, n: Numeric) -> Numeric:
        if self.stages.bit_count() > 1:
            return lax.rem(jnp.asarray(n, jnp.int32), np.int32(self.stages))
        return n & (self.stages - 1) if self.stages > 1 else 0

    def __getitem__(self, n: Numeric) -> Tile:
        return Tile(self.data.at[self.slot(n)], self.columns)

    def spare(self, n: Numeric) -> Tile:
        """The chunk that follows entry n, in a pipeline that has one."""
        return Tile(self[n].ref.at[pl.ds(self[n].chunks, 1)], CHUNK)

    def open(self) -> None:
        """Each reader starts by releasing all slots, so that the first entries can be acquired."""
        for slot in range(self.stages):
            plgpu.barrier_arrive(self.free.at[slot])

    def wait(self, n: Numeric) -> None:
        plgpu.barrier_wait(self.full.at[self.slot(n)])

    def release(self, n: Numeric, when: jax.Array | None = None) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(n)], predicate=when)

    def acquire(self, n: Numeric) -> None:
        plgpu.barrier_wait(self.free.at[self.slot(n)])

    def publish(self, n: Numeric) -> None:
        plgpu.barrier_arrive(self.full.at[self.slot(n)])

    def load(self, n: Numeric, tensor: Tensor, index: TensorTile, landed: Ref) -> None:
        """`load_slices` for a whole tile in entry n."""
        load_slices([Slice(self, n, 0, self.columns)], tensor, index, landed)


class Slice(NamedTuple):
    """Some columns of a tile, from `column` on, as entry n of a pipeline."""

    pipeline: Pipeline
    n: Numeric
    column: int
    columns: int

    @property
    def tile(self) -> Tile:
        return self.pipeline[self.n]._replace(columns=self.columns)

    @property
    def rows(self) -> int:
        return self.pipeline.data.shape[2]

    def wait(self) -> None:
        self.pipeline.wait(self.n)

    def release(self) -> None:
        self.pipeline.release(self.n)


def load_slices(slices: Sequence[Slice], tensor: Tensor, index: TensorTile, landed: Ref) -> None:
    """Acquires each slice of one tile, and starts the copies that fill and publish it.

    Readers find the rows of idle tokens zeroed: their weight is zero, but they may hold NaN,
    which a product would spread. For a tile that has any, the writer itself waits for the
    copies, on `landed`, its own `landing_barrier`. With None, idle tokens stay as they are.
    """
    rows = slices[0].rows
    pieces = tensor.pieces(rows)
    read = tensor.reader(rows, index)
    if tensor.is_gathered:
        _gather_slices(slices, read)
        return
    idle = None if landed is None else tensor.idle_rows(rows, index)

    def load(part: Slice) -> None:
        pipeline, n, column, _ = part
        tile = part.tile
        full = pipeline.full.at[pipeline.slot(n)]

        def read_and_zero(idle: IdleRows) -> None:
            read(tile, column, landed)
            _arrive(landed, _MOST_CHUNKS - tile.chunks, pieces)  # It serves tiles of any width.
            plgpu.barrier_wait(landed)
            idle.zero(tile)
            ptx.fence()
            _arrive(full, tile.chunks, pieces)  # In place of the copies' arrivals.

        pipeline.acquire(n)
        _arrive(full, pipeline[n].chunks - tile.chunks, pieces)
        if idle is None:
            read(tile, column, full)
        else:
            branches.either_in_a_warp(
                idle.exist, lambda: read_and_zero(idle), lambda: read(tile, column, full)
            )

    for part in slices:
        load(part)


def _gather_slices(slices: Sequence[Slice], read: Reader) -> None:
    """Inline PTX cannot name a barrier of Pallas's, so the writer itself waits for its copies."""
    for part in slices:
        part.pipeline.acquire(part.n)
        read(part.tile, part.column, None)
    for i, (pipeline, n, _, _) in enumerate(slices):
        ptx.await_gather(pending=len(slices) - 1 - i)
        _arrive(pipeline.full.at[pipeline.slot(n)], pipeline[n].chunks, pieces=1)


def open_all(*pipelines: Pipeline | None) -> None:
    """`Pipeline.open`, for those that exist."""
    for pipeline in pipelines:
        if pipeline is not None:
            pipeline.open()


def landing_barrier(pieces: int = 1) -> Ref:
    """See `load_slices`. `pieces` is that of the tensors that use it."""
    return plgpu.Barrier(num_arrivals=_MOST_CHUNKS * pieces)


def _arrive(barrier: Ref, chunks: int, pieces: int) -> None:
    """As the copies of this many chunks would."""

    def for_a_piece(*_: object) -> None:
        for _chunk in range(chunks):
            plgpu.barrier_arrive(barrier)

    if pieces == 1 or not chunks:
        for_a_piece()
    else:
        lax.fori_loop(0, pieces, for_a_piece, None)
