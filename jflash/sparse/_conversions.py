"""Between a BSR's arrays and other formats. Each `from_` gives data, indices, indptr and shape."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jflash import _checks
from jflash._jax import internals
from jflash._jax.concrete import now_if_known
from jflash._jax.numbers import INT32_MAX, as_int32
from jflash.sparse._nan import as_nan, with_nan_gradient, with_nan_tangent
from jflash.sparse._problem import Pattern

if TYPE_CHECKING:
    import scipy.sparse

    from jflash._jax.internals import BCSR

BlockSize = int | tuple[int, int]
#: data, indices, indptr and shape.
Parts = tuple[ArrayLike, ArrayLike, ArrayLike, tuple[int, ...]]
_Arrays = tuple[jax.Array, ...]


class _SortedElements(NamedTuple):
    """A BCSR's elements in the order of their blocks, each array [..., elements].

    Attributes:
      m, n: The row and the column.
      numbers: The position in the BCSR's data.
      is_first: Whether it is the first of its block.
    """

    m: jax.Array
    n: jax.Array
    numbers: jax.Array
    is_first: jax.Array


def from_dense(dense: ArrayLike, blocksize: BlockSize, nnz: int | None) -> Parts:
    x = _checks.array_of("x", dense, "an array", jnp.number, jnp.bool_)
    if x.ndim < 2:
        raise ValueError(f"x must be [..., M, N], got shape {x.shape}")
    rows, height, columns, width = _grid("x", x.shape, blocksize)
    if rows * columns > INT32_MAX:
        raise ValueError(f"x has too many blocks for int32 indices: {rows} by {columns}")

    def convert(x: jax.Array) -> _Arrays:
        # With Explicit sharding, a reshape may split only one axis, or join one.
        strips = jnp.reshape(x, (*x.shape[:-1], columns, width))
        grid = strips.reshape(*x.shape[:-2], rows, height, columns, width)
        is_stored = (grid != 0).any((-3, -1))
        return _gather_blocks(grid, is_stored, _room("x", is_stored.sum((-2, -1)), nnz))

    data, indices, indptr = now_if_known(convert, x)
    return data, indices, indptr, x.shape


@functools.partial(jax.jit, static_argnums=2)
def _gather_blocks(grid: jax.Array, is_stored: jax.Array, nnz: int) -> _Arrays:
    @functools.partial(jnp.vectorize, signature="(r,h,c,w),(r,c)->(e,h,w),(e),(p)")
    def one(grid: jax.Array, is_stored: jax.Array) -> _Arrays:
        rows, columns = jnp.nonzero(is_stored, size=nnz, fill_value=is_stored.shape)
        data = jnp.zeros((nnz, *grid.shape[1::2]), grid.dtype)
        indptr = _ends(is_stored.sum(1))
        is_bad = indptr[-1] > nnz
        if grid.size:
            grid = with_nan_gradient(grid, is_bad)
            data = grid.at[rows, :, columns].get(mode="fill", fill_value=0)
        return as_nan(data, is_bad), columns.astype(jnp.int32), indptr

    return one(grid, is_stored)


@jax.jit
def to_dense(pattern: Pattern, data: jax.Array) -> jax.Array:
    _, rows, columns, height, width = pattern.layout

    @functools.partial(jnp.vectorize, signature="(e,h,w),(e),(e),()->(m,n)")
    def one(data: jax.Array, row: jax.Array, column: jax.Array, is_bad: jax.Array) -> jax.Array:
        grid = jnp.zeros_like(data, shape=(rows, height, columns, width))
        if pattern.needs_check:
            grid = as_nan(grid, is_bad)
            row = jnp.where(is_bad, rows, row)
            data = with_nan_gradient(data, is_bad)
        if grid.size:
            grid = _added(grid.at[row, :, column], data)
        if pattern.needs_check:
            grid = with_nan_tangent(grid, is_bad)
        strips = grid.reshape(rows * height, columns, width)
        return strips.reshape(rows * height, columns * width)

    is_bad = pattern.needs_check and pattern.is_malformed()
    return one(data, pattern.rows(), pattern.columns(), is_bad)


def from_scipy(
    matrix: "scipy.sparse.sparray | scipy.sparse.spmatrix", blocksize: BlockSize | None
) -> Parts:
    import scipy.sparse

    if not scipy.sparse.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(f"matrix must be a SciPy sparse matrix, got {_checks.brief(matrix)}")
    if blocksize is not None:
        _, height, _, width = _grid("matrix", matrix.shape, blocksize)
        blocksize = height, width
    try:
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices.
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"matrix is malformed: {error}") from error
    matrix = matrix.tobsr(blocksize)
    # These flags may be stale, and `sum_duplicates` would trust them.
    matrix.has_canonical_format = matrix.has_sorted_indices = False
    matrix.sum_duplicates()
    return matrix.data, matrix.indices, matrix.indptr, matrix.shape


def to_scipy(
    data: jax.Array, indices: jax.Array, indptr: jax.Array, shape: tuple[int, ...]
) -> "scipy.sparse.bsr_array":
    import scipy.sparse

    if len(shape) != 2:
        raise ValueError(f"SciPy's bsr_array has no batch axes, and the BSR's shape is {shape}")
    if not all(map(_checks.is_concrete, (data, indices, indptr))):
        raise TypeError("to_scipy needs a concrete BSR: call it outside jax.jit")
    is_narrow = jnp.issubdtype(data.dtype, jnp.floating) and data.dtype.itemsize < 4
    used = int(indptr[-1])
    arrays = (
        np.array(data, np.float32 if is_narrow else None)[:used],
        np.array(indices)[:used],
        np.array(indptr),
    )
    return scipy.sparse.bsr_array(arrays, shape=shape, blocksize=data.shape[1:])


def from_bcsr(matrix: "BCSR", blocksize: BlockSize, nnz: int | None) -> Parts:
    if not isinstance(matrix, internals.bcsr_class()) or matrix.n_dense:
        raise TypeError(f"matrix must be a BCSR without dense axes, got {_checks.brief(matrix)}")
    grid = _grid("matrix", matrix.shape, blocksize)
    batch = matrix.shape[:-2]

    def sort(indices: jax.Array, indptr: jax.Array) -> tuple[_SortedElements, jax.Array, int]:
        is_bad = _is_malformed_bcsr(indices, indptr)
        if _checks.is_concrete(is_bad) and is_bad.any():
            raise ValueError(
                f"matrix is malformed: its indptr must rise from 0 to at most {matrix.nse}, and "
                "its indices cannot be negative"
            )
        elements = _sort_into_blocks(indices, indptr, grid)
        return elements, is_bad, _room("matrix", elements.is_first.sum(-1), nnz)

    def fill(data: jax.Array, elements: _SortedElements, is_bad: jax.Array, nnz: int) -> _Arrays:
        return _fill_blocks(
            jnp.broadcast_to(data, (*batch, matrix.nse)), elements, is_bad, grid, nnz
        )

    found = now_if_known(sort, matrix.indices, matrix.indptr)
    data, indices, indptr = now_if_known(fill, matrix.data, *found)
    return data, indices, indptr, matrix.shape


@jax.jit
@functools.partial(jnp.vectorize, signature="(n),(p)->()")
def _is_malformed_bcsr(indices: jax.Array, indptr: jax.Array) -> jax.Array:
    """Its indices may repeat, in any order. Those past the last column are padding."""
    indices, indptr = as_int32(indices), as_int32(indptr)
    is_negative = (indices < 0) & (jnp.arange(len(indices)) < indptr[-1])
    falls = (indptr[1:] < indptr[:-1]).any()
    return (indptr[0] != 0) | (indptr[-1] > len(indices)) | falls | is_negative.any()


@functools.partial(jax.jit, static_argnums=2)
def _sort_into_blocks(
    indices: jax.Array, indptr: jax.Array, grid: tuple[int, ...]
) -> _SortedElements:
    rows, height, columns, width = grid

    @functools.partial(jnp.vectorize, signature="(n),(p)->(n),(n),(n),(n)")
    def one(n: jax.Array, indptr: jax.Array) -> _Arrays:
        numbers = jnp.arange(len(n), dtype=jnp.int32)
        m = jnp.searchsorted(indptr[1:], numbers, side="right")
        m = jnp.where((n >= 0) & (n < columns * width), m, rows * height)  # Padding goes last.
        row, column, m, n, numbers = lax.sort((m // height, n // width, m, n, numbers), num_keys=2)
        is_new = (row != jnp.roll(row, 1)) | (column != jnp.roll(column, 1))
        return m, n, numbers, (is_new | (jnp.arange(len(n)) == 0)) & (row < rows)

    return _SortedElements(*one(as_int32(indices), as_int32(indptr)))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _fill_blocks(
    values: jax.Array, elements: _SortedElements, is_bad: jax.Array, grid: tuple[int, ...], nnz: int
) -> _Arrays:
    rows, height, columns, width = grid

    @functools.partial(jnp.vectorize, signature="(n),(n),(n),(n),(n),()->(e,h,w),(e),(p)")
    def one(
        values: jax.Array,
        m: jax.Array,
        n: jax.Array,
        numbers: jax.Array,
        is_first: jax.Array,
        is_bad: jax.Array,
    ) -> _Arrays:
        counts = jnp.zeros(rows + 1, jnp.int32).at[m // height].add(is_first)
        indptr = jnp.where(is_bad, -1, _ends(counts[:-1]))
        is_bad |= indptr[-1] > nnz
        values = with_nan_gradient(values, is_bad)
        entry = jnp.where(m < rows * height, jnp.cumsum(is_first) - 1, nnz)
        data = jnp.zeros((nnz, height, width), values.dtype)
        indices = jnp.full(nnz, columns)
        if nnz:
            data = _added(data.at[entry, m % height, n % width], values[numbers])
            indices = indices.at[entry].set((n // width).astype(indices.dtype), mode="drop")
        return as_nan(data, is_bad), indices.astype(jnp.int32), indptr

    return one(values, *elements, is_bad)


def to_bcsr(pattern: Pattern, data: jax.Array, shape: tuple[int, ...]) -> "BCSR":
    if math.prod(data.shape[-3:]) > INT32_MAX:
        raise ValueError(f"the BSR's data has too many elements for a BCSR: {data.shape}")
    arrays = _by_element(pattern, data)
    return internals.bcsr_class()(arrays, shape=shape, indices_sorted=True, unique_indices=True)


@jax.jit
def _by_element(pattern: Pattern, data: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The data, indices and indptr of the same matrices in CSR format."""
    _, rows, columns, height, width = pattern.layout
    nnz = pattern.entries

    @functools.partial(jnp.vectorize, signature="(e,h,w),(e),(e),(p),()->(n),(n),(q)")
    def one(
        data: jax.Array, row: jax.Array, column: jax.Array, indptr: jax.Array, is_bad: jax.Array
    ) -> _Arrays:
        entry, i, j = (lax.broadcasted_iota(jnp.int32, data.shape, axis) for axis in range(3))
        counts = jnp.diff(indptr, append=nnz)  # The spare blocks make one more row.
        first, count = (x[row, None, None] for x in (indptr, counts))
        # Before element (i, j) of a block come all earlier rows of blocks, i whole rows of its own
        # row of blocks, and in row i the blocks to its left.
        places = ((first * height + i * count + entry - first) * width + j).ravel()
        is_used = (row < rows)[:, None, None]
        n = jnp.where(is_used, column[:, None, None] * width + j, columns * width).ravel()
        values = jnp.where(is_used, with_nan_gradient(data, is_bad), jnp.zeros((), data.dtype))
        found = places, n, _ends(jnp.repeat(counts[:-1] * width, height))
        spread = _spread(data.size, rows * height, columns * width)
        places, n, ends = (jnp.where(is_bad, *pair) for pair in zip(spread, found, strict=True))
        values = as_nan(values, is_bad).ravel()
        return *(jnp.zeros_like(x).at[places].set(x) for x in (values, n)), ends

    return one(data, pattern.rows(), pattern.columns(), pattern.indptr, pattern.is_malformed())


