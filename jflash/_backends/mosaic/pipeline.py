"""Ring buffers in shared memory, between the warpgroups that fill them and those that read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, share_of, start_read
from jflash._jax.numbers import Numeric, ceil_div, round_up
from jflash._schedule.conditions import pack_bits
from jflash._schedule.idle_tokens import Idle, Span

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
        cls,
        stages: int,
        rows: int,
        columns: int,
        dtype: Any,
        *,
        readers: int,
        extras: int = 0,
        has_spare: bool = False,
    ) -> "Ring":
        """A ring of tiles for `load`, whose writer adds `extras` copies to each entry.

        With `has_spare`, a chunk that `load` leaves alone follows each tile.
        """
        columns = round_up(columns, 16)  # The depth of one instruction. TMA fills up with zeros.
        data = Tile.buffer(stages, rows, columns + CHUNK * has_spare, dtype)
        arrivals = ceil_div(columns, CHUNK) + extras
        return cls.of(data, stages, arrivals=arrivals, readers=readers, columns=columns)

    def slot(self, n: Numeric) -> Numeric:
        assert self.stages.bit_count() == 1
        return n & (self.stages - 1) if self.stages > 1 else 0

    def __getitem__(self, n: Numeric) -> Tile:
        return Tile(self.data.at[self.slot(n)], self.columns)

    def spare(self, n: Numeric) -> Tile:
        """The chunk that follows entry n, in a ring that has one."""
        return Tile(self[n].ref.at[pl.ds(self[n].chunks, 1)], CHUNK)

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

        Readers find the rows of idle tokens zeroed: their weight is zero, but they may hold NaN,
        which a product would spread. `landed` is the writer's own `landing_barrier`.
        """
        tile, (batch, index, head), full = self[n], source, self.full.at[self.slot(n)]
        read = functools.partial(start_read, tile, tensor.array, batch, index * tile.shape[0], head)

        def cleaned(zero_idle: Callable[[], None]) -> None:
            read(landed)
            for _ in range(_MOST_CHUNKS - tile.chunks):
                plgpu.barrier_arrive(landed)
            plgpu.barrier_wait(landed)
            zero_idle()
            ptx.fence()
            for _ in range(tile.chunks):
                self.publish(n)

        cleaning = tensor.cleaning(tile, source)
        self.acquire(n)
        if cleaning is None:
            read(full)
        else:
            lax.cond(cleaning[0], lambda: cleaned(cleaning[1]), lambda: read(full))


class Tensor(NamedTuple):
    """[B, length, heads, size] in global memory, and one way to tell any idle tokens.

    Attributes:
      idle: [B or 1, tiles, words]. Bits, as `pack` lays them out.
      span: Of the other tokens.
    """

    array: Ref
    idle: Ref | None = None
    span: Span | None = None

    @classmethod
    def of(cls, array: jax.Array, idle: Idle, rows: int) -> "Tensor":
        """For tiles of this many tokens."""
        if idle is None or isinstance(idle, Span):
            return cls(array, span=idle)
        words = 2 if rows <= 64 else 4
        return cls(array, pack_bits(idle, rows, bits=rows // words).astype(np.uint32))

    def cleaning(self, tile: Tile, source: "Source") -> tuple[jax.Array, Callable[[], None]] | None:
        """Whether a tile has idle tokens, and how to zero them. None if no tile can have any."""
        if self.span is not None:
            return self._outside_the_span(tile, source)
        if self.idle is None:
            return None
        bits = share_of(self.idle, source.batch, source.tile)
        words = (bits[i] for i in range(bits.shape[0]))
        return functools.reduce(lax.bitwise_or, words) != 0, lambda: ptx.zero_rows(tile, bits)

    def _outside_the_span(self, tile: Tile, source: "Source") -> Any:
        rows, first = np.int32(tile.shape[0]), source.tile * tile.shape[0]

        def ends() -> Span:
            return jax.tree.map(lambda x: share_of(x, source.batch, 0)[0], self.span)

        def zero() -> None:
            start, stop = ends()  # Again, as the producer has no registers to hold them.
            ptx.zero_rows_between(tile, lax.max(stop - first, np.int32(0)), rows)
            if start is not None:
                ptx.zero_rows_between(tile, 0, jnp.clip(start - first, 0, rows))

        start, stop = ends()
        has_any = (stop - first < rows) & (stop < self.array.shape[1])
        return has_any if start is None else has_any | (start > first), zero


class Source(NamedTuple):
    """Which tile of a tensor to load."""

    batch: Numeric
    tile: Numeric
    head: Numeric


def landing_barrier() -> Any:
    return plgpu.Barrier(num_arrivals=_MOST_CHUNKS)
