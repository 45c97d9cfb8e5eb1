"""What the block-sparse kernels take.

Arrays begin with the same number of batch axes, each of full size or of size 1.
"""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jflash._jax.numbers import Numeric, is_symbolic
from jflash._static import StaticFloat

#: The positions of a `SparseProduct`'s operands, and their names.
BLOCKS, LEFT, RIGHT = range(3)
OPERANDS = "blocks", "left", "right"
BLOCK_AXES = "entry height width"
ONE = StaticFloat(1)
_STATIC = {"static": True}

#: Some of a problem's `arrays()`, or their tangents or gradients.
ByName = dict[str, Any]
#: The gradients of a softmax's blocks, and of its relative logits if it has any.
SoftmaxGradients = tuple[jax.Array, jax.Array | None]


class BlockGrid(NamedTuple):
    """`groups` matrices along a diagonal, each of `rows` by `columns` blocks of this size."""

    groups: int
    rows: int
    columns: int
    height: int
    width: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """Which blocks are stored. The values may be anything, so every reader clips them.

    Attributes:
      indptr: int32 [..., groups * rows + 1]. Where each row's entries start, and the last one's
        end. Later entries are spare: they are not read, and their results are zeros.
      indices: int32 [..., entries]. Each one's column within its group.
      layout: The sizes.
      needs_check: Whether it may be malformed. All results of a malformed matrix are NaN.
    """

    indptr: Numeric
    indices: Numeric
    layout: BlockGrid = dataclasses.field(metadata=_STATIC)
    needs_check: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def batch_rank(self) -> int:
        return self.indptr.ndim - 1

    @property
    def entries(self) -> int:
        return self.indices.shape[-1]

    def axes(self) -> "Pattern":
        """This pytree with each array replaced by the names of its axes after the batch."""
        return _named(self, indptr="_", indices="entry")

    def rows(self) -> jax.Array:
        """Each entry's row among those of all groups. A spare one's is past the last."""
        entries = jnp.arange(self.entries, dtype=jnp.int32)
        return _count_up_to(self.indptr[..., 1:], entries)

    def columns(self) -> jax.Array:
        """Each entry's column within its group."""
        return self.indices.clip(0, self.layout.columns - 1)

    def is_used(self) -> jax.Array:
        """Which entries are not spare, [..., entries, 1, 1]."""
        shape = (1,) * self.batch_rank + (self.entries,)
        entries = lax.broadcasted_iota(jnp.int32, shape, self.batch_rank)
        return (entries < self.indptr[..., -1:])[..., None, None]

    def is_malformed(self) -> jax.Array:
        """[...]. Which matrices break a rule that `BSR`'s constructor checks."""

        def one(indptr: jax.Array, indices: jax.Array) -> jax.Array:
            starts, stops = indptr[:-1], indptr[1:]
            entries = self.entries
            is_wrong = (indptr[0] != 0) | (indptr[-1] > entries) | (stops < starts).any()
            if not is_symbolic(entries) and entries == 0:
                return is_wrong
            is_used = jnp.arange(entries, dtype=jnp.int32) < indptr[-1]
            columns = self.layout.columns
            is_right = jnp.where(is_used, (indices >= 0) & (indices < columns), indices == columns)
            # An index may fail to rise only at the start of a row, so the two counts must agree.
            falls = is_used & (indices <= jnp.roll(indices, 1))
            at_starts = (starts < stops) & falls.at[starts].get(mode="clip")
            return is_wrong | ~is_right.all() | (falls.sum() != at_starts.sum())

        # XLA would take minutes to fold a large pattern that is a constant.
        arrays = map(lax.optimization_barrier, (self.indptr, self.indices))
        return jnp.vectorize(one, signature="(p),(e)->()")(*arrays)

    def transposed(self) -> tuple["Pattern", jax.Array]:
        """The pattern of the transposed matrices, and where each of its entries is stored."""
        groups, rows, columns, height, width = self.layout
        group, row = jnp.divmod(self.rows(), rows)
        keys = jnp.where(group < groups, group * columns + self.columns(), groups * columns)
        places = lax.broadcasted_iota(jnp.int32, keys.shape, self.batch_rank)
        keys, places = lax.sort_key_val(keys, places)
        indptr = _count_up_to(keys, jnp.arange(-1, groups * columns, dtype=jnp.int32))
        indices = jnp.take_along_axis(row, places, -1, mode="clip")
        return Pattern(indptr, indices, BlockGrid(groups, columns, rows, width, height)), places


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseProduct:
    """A derivative of the sum, over the stored blocks, of scale * blocks * (left @ right.T).

    By `blocks` it is the sampled product, by `left` it is sparse @ right, and by `right` it is
    sparse.T @ left. So the gradients of each of the three are the other two.

    Attributes:
      pattern: The stored blocks.
      operands: `blocks` [..., entries, height, width], `left` [..., groups, rows * height, free]
        and `right` [..., groups, columns * width, free]. The wanted one is None, or else is not
        read and gives the result its dtype and its batch shape, by a sum over the other axes.
      wanted: BLOCKS, LEFT or RIGHT.
      has_groups: If not, there is one group, and `left` and `right` have no axis for it.
      flipped: Whether the last two axes of `left`, and of `right`, are stored the other way round.
      scale: A static float, or [...]. If it is 0, so is the product, whatever the operands hold.
      addend, weight: Blocks to add to the sampled product, or None, and a factor like `scale`.
    """

    pattern: Pattern
    operands: tuple[Numeric | None, ...]
    wanted: int = dataclasses.field(metadata=_STATIC)
    has_groups: bool = dataclasses.field(metadata=_STATIC)
    flipped: tuple[bool, bool] = dataclasses.field(metadata=_STATIC)
    scale: Numeric
    addend: Numeric | None = None
    weight: Numeric | None = None

    def axes(self) -> "SparseProduct":
        """This pytree with each array replaced by the names of its axes after the batch."""
        operands = tuple(map(_name, self.operands, map(self.axes_of, range(3))))
        # With the result's names, the addend would decide its sharding too.
        named = _named(self, scale="", addend="_ _ _", weight="")
        return dataclasses.replace(named, pattern=self.pattern.axes(), operands=operands)

    def arrays(self) -> ByName:
        """Those that the result is differentiable in."""
        operands = {OPERANDS[i]: x for i, x in enumerate(self.operands) if i != self.wanted}
        return _arrays(**operands, scale=self.scale, addend=self.addend, weight=self.weight)

    def with_arrays(self, arrays: ByName) -> "SparseProduct":
        operands = tuple(map(arrays.get, OPERANDS, self.operands))
        others = {name: x for name, x in arrays.items() if name not in OPERANDS}
        return dataclasses.replace(self, operands=operands, **others)

    def without_addend(self) -> "SparseProduct":
        return dataclasses.replace(self, addend=None, weight=None)

    def axes_of(self, operand: int) -> str:
        if operand == BLOCKS:
            return BLOCK_AXES
        side = "row" if operand == LEFT else "column"
        matrix = f"free {side}" if self.is_flipped(operand) else f"{side} free"
        return "group " * self.has_groups + matrix

    def operand(self, position: int) -> Numeric:
        """One that is known to be given."""
        assert self.operands[position] is not None
        return self.operands[position]

    @property
    def any_operand(self) -> Numeric:
        """One that is not the wanted one, and so is given."""
        return self.operand(RIGHT if self.wanted == BLOCKS else self.wanted - 1)

    def is_flipped(self, operand: int) -> bool:
        return self.flipped[operand - LEFT]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return batch_shape(self, self.pattern.batch_rank)

    @property
    def free(self) -> int:
        """The size of the axis that `left` and `right` share."""
        given = RIGHT if self.wanted == LEFT else LEFT
        return self.operand(given).shape[-2 if self.is_flipped(given) else -1]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        if (like := self.operands[self.wanted]) is not None:
            return jax.ShapeDtypeStruct(like.shape, like.dtype)
        groups, rows, columns, height, width = self.pattern.layout
        sizes = {"entry": self.pattern.entries, "height": height, "width": width}
        sizes |= {"group": groups, "row": rows * height, "column": columns * width}
        shape = (sizes.get(name, self.free) for name in self.axes_of(self.wanted).split())
        return jax.ShapeDtypeStruct((*self.batch_shape, *shape), self.any_operand.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseSoftmax:
    """The softmax of each row over its stored elements. m and n count within a group.

    Attributes:
      pattern: The stored blocks.
      blocks: [..., entries, height, width]. For a derivative, the result of the forward pass.
      scale: Multiplies `blocks`. A static float, or [...].
      relative: None, or [..., groups or 1, rows * height, E]. Element (m, n) gets entry
        E - 1 - m + n of row m added, if there is one.
      is_causal: Whether the elements with n > m are hidden.
    """

    pattern: Pattern
    blocks: Numeric
    scale: Numeric
    relative: Numeric | None = None
    is_causal: bool = dataclasses.field(default=False, metadata=_STATIC)

    def axes(self) -> "SparseSoftmax":
        """This pytree with each array replaced by the names of its axes after the batch."""
        named = _named(self, blocks=BLOCK_AXES, scale="", relative="_ _ _")
        return dataclasses.replace(named, pattern=self.pattern.axes())

    def arrays(self) -> ByName:
        """Those that the result is differentiable in."""
        return _arrays(blocks=self.blocks, scale=self.scale, relative=self.relative)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return batch_shape(self, self.pattern.batch_rank)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape + self.blocks.shape[-3:], self.blocks.dtype)


_Record = TypeVar("_Record", Pattern, SparseProduct, SparseSoftmax)


def batch_shape(tree: object, rank: int) -> tuple[int, ...]:
    """The broadcast of the first `rank` axes of a pytree's arrays."""
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(tree)))


def _count_up_to(rising: jax.Array, limits: jax.Array) -> jax.Array:
    """For each limit, how many along the last axis do not exceed it."""

    def count(x: jax.Array) -> jax.Array:
        return jnp.searchsorted(x, limits, side="right", method="scan_unrolled").astype(jnp.int32)

    # XLA would take minutes to fold a large pattern that is a constant.
    return jnp.vectorize(count, signature="(n)->(m)")(lax.optimization_barrier(rising))


def _arrays(**fields: object) -> ByName:
    """Without None and static numbers."""
    return {name: x for name, x in fields.items() if jax.tree.leaves(x)}


def _name(tree: object, axes: str) -> Any:
    """`axes` in place of an array. None and static numbers stay."""
    return jax.tree.map(lambda _: axes, tree)


def _named(record: _Record, **axes: str) -> _Record:
    """`_name` on these fields."""
    return dataclasses.replace(record, **{x: _name(getattr(record, x), axes[x]) for x in axes})
