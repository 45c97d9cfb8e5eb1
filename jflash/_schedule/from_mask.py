"""Translates a call's mask into the conditions that one kernel tests.

Each kind of mask has a case in `Translator._condition`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._functions.closures import Hoisted, over_axes
from jflash._jax.numbers import (
    INT32_MAX,
    Numeric,
    array_module,
    ceil_div,
    count_at_most,
    saturating_add,
)
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._problem.visibility import Tokens, per_row
from jflash._schedule import box_patterns
from jflash._schedule.block_lists import BlockList
from jflash._schedule.conditions import (
    Bits,
    Condition,
    Grid,
    Junction,
    Negation,
    Range,
    TileList,
    all_of,
    pack_bits,
    same_id,
)
from jflash._schedule.evaluated import Evaluated
from jflash._schedule.in_boxes import InBoxes
from jflash._schedule.tile_lists import Candidates, SortedTiles
from jflash._sizes import Side

#: XLA may spend several bytes a score on the way to a table. It gets this many scores at once.
SCORES_AT_ONCE = 2**25
#: A static table of up to this many booleans is made by NumPy, and costs no launch.
_MOST_ON_HOST = 2**22


@dataclasses.dataclass(frozen=True)
class Translator:
    """One kernel's view of the scores.

    Attributes:
      rows, columns: The tokens along each side.
      rows_are_keys: As in the backward pass.
      grid: The kernel's tiles.
      batch_ids, head_ids: The user's numbers of the batch rows and heads, [B or 1] and [1, N].
      span: For ranges alone: a row stands for its own token and this many after it.
      sequences: The most that a batch row has, or None if that is not known.
      listed: The only tiles that will be visited, if the schedule follows a list.
    """

    rows: Tokens
    columns: Tokens
    rows_are_keys: bool
    grid: Grid
    batch_ids: Numeric
    head_ids: Numeric
    span: Numeric = 0
    sequences: int | None = None
    listed: SortedTiles | None = None

    def whole(self, mask: Mask) -> Condition:
        """The mask, confined to each row's own sequence."""
        rows = self.rows
        stop = self.rows.extent
        # Results past the last query are dropped, and repeating its range keeps full tiles full.
        # But rows past the last key would add to dQ.
        if self.rows_are_keys:
            xp = array_module(stop)
            exists = xp.arange(rows.index.shape[-1], dtype=np.int32)[None, None] < rows.count
            stop = xp.where(exists, stop, 0)
        return all_of(self._range(per_row(0), stop), self._condition(mask))

    def _condition(self, mask: Mask) -> Condition:
        match mask:
            case _masks.Intersection(parts):
                everything = self._range(per_row(0), per_row(INT32_MAX))
                return all_of(*map(self._condition, parts)) if parts else everything
            case _masks.Union(parts):
                return Junction(tuple(map(self._condition, parts)), is_union=True)
            case _masks.Complement(part):
                # An empty walk visits pattern 0, which must hide all.
                return Negation(dataclasses.replace(self, listed=None)._condition(part))
            case _masks.Causal():
                return self._window(None, 0)
            case _masks.Window(left, right):
                return self._window(left, right)
            case _masks.Prefix(length):
                return self._prefix(saturating_add(per_row(length), opaque(-self.rows.key_offset)))
            case _masks.Segments():
                # Where no list skips the tiles between ids that share a bucket, a sort pays.
                ids = mask.as_int32(ranked=not self.grid.is_short)
                sides = (x[:, None] for x in ids)
                return self._same_id(*sides, buckets=self.rows.count + self.columns.count + 1)
            case _masks.Blocks(layout):
                return self._blocks(layout.astype(bool), mask.grain())
            case _masks.Selected() if self.rows.sequence is not None:
                return self._selected_in_sequences(mask)
            case _masks.ListedBlocks() if self.listed is not None:
                return self._block_list(mask).listed_bits(self.listed)
            case _masks.ListedBlocks():
                return self._block_list(mask).bits(self.rows.index)
            case _masks.Neighborhood():
                return self._neighborhood(mask)
            case InBoxes(boxes, rest):
                _, bits = box_patterns.listed(boxes, self._side, self.grid)
                return all_of(bits, *map(self._condition, rest))
            case _masks.Booleans(array):
                return self._booleans(array)
            case _masks.FromFunction(fn):
                return self._function(fn)
            case _masks.Tree():
                return self._tree(mask)
            case Evaluated():
                return mask.condition(self.rows, self.columns, self.rows_are_keys, self.grid)
        raise TypeError(f"mask must be one of jflash.masks, got {type(mask).__name__}")

    def with_a_list(self, mask: Mask) -> tuple["Translator", TileList | None]:
        """The translator for a schedule that may follow a list of tiles, and any such list."""
        parts = list(_masks.atoms(mask))
        if parts and isinstance(parts[0], InBoxes):
            return self, box_patterns.listed(parts[0].boxes, self._side, self.grid)[0]
        if not any(map(_is_sparse, parts)):
            return self, None
        candidates = self.candidates(mask)
        rows = ceil_div(self.rows.count, self.grid.height)
        listed = None if candidates is None else SortedTiles.if_few(candidates, rows, self.grid)
        if listed is None:
            return self, None
        return dataclasses.replace(self, listed=listed), listed.tiles()

    def candidates(self, mask: Mask) -> Candidates | None:
        """All tiles that may be visible, or None if shapes allow no short list of them."""
        found = [self._in_reach(*mask.reach())]
        match mask:
            case _masks.Intersection(parts):
                found += map(self.candidates, parts)
            case _masks.Union(parts):
                each = [x for part in parts if (x := self.candidates(part)) is not None]
                found.append(Candidates.joined(each) if len(each) == len(parts) else None)
            case _masks.ListedBlocks():
                found.append(Candidates(*self._block_list(mask).tiles()))
            case _masks.Prefix(int(length)):
                found.append(self._in_prefix(length))
        return min((x for x in found if x is not None), key=lambda x: x.size, default=None)

    def _in_reach(self, left: float, right: float) -> Candidates | None:
        grid = self.grid._replace(batch=1, heads=1)
        if left + right + grid.height >= self.columns.count:
            return None
        start, stop, *_ = self._window(int(left), int(right)).edges(grid)
        return Candidates.of_runs(start, stop, int(left + right + grid.height) // grid.width + 2)

    def _in_prefix(self, length: int) -> Candidates:
        rows, columns = self.rows.count, self.columns.count
        if self.rows_are_keys:
            rows = min(max(length, 1), rows)
        else:
            columns = min(max(length, 1), columns)
        start = np.zeros((1, 1, ceil_div(rows, self.grid.height)), np.int32)
        tiles = ceil_div(columns, self.grid.width)
        return Candidates.of_runs(start, start + tiles, tiles)

    def _block_list(self, mask: _masks.ListedBlocks) -> BlockList:
        counts = self.rows.count, self.columns.count
        return BlockList.of(mask, self._side, counts, self.grid)

    def _range(self, lo: Numeric, hi: Numeric) -> Range:
        """From indices within each row's sequence."""
        xp = array_module(lo, hi, self.rows.extent)
        rows = self.rows
        return Range.of(*(rows.origin + xp.clip(x, 0, rows.extent) for x in (lo, hi)))

    def _window(self, left: Numeric | None, right: Numeric | None) -> Range:
        before = left
        after = right
        offset = self.rows.offset.clip(-INT32_MAX)
        if self.rows_are_keys:
            before = right
            after = left
            offset = opaque(-offset)
        lo, hi = per_row(0), per_row(INT32_MAX)
        if before is not None:
            lo = saturating_add(offset, opaque(-per_row(before).clip(-INT32_MAX)))
            lo = saturating_add(lo, self.rows.index)
        if after is not None:
            hi = saturating_add(
                saturating_add(offset, per_row(after)), self.rows.index + self.span + 1
            )
        return self._range(lo, hi)

    def _prefix(self, length: Numeric) -> Range:
        if self.rows_are_keys:
            length = (self.rows.index < length).astype(np.int32) * np.int32(INT32_MAX)
        return self._range(per_row(0), length)

    def _same_id(self, *sides: jax.Array, buckets: int) -> Condition:
        rows, columns = sides[::-1] if self.rows_are_keys else sides
        return same_id(
            self.rows.fill(rows), self.columns.fill(columns), self.columns.count, buckets
        )

    def _booleans(self, array: jax.Array) -> Condition:
        # One that only says which keys, or which queries, take part is a single segment.
        ids = array.astype(jnp.int32) - 1
        everyone = jnp.zeros((1, 1, 1), jnp.int32)
        if array.shape[2] == 1:
            return self._same_id(everyone, ids[:, :, 0], buckets=1)
        if array.shape[3] == 1:
            return self._same_id(ids[..., 0], everyone, buckets=1)
        words = self._in_strips(functools.partial(self._rows_of, array), self.rows.count)
        return Bits(words, self.rows.index, self.grid.word_bits, self.grid.height)

    def _blocks(self, layout: jax.Array, block_size: tuple[int, int]) -> Bits:
        height, width = block_size[::-1] if self.rows_are_keys else block_size
        is_packed = self.rows.sequence is not None
        tile = self.grid.height
        # Within a tile, blocks start at multiples of these. Packed sequences start anywhere.
        step, cell = (
            (1, 1) if is_packed else (math.gcd(height, tile), math.gcd(width, self.grid.width, 8))
        )
        classes_in_tile = (height - step + tile - 1) // height + 1
        if is_packed:  # One more row and column, both empty, stand for what lies beyond the layout.
            layout = jnp.pad(layout, ((0, 0), (0, 0), (0, 1), (0, 1)))
        rows = layout.shape[self._row_axis]

        def strip(start: Numeric, count: int) -> jax.Array:
            return self._by_cell(self._rows_of(layout, start, count), width, cell)

        words = self._in_strips(strip, rows, cell)
        classes = (self.rows.index // height).clip(0, rows - 1)
        return Bits(words, classes, self.grid.word_bits, classes_in_tile, is_packed, cell)

    def _selected_in_sequences(self, mask: _masks.Selected) -> Bits:
        """Asks the mask about each column, once for each block of rows."""
        rows = self.rows
        height, width = mask.grain()[::-1] if self.rows_are_keys else mask.grain()
        filled = rows.index.shape[-1]
        assert rows.sequence is not None
        block, sequence = jnp.broadcast_arrays(rows.index // height, rows.sequence)
        is_first = (block != jnp.roll(block, 1, 2)) | (sequence != jnp.roll(sequence, 1, 2))
        classes = jnp.cumsum(is_first, 2, jnp.int32) - is_first[..., :1]
        most = (
            filled if self.sequences is None else min(filled, filled // height + self.sequences + 1)
        )
        firsts = count_at_most(classes[:, 0], np.arange(-1, most - 1, dtype=np.int32))[:, None]
        of_classes = [jnp.take_along_axis(x, firsts, 2, mode="clip") for x in (sequence, block)]
        head = jnp.arange(mask.indices.shape[-3], dtype=jnp.int32).reshape(1, -1, 1, 1)
        column = self.columns.index[:, :, None] // width

        def strip(start: Numeric, count: int) -> jax.Array:
            sequence, row = (
                lax.dynamic_slice_in_dim(x, start, count, 2)[..., None] for x in of_classes
            )
            return mask.shows(
                sequence, head, *((column, row) if self.rows_are_keys else (row, column))
            )

        return Bits(self._in_strips(strip, most), classes, self.grid.word_bits, self.grid.height)

    def _neighborhood(self, mask: _masks.Neighborhood) -> Condition:
        """In row-major order: a range for the first axis, and a table for each further test."""
        side = self._side
        rows, columns = self.rows.positions(side), self.columns.positions(side.other)
        outer, *inner = mask.grid_axes()
        first, last = outer.partners(outer.coordinate(rows), side)
        stop = array_module(rows).where(mask.holds(rows), (last + 1) * outer.stride, 0)
        tests: list[Condition] = [self._range(*map(self._index_of, (first * outer.stride, stop)))]
        if outer.dilation > 1:
            residues = (outer.coordinate(x) % outer.dilation for x in (rows, columns))
            tests.append(self._by_class(outer.dilation, operator.eq, *residues))
        for axis in (x for x in inner if x.size < x.length):
            joins = functools.partial(axis.joins, side=side)
            tests.append(self._by_class(axis.length, joins, *map(axis.coordinate, (rows, columns))))
        return all_of(*tests)

    def _index_of(self, position: Numeric) -> Numeric:
        """Of the column that stands there, within each row's sequence."""
        index = saturating_add(position, opaque(-self.rows.key_offset))
        offset = self.rows.offset.clip(-INT32_MAX)
        return saturating_add(index, opaque(-offset)) if self.rows_are_keys else index

    def _by_class(
        self, count: int, sees: Callable[..., jax.Array], rows: Numeric, columns: Numeric
    ) -> Bits:
        """For rows of `count` classes, which see a column if `sees(class, the column's value)`."""
        is_small = max(count * columns.size, rows.size * self.grid.columns) <= _MOST_ON_HOST
        if is_small and array_module(rows, columns) is np:
            seen = sees(np.arange(count, dtype=np.int32)[None, None, :, None], columns[:, :, None])
            words = pack_bits(seen, self.grid.width, self.grid.word_bits)
            return Bits(words, rows, self.grid.word_bits, None)

        def strip(start: Numeric, height: int) -> jax.Array:
            own = jnp.minimum(start, count - height) + jnp.arange(height, dtype=jnp.int32)
            return sees(own[None, None, :, None], columns[:, :, None])

        return Bits(self._in_strips(strip, count), rows, self.grid.word_bits, None)

    @property
    def _side(self) -> Side:
        return Side(self.rows_are_keys)

    @property
    def _row_axis(self) -> int:
        """In [B, N, T, S]."""
        return 3 if self.rows_are_keys else 2

    def _rows_of(self, array: jax.Array, start: Numeric, count: int) -> jax.Array:
        """This many rows of [B, N, T, S], as [B, N, rows, columns]."""
        part = lax.dynamic_slice_in_dim(array, start, count, self._row_axis)
        return part.mT if self.rows_are_keys else part

    def _by_cell(self, layout: jax.Array, width: int, cell: int) -> jax.Array:
        """Spreads blocks of this width over the columns' cells. The last block has no end."""
        columns = self.columns
        if columns.sequence is not None:
            blocks = columns.index[:, :, None, ::cell] // width
            return jnp.take_along_axis(layout, blocks, axis=3, mode="clip")

        # XLA would transpose what it gathers, which takes thirty times as long as this.
        assert layout.shape[3] == ceil_div(columns.count, width)
        cells = ceil_div(columns.index.shape[-1], cell)
        spread = jnp.repeat(layout, min(width // cell, cells), axis=3)[..., :cells]
        return jnp.pad(spread, ((0, 0), (0, 0), (0, 0), (0, cells - spread.shape[3])), "edge")

    def _function(self, fn: Hoisted) -> Bits:
        rows = self.rows
        filled = self.rows.index.shape[-1]
        # A table has one batch row or one head unless the function tells them apart.
        b = per_row(self.batch_ids) if rows.sequence is None else rows.sequence
        b, n = (
            x if fn.reads(i) else per_row(0) for i, x in enumerate((b, self.head_ids[..., None]))
        )
        queries, keys = (self.columns, rows) if self.rows_are_keys else (rows, self.columns)
        positions = queries.positions(Side.QUERY), keys.positions(Side.KEY)
        row, column = positions[::-1] if self.rows_are_keys else positions

        def one(fn: Hoisted, b: Numeric, n: Numeric, row: Numeric, column: Numeric) -> jax.Array:
            return fn(b, n, *((column, row) if self.rows_are_keys else (row, column)))

        def strip(start: Numeric, height: int) -> jax.Array:
            b_here, row_here = (
                x if x.shape[2] == 1 else lax.dynamic_slice_in_dim(x, start, height, 2)
                for x in (b, row)
            )
            places = b_here[..., None], n[..., None], row_here[..., None], column[:, :, None]
            return over_axes(one, 4, shared=1)(fn, *places)

        words = self._in_strips(strip, filled)
        classes = jnp.arange(filled, dtype=jnp.int32)[None, None]
        return Bits(words, classes, self.grid.word_bits, self.grid.height)

    def _tree(self, tree: _masks.Tree) -> Bits:
        rows = self.rows
        filled = rows.index.shape[-1]
        column = self.columns.index[:, :, None]

        def strip(start: Numeric, height: int) -> jax.Array:
            def cut(x: Numeric) -> jax.Array:
                x = jnp.broadcast_to(x, (len(x), 1, filled))
                return lax.dynamic_slice_in_dim(x, start, height, 2)[..., None]

            sequence, row, surplus = jax.tree.map(cut, (rows.sequence, rows.index, rows.surplus))
            query, key = (column, row) if self.rows_are_keys else (row, column)
            return tree.shows(sequence, query, key - surplus)

        classes = jnp.arange(filled, dtype=jnp.int32)[None, None]
        return Bits(self._in_strips(strip, filled), classes, self.grid.word_bits, self.grid.height)

    def _in_strips(self, strip: Callable[..., jax.Array], rows: int, cell: int = 1) -> jax.Array:
        """The words of a table, from `strip(first row, height)`, which gives booleans."""
        row_size = jax.eval_shape(lambda: strip(0, 1)).size
        height = min(max(SCORES_AT_ONCE // row_size, 1), rows)

        def packed(start: Numeric) -> jax.Array:
            return pack_bits(strip(start, height), self.grid.width // cell, self.grid.word_bits)

        def add_strip(i: jax.Array, words: jax.Array) -> jax.Array:
            # Dynamic slices move the last strip back to fit.
            return lax.dynamic_update_slice_in_dim(words, packed(i * height), i * height, 2)

        words = jnp.pad(packed(0), ((0, 0), (0, 0), (0, rows - height), (0, 0), (0, 0)))
        return (
            words if height == rows else lax.fori_loop(1, ceil_div(rows, height), add_strip, words)
        )


def _is_sparse(mask: Mask) -> bool:
    """Whether it needs a table, though most tiles are known to be hidden."""
    is_neighborhood = isinstance(mask, _masks.Neighborhood) and not mask.is_one_run
    return is_neighborhood or isinstance(mask, _masks.ListedBlocks)