def _spread(count: int, M: int, N: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The places, indices and indptr of a CSR matrix with elements in as many rows as it can."""
    each = internals.min_dim(internals.max_dim(count // max(M, 1), 1), N)
    rows = internals.min_dim(count, M)
    places, row = (jnp.arange(x, dtype=jnp.int32) for x in (count, M + 1))
    indices = jnp.where(places < rows * each, places % jnp.maximum(each, 1), N)
    return places, indices, jnp.minimum(row, rows) * each


def _added(places: Any, values: jax.Array) -> jax.Array:
    """Scatters into `x.at[...]`, and drops what lies outside. The sum of booleans is their "or"."""
    return (places.max if values.dtype == bool else places.add)(values, mode="drop")


def _grid(name: str, shape: tuple[int, ...], blocksize: BlockSize) -> tuple[int, int, int, int]:
    """The rows of blocks and their height, and the columns and their width."""
    M, N = shape[-2:]
    height, width = map(int, _checks.pair("blocksize", blocksize))
    if M % height or N % width:
        raise ValueError(f"blocksize {(height, width)} must divide {name}'s last axes, {(M, N)}")
    return M // height, height, N // width, width


def _room(name: str, counts: jax.Array, nnz: int | None) -> int:
    """How many blocks to store, given how many each matrix has."""
    if nnz is not None:
        nnz = int(_checks.static_int("nnz", nnz, 0))
    if not _checks.is_concrete(counts):
        if nnz is None:
            raise TypeError(f"{name} is traced, so nnz must say how many blocks to store")
        return nnz
    found = np.unique(counts)
    most = int(found.max(initial=0))
    if nnz is None and len(found) > 1:
        raise ValueError(
            f"{name}'s matrices have from {found[0]} to {most} blocks, and a BSR has one number: "
            f"pass nnz={most} to fill them up with spare blocks"
        )
    if nnz is not None and nnz < most:
        raise ValueError(f"nnz is {nnz}, but {name} has {most} blocks")
    return most if nnz is None else nnz


def _ends(counts: jax.Array) -> jax.Array:
    """An `indptr`, from each row's count. If blocks were lost, it ends above `nnz` to say so."""
    return jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))
