"""Ring buffers in shared memory, between the warpgroups that fill them and those that read them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper import ptx
from jflash._backends.hopper.tile import CHUNK, Ref, Tile, share_of, start_read
from jflash._conditions import pack
from jflash._static import Numeric, ceil_div, round_up

_MOST_CHUNKS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """Entry n, counted from the start of the kernel, lives in slot n modulo the ring's size.

    A writer calls `acquire` then `publish`; each reader calls `open` once, then `wait` and
    `release` for every entry. Before the launch the fields describe the memory to allocate.
    """

    data: Ref
    full: Ref
    free: Ref
    stages: int = dataclasses.field(metadata={"static": True})
    arrivals: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, data: Any, stages: int, *, arrivals: int, readers: int, columns: int = 0) -> "Ring":
        full = plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(data, full, free, stages, arrivals, columns)

    @classmethod
    def of_loads(
        cls, stages: int, rows: int, columns: int, dtype: Any, *, readers: int, extras: int = 0
    ) -> "Ring":
        """A ring of tiles for `load`, whose writer adds `extras` copies to each entry."""
        columns = round_up(columns, 16)  # The depth of one instruction. TMA fills up with zeros.
        data = Tile.buffer(stages, rows, columns, dtype)
        arrivals = ceil_div(columns, CHUNK) + extras
        return cls.of(data, stages, arrivals=arrivals, readers=readers, columns=columns)

    def slot(self, n: Numeric) -> Numeric:
        assert self.stages.bit_count() == 1
        return n & (self.stages - 1) if self.stages > 1 else 0

    def __getitem__(self, n: Numeric) -> Tile:
        return Tile(self.data.at[self.slot(n)], self.columns)

    def open(self) -> None:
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

    def load(self, n: Numeric, tensor: "Tensor", source: "Source", landed: Ref) -> None:
        """Acquires entry n and fills it.

        Readers find the rows of padding zeroed: their weight is zero, but they may hold NaN,
        which a product would spread. `landed` is the writer's own `landing_barrier`.
        """
        tile, (array, padding), (batch, index, head) = self[n], tensor, source
        row, full = index * tile.shape[0], self.full.at[self.slot(n)]
        if padding is not None:
            padding = share_of(padding, batch, index)
            words = (padding[i] for i in range(padding.shape[0]))
            has_padding = functools.reduce(lax.bitwise_or, words) != 0

        def direct() -> None:
            start_read(tile, array, batch, row, head, full)

        def cleaned() -> None:
            start_read(tile, array, batch, row, head, landed)
            for _ in range(_MOST_CHUNKS - tile.chunks):
                plgpu.barrier_arrive(landed)
            plgpu.barrier_wait(landed)
            ptx.zero_rows(tile, padding)
            ptx.fence()
            for _ in range(tile.chunks):
                self.publish(n)

        self.acquire(n)
        if padding is None:
            direct()
        else:
            lax.cond(has_padding, cleaned, direct)


class Tensor(NamedTuple):
    """[B, length, heads, size] in global memory, and which rows are padding if any can be."""

    array: Ref
    padding: Ref | None  # [B or 1, tiles, words]. Bits, as `pack` lays them out.

    @classmethod
    def of(cls, array: jax.Array, padding: jax.Array | None, rows: int) -> "Tensor":
        """For tiles of this many rows."""
        if padding is None:
            return cls(array, None)
        return cls(array, pack(padding, rows, bits=32))


class Source(NamedTuple):
    """Which tile of a tensor to load."""

    batch: Numeric
    tile: Numeric
    head: Numeric


def landing_barrier() -> Any:
    return plgpu.Barrier(num_arrivals=_MOST_CHUNKS)
