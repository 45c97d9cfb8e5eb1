"""The `BSR` pytree, and the checks that keep it well formed."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._jax.concrete import now_if_known
from jflash._jax.numbers import INT32_MAX, Numeric, as_int32, is_symbolic
from jflash.sparse import _conversions
from jflash.sparse._nan import holds_nan
from jflash.sparse._problem import BlockGrid, Pattern

if TYPE_CHECKING:
    import scipy.sparse

    from jflash._jax.internals import BCSR

#: Each array's name, and how many axes it has after the batch.
_RANKS = {"data": 3, "indices": 1, "indptr": 1}


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BSR:
    """Matrices in block compressed sparse row format: a pytree of three arrays.

    The arrays' batch axes broadcast, so a batch may share one pattern. A pattern that breaks the
    rules below is malformed. If it is concrete, the constructor raises a `ValueError`. If it is
    traced, all that is computed from its matrix is NaN.

    Attributes:
      data: The stored blocks, row by row, [..., nnz, block height, block width].
      indices: int32 [..., nnz]. Each block's column among the blocks. They rise within a row.
      indptr: int32 [..., M / block height + 1]. Row r has the blocks from `indptr[r]` up to
        `indptr[r + 1]`. Any after the last row's are spare: their index is N / block width, and
        their data is ignored.
      shape: (..., M, N). The constructor also takes (M, N) alone.
    """

    data: jax.Array
    indices: jax.Array
    indptr: jax.Array
    shape: tuple[int, ...]

    if TYPE_CHECKING:  # It takes more than it stores.

        def __init__(
            self,
            data: ArrayLike | Sequence[Any],
            indices: _checks.Integers,
            indptr: _checks.Integers,
            shape: Sequence[int],
        ) -> None: ...

    def __post_init__(self) -> None:
        shape = self.shape
        if not isinstance(shape, tuple | list) or len(shape) < 2:
            raise ValueError(f"BSR's shape must be (..., M, N), got {shape!r}")
        shape = tuple(
            x if is_symbolic(x) else int(_checks.static_int("BSR's shape", x, 0)) for x in shape
        )
        data = _checks.array_of("BSR's data", self.data, "an array", jnp.number, jnp.bool_)
        indices = _checks.array_of("BSR's indices", self.indices, "an integer array", jnp.integer)
        indptr = _checks.array_of("BSR's indptr", self.indptr, "an integer array", jnp.integer)
        vars(self).update(vars(unchecked(data, indices, indptr, shape)))  # The class is frozen.
        check_shapes("BSR", self)
        if shape not in (self.shape, self.shape[-2:]):
            raise ValueError(f"BSR's shape is {shape}, but its arrays make {self.shape}")
        _check_pattern(self.indices, self.indptr, shape[-1] // self.blocksize[1])
        vars(self).update(
            data=_stored(jnp.asarray, self.data),
            indices=_stored(as_int32, self.indices),
            indptr=_stored(as_int32, self.indptr),
        )

    @property
    def blocksize(self) -> tuple[int, int]:
        """A block's height and width."""
        return self.data.shape[-2], self.data.shape[-1]

    @property
    def nnz(self) -> int:
        """How many blocks each matrix stores, spare ones included."""
        return self.data.shape[-3]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `data`."""
        return self.data.dtype

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @classmethod
    def fromdense(
        cls, x: ArrayLike, blocksize: int | tuple[int, int], nnz: int | None = None
    ) -> "BSR":
        """Stores the blocks of a dense array that hold anything but zeros.

        Args:
          x: [..., M, N].
          blocksize: A block's height and width, or one int for both. They must divide M and N.
          nnz: How many blocks to make room for in each matrix. It is needed if `x` is traced, or if
            its matrices have different numbers of blocks.

        Returns:
          A BSR of `x`'s shape and dtype. If a traced matrix has more than `nnz` blocks, its
          `indptr` ends at that number. It is then malformed, and all that is computed from it is
          NaN.

        Raises:
          TypeError: If `x` is traced and `nnz` is not given.
          ValueError: If the blocks do not divide `x`, or a concrete `x` does not fit `nnz`.
        """
        return unchecked(*_conversions.from_dense(x, blocksize, nnz))

    def todense(self) -> jax.Array:
        """Converts to a dense array.

        Returns:
          An array of this shape and dtype, with zeros where no block is stored. A malformed matrix
          is all NaN, or all 0 if it is traced and its dtype has no NaN.

        Raises:
          ValueError: If a concrete matrix of booleans or integers is malformed.
        """
        _check_convertible(self, holds_nan(self))
        return _conversions.to_dense(pattern_of(self), self.data)

    @classmethod
    def from_scipy(
        cls,
        matrix: "scipy.sparse.sparray | scipy.sparse.spmatrix",
        blocksize: int | tuple[int, int] | None = None,
    ) -> "BSR":
        """Converts from any of SciPy's sparse formats.

        Args:
          matrix: [M, N]. Its indices may be in any order, and repeated ones are summed.
          blocksize: As in `fromdense`. The default is that of a `bsr_array`, and SciPy chooses one
            for other formats.

        Returns:
          A BSR without batch axes.

        Raises:
          TypeError: If `matrix` is not a SciPy sparse matrix.
          ValueError: If it is malformed, or the blocks do not divide it.
        """
        return cls(*_conversions.from_scipy(matrix, blocksize))

    def to_scipy(self) -> "scipy.sparse.bsr_array":
        """Converts one concrete matrix to SciPy's format.

        Returns:
          The matrix without its spare blocks. Floats narrower than float32, which SciPy lacks,
          become float32.

        Raises:
          TypeError: If it is traced.
          ValueError: If it has batch axes, or is malformed.
        """
        _check_convertible(self, shows_nan=False)
        return _conversions.to_scipy(self.data, self.indices, self.indptr, self.shape)

    @classmethod
    def from_bcsr(
        cls, matrix: "BCSR", blocksize: int | tuple[int, int], nnz: int | None = None
    ) -> "BSR":
        """Stores the blocks in which one of JAX's `BCSR` matrices stores any element.

        Args:
          matrix: [..., M, N], without dense axes. Repeated indices are summed.
          blocksize: As in `fromdense`.
          nnz: As in `fromdense`.

        Returns:
          A BSR of `matrix`'s shape and dtype.

        Raises:
          TypeError: If `matrix` is no such BCSR, or is traced and `nnz` is not given.
          ValueError: If the blocks do not divide it, or it is concrete and is malformed or does not
            fit `nnz`.
        """
        return unchecked(*_conversions.from_bcsr(matrix, blocksize, nnz))

    def to_bcsr(self) -> "BCSR":
        """Converts to JAX's `BCSR`, which is batched CSR without blocks.

        Returns:
          A BCSR with every element of every block, zeros included. The elements of a malformed
          matrix are as in `todense`, and are spread over its rows.

        Raises:
          ValueError: As in `todense`, or if a matrix has more elements than int32 can count.
        """
        _check_convertible(self, holds_nan(self) and self.nnz != 0)
        return _conversions.to_bcsr(pattern_of(self), self.data, self.shape)

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], tuple[int, ...]]:
        return (self.data, self.indices, self.indptr), self.shape[-2:]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, jax.Array]], tuple[int, ...]]:
        return [(jax.tree_util.GetAttrKey(x), vars(self)[x]) for x in _RANKS], self.shape[-2:]

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], arrays: Iterable[object]) -> "BSR":
        data, indices, indptr = arrays
        return unchecked(data, indices, indptr, shape)

    def __repr__(self) -> str:
        arrays = ", ".join(f"{name}={_checks.brief(vars(self)[name])}" for name in _RANKS)
        return f"BSR({arrays}, shape={self.shape})"


def unchecked(data: object, indices: object, indptr: object, shape: tuple[int, ...]) -> BSR:
    """A BSR that bypasses the constructor.

    The batch shape is read from the arrays, since `jax.vmap` and `lax.scan` change it.
    """
    matrix = object.__new__(BSR)
    batch: tuple[int, ...] = ()
    vars(matrix).update(data=data, indices=indices, indptr=indptr)
    with contextlib.suppress(AttributeError, ValueError):  # A pytree's leaves may be no arrays.
        batch = _batch_shape(matrix)
    vars(matrix).update(shape=(*batch, *shape[-2:]))
    return matrix


def pattern_of(matrix: BSR) -> Pattern:
    M, N = matrix.shape[-2:]
    height, width = matrix.blocksize
    layout = BlockGrid(1, M // height, N // width, height, width)
    indptr, indices = (now_if_known(as_int32, x) for x in (matrix.indptr, matrix.indices))
    return Pattern(indptr, indices, layout, needs_check=True)


def check_shapes(name: str, matrix: object) -> None:
    """Each use checks them again, since `jax.tree.map` bypasses the constructor."""
    if not isinstance(matrix, BSR):
        raise ValueError(f"{name} must be a jflash.sparse.BSR, got {_checks.brief(matrix)}")
    if any(np.ndim(vars(matrix)[x]) < rank for x, rank in _RANKS.items()):
        wanted = "data [..., nnz, height, width], indices [..., nnz] and indptr [..., rows + 1]"
        raise ValueError(f"{name} must have {wanted}, got {matrix}")
    if not all(np.issubdtype(x.dtype, np.integer) for x in (matrix.indices, matrix.indptr)):
        raise ValueError(f"{name}'s indices and indptr must be integers, got {matrix}")
    M, N = matrix.shape[-2:]
    height, width = matrix.blocksize
    if not height or not width or M % height or N % width:
        raise ValueError(f"{name}'s shape must be a multiple of its data's blocks, got {matrix}")
    if matrix.indices.shape[-1] != matrix.nnz:
        raise ValueError(f"{name}'s indices must have one for each block of data, got {matrix}")
    if matrix.indptr.shape[-1] != M // height + 1:
        raise ValueError(f"{name}'s indptr must have {M // height + 1} entries, got {matrix}")
    if not is_symbolic(matrix.nnz) and matrix.nnz >= INT32_MAX:
        raise ValueError(f"{name}'s data has too many blocks for int32 indices, got {matrix}")
    try:
        _batch_shape(matrix)
    except ValueError:
        message = f"the batch axes of {name}'s data, indices and indptr must broadcast"
        raise ValueError(f"{message}, got {matrix}") from None


def _batch_shape(matrix: BSR) -> tuple[int, ...]:
    shapes = {matrix.data.shape[:-3], matrix.indices.shape[:-1], matrix.indptr.shape[:-1]}
    return shapes.pop() if len(shapes) == 1 else jnp.broadcast_shapes(*shapes)


def _stored(convert: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return x if isinstance(x, jax.ShapeDtypeStruct) else now_if_known(convert, x)


def _check_convertible(matrix: BSR, shows_nan: bool) -> None:
    """A malformed pattern must raise an error, unless the result `shows_nan`."""
    check_shapes("BSR", matrix)
    if not shows_nan:
        _check_pattern(matrix.indices, matrix.indptr, matrix.shape[-1] // matrix.blocksize[1])


def _check_pattern(indices: Numeric, indptr: Numeric, columns: int) -> None:
    """Checks as much as is concrete. `Pattern.is_malformed` checks the rest on the device."""
    nnz = indices.shape[-1]
    is_known = _checks.is_concrete(indptr) and not is_symbolic(nnz)
    if is_known and (most := np.asarray(indptr)[..., -1].max(initial=0)) > nnz:
        raise ValueError(
            f"BSR's indptr must lie between 0 and its {nnz} blocks, got {most}. If it comes from "
            f"a traced fromdense or from_bcsr, blocks were lost: pass nnz={most} or more"
        )
    _checks.integers("BSR's indptr", indptr, 0, nnz)
    _checks.integers("BSR's indices", indices, 0, columns)
    if not _checks.is_concrete(indptr):
        return
    indptr = np.asarray(indptr, np.int64)
    if indptr[..., 0].any() or (np.diff(indptr) < 0).any():
        raise ValueError(f"BSR's indptr must start at 0 and never fall, got {indptr}")
    if not _checks.is_concrete(indices):
        return
    indices = np.asarray(indices, np.int64)
    is_used = np.arange(nnz) < indptr[..., -1:]
    if (is_used & (indices == columns)).any():
        raise ValueError(f"BSR's indices must lie between 0 and {columns - 1}, got {columns}")
    if (~is_used & (indices != columns)).any():
        raise ValueError(
            f"BSR's indptr must end at the number of blocks, {nnz}, got {indptr[..., -1]}. "
            f"Any later blocks must be marked as spare, by the index {columns}"
        )
    starts_row = np.zeros((*indptr.shape[:-1], nnz + 1), bool)
    np.put_along_axis(starts_row, indptr, True, -1)
    if ((np.diff(indices) <= 0) & ~starts_row[..., 1:-1] & is_used[..., 1:]).any():
        advice = "BSR.from_scipy sorts them and sums repeated ones"
        raise ValueError(f"BSR's indices must rise within each row, got {indices}. {advice}")
