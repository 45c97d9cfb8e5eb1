"""Split-KV by a list: cuts the walks that are too long, and orders all parts for a queue.

In a mixed batch, only the device knows which rows of tiles are few and long, as in decoding, and
which are many, as in a prompt. The former must be split to fill the GPU. The latter must stay
whole, so that neighbours read their keys at the same time, through the cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax.numbers import ceil_div, count_at_most
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.walks import Schedule, by_length

#: With `batch_invariant`, each run of this many keys, a leg, has a softmax of its own. Their
#: results are merged in order, whether one block makes them all or each has a block.
LEG_KEYS = 2048
#: A walk is split if it is longer than a worker's fair share of all steps over this.
_SPLITS_A_WORKER = 2
#: Longer parts may take this much more than the fair share, if they fill whole waves.
_SLACK = 1.08
#: A split has at least this many steps, and one more for each `_ROWS_A_STEP` rows of its results.
_FEWEST_STEPS = 4
_ROWS_A_STEP = 10
#: The work that follows the start of a long part should last this many times as long as it.
_CLOSING = 1.5
#: Where all splits but a walk's first are single legs, there may be this many, with so many rows.
_MOST_LEGS = 4096
_ROWS_OF_LEGS = 2**15


class SplitLimits(NamedTuple):
    """What shapes tell of a list. It is for one of the heads that walk alike.

    Attributes:
      rows: Rows of tiles.
      copies: How many heads walk alike.
      workers: How many blocks run at once.
      extra: The most splits, if each walk's first is not counted.
      partial_rows: The most rows in the results of all splits.
      fills_waves: Whether fewer and longer parts are better, if they fill whole waves of blocks.
        That holds for wide heads, where a split's results are large.
    """

    rows: int
    copies: int
    workers: int
    extra: int
    partial_rows: int
    fills_waves: bool

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        row_tiles: RowTiles,
        batch_and_packs: tuple[int, int],
        workers: int,
        columns: int | None,
        fills_waves: bool = False,
    ) -> "SplitLimits":
        """`columns` are the tiles of keys. With None, no size follows them."""
        batch, packs = batch_and_packs
        _, distinct, tiles = schedule.walks.count.shape
        rows, copies = batch * distinct * tiles, packs // distinct
        extra = ceil_div(_SPLITS_A_WORKER * workers, copies)
        partial_rows = 2 * extra * row_tiles.rows.used
        if schedule.encoding.is_ordered:
            extra = max(extra, _MOST_LEGS // copies)
            partial_rows = max(partial_rows, _ROWS_OF_LEGS // copies)
        if columns is not None:
            shortest = leg_steps(schedule) or _FEWEST_STEPS
            extra = min(extra, rows * (ceil_div(columns, shortest) - 1))
        partial_rows = min(partial_rows, 2 * extra * row_tiles.rows.used)
        return cls(rows, copies, workers, extra, partial_rows, fills_waves)

    def without_splits(self) -> "SplitLimits":
        """For a list that only orders whole walks."""
        return self._replace(extra=0, partial_rows=0)

    @property
    def parts(self) -> int:
        return self.rows + self.extra

    @property
    def split_rows(self) -> int:
        """The most walks that have several splits: each is longer than the same share of all."""
        return min(self.rows, self.extra, ceil_div(_SPLITS_A_WORKER * self.workers, self.copies))


class Splits(NamedTuple):
    """The work of one of the heads that walk alike.

    A row is a place in [B, heads that differ, tiles], flattened. A slot is where a split's results
    start among `SplitLimits.partial_rows`. It has as many rows as its tile has queries of all
    heads, and a walk's slots lie side by side.

    Attributes:
      parts: [SplitLimits.parts, 4], in the order in which to run them: the row, the first step, the
        number of steps, and the slot or -1 for a whole walk. The last may have no steps.
      total: [1]. How many have any.
      closing: [1]. If the heads go through the list one by one, the last this many must go
        together, or the last head's longest part would end late.
      split_rows: [SplitLimits.split_rows, 3]: the row, its first slot, and its number of splits.
        The last may have none.
    """

    parts: jax.Array
    total: jax.Array
    closing: jax.Array
    split_rows: jax.Array


class _Parts(NamedTuple):
    """The columns of `Splits.parts`."""

    row: jax.Array
    start: jax.Array
    steps: jax.Array
    slot: jax.Array


def leg_steps(schedule: Schedule) -> int | None:
    """The tiles in a leg, if the schedule is for a batch-invariant call."""
    return LEG_KEYS // schedule.tile.keys if schedule.encoding.is_ordered else None


def split(schedule: Schedule, row_tiles: RowTiles, limits: SplitLimits) -> Splits:
    """A tile whose queries see no key gets one step, as it has results to write."""
    used = _of_rows(row_tiles.count[:, None] * row_tiles.rows.heads, schedule, limits)
    counts = _of_rows(schedule.walks.count, schedule, limits)
    steps = jnp.where(used > 0, jnp.maximum(counts, 1), 0)
    if limits.extra:
        parts, split_rows = _cut(schedule, steps, used, limits)
    else:
        zero = jnp.zeros_like(steps)
        parts = _Parts(jnp.arange(limits.rows, dtype=jnp.int32), zero, steps, zero - 1)
        split_rows = jnp.zeros((0, 3), jnp.int32)
    is_light = 2 * used[parts.row] <= row_tiles.rows.height
    order, total, closing = _order(parts.steps, is_light, limits)
    return Splits(jnp.stack(parts, -1)[order], total[None], closing[None], split_rows)


def _of_rows(x: jax.Array, schedule: Schedule, limits: SplitLimits) -> jax.Array:
    _, distinct, tiles = schedule.walks.count.shape
    return jnp.broadcast_to(x, (limits.rows // (distinct * tiles), distinct, tiles)).ravel()


def _cut(
    schedule: Schedule, steps: jax.Array, used: jax.Array, limits: SplitLimits
) -> tuple[_Parts, jax.Array]:
    """The parts, row by row, and `Splits.split_rows`. `used` counts each tile's rows in use."""
    share = steps.sum(dtype=jnp.float32) * (limits.copies / (_SPLITS_A_WORKER * limits.workers))
    longest = jnp.minimum(jnp.ceil(share), 2**30).astype(jnp.int32)
    longest = jnp.maximum(longest, _FEWEST_STEPS + used // _ROWS_A_STEP)

    # Split k > 0 of a walk starts at step k * size + shift.
    if (leg := leg_steps(schedule)) is None:
        if limits.fills_waves:
            longest = jnp.maximum(longest, _in_full_waves(steps, limits))
        extra = _within(limits, jnp.maximum(steps - 1, 0) // longest, used)
        size = jnp.maximum(ceil_div(steps, extra + 1), 1)
        extra = jnp.maximum(steps - 1, 0) // size
        shift = jnp.zeros_like(steps)
    else:  # Legs are merged from the left, so only the first split can hold several.
        skipped = _of_rows(schedule.words[..., 1], schedule, limits) % leg
        legs = ceil_div(skipped + steps, leg)
        wanted = jnp.where(steps > longest, legs - jnp.maximum(longest // leg, 1), 0)
        extra = _within(limits, jnp.maximum(wanted, 0), used)
        size = jnp.full_like(steps, leg)
        shift = (legs - extra - 1) * leg - skipped

    is_split = extra > 0
    room = jnp.where(is_split, (extra + 1) * used, 0)
    first_part, first_slot, earlier = _sums_before(jnp.stack([extra + 1, room, is_split]))
    part = np.arange(limits.parts, dtype=np.int32)
    row = count_at_most(first_part[None], part)[0] - 1
    k = part - first_part[row]
    start, stop = (jnp.minimum((k + i) * size[row] + shift[row], steps[row]) for i in range(2))
    start = jnp.where(k > 0, start, 0)
    count = jnp.where(k <= extra[row], stop - start, 0)
    slot = jnp.where(is_split[row], first_slot[row] + k * used[row], -1)

    number = np.arange(limits.split_rows, dtype=np.int32)
    found = count_at_most(earlier[None], number)[0] - 1
    splits = jnp.where(is_split[found] & (earlier[found] == number), extra[found] + 1, 0)
    return _Parts(row, start, count, slot), jnp.stack([found, first_slot[found], splits], -1)


def _in_full_waves(steps: jax.Array, limits: SplitLimits) -> jax.Array:
    """A length of parts that is sure to keep all workers busy in one or two waves, or else 0.

    Walks that are about equal need that: a nearly empty wave takes as long as a full one.
    """
    waves = np.arange(1, _SPLITS_A_WORKER + 1, dtype=np.int32)
    share = steps.sum(dtype=jnp.float32) * (_SLACK * limits.copies / limits.workers)
    lengths = jnp.clip(share / waves, 1, 2**30).astype(jnp.int32)
    parts = ceil_div(steps[None], lengths[:, None]).sum(1, dtype=jnp.int32)
    return lengths.max(where=parts <= waves * limits.workers // limits.copies, initial=0)


def _within(limits: SplitLimits, extra: jax.Array, used: jax.Array) -> jax.Array:
    """Each walk's extra splits, scaled down if they would pass the limits."""
    extra = jnp.where(_sums_before(extra[None] > 0)[0] < limits.split_rows, extra, 0)
    wanted = extra.astype(jnp.float32)
    excess = jnp.maximum(
        wanted.sum() / max(limits.extra, 0.5),
        (2 * wanted * used).sum() / max(limits.partial_rows, 0.5),
    )
    return jnp.where(excess > 1, (wanted / (excess * 1.001)).astype(jnp.int32), extra)


def _sums_before(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.int32)
    return lax.cumsum(x, 1) - x


def _order(
    steps: jax.Array, is_light: jax.Array, limits: SplitLimits
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The order of the parts, `Splits.total` and `Splits.closing`.

    Light parts have few queries and wait for memory, and the others for the tensor cores. So the
    two kinds are sorted apart, longest first, and then interleaved evenly, which keeps both busy.
    But all of a prompt's parts may be long, so the shortest light ones come after them.
    """
    is_light &= steps > 0
    total, light = (x.sum(dtype=jnp.int32) for x in (steps > 0, is_light))
    lengths = steps.astype(jnp.float32)
    # What all workers do while one works on the longest part, and on the longest of a prompt.
    meanwhile, beside_a_prompt = (
        _CLOSING * limits.workers * lengths.max(where=x, initial=0) for x in (steps > 0, ~is_light)
    )
    closing = jnp.clip(jnp.ceil(meanwhile / jnp.maximum(lengths.sum(), 1)), 1, limits.copies)
    if len(steps) > 2**15:  # The products below would overflow.
        return by_length(steps[None, None])[0, 0], total, closing.astype(jnp.int32)

    kept = 2**31 // len(steps) // 2 - 1
    order = by_length((jnp.minimum(steps, kept - 1) + is_light * kept)[None, None])[0, 0]
    share = beside_a_prompt / jnp.maximum(closing * lengths.sum(where=is_light), 1)
    last = (light * jnp.minimum(share, 1)).astype(jnp.int32)
    place = jnp.arange(len(steps), dtype=jnp.int32)
    before, after = ((place + i) * (light - last) // jnp.maximum(total - last, 1) for i in range(2))
    mixed = jnp.where(after > before, before, light + place - before)
    at_end = jnp.where(place < total, place - (total - light), place)
    return order[jnp.where(place < total - last, mixed, at_end)], total, closing.astype(jnp.int32)
