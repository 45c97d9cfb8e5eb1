"""Between a BSR's arrays and other formats. Each `from_` gives data, indices, indptr and shape."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _checks
from jflash._jax.concrete import now_if_known
from jflash._jax.numbers import INT32_MAX, as_int32
from jflash.sparse._nan import as_nan, with_nan_gradient
from jflash.sparse._problem import Pattern

Parts = tuple[Any, Any, Any, tuple[int, ...]]


def from_dense(x: Any, blocksize: Any, nnz: Any) -> Parts:
    x = _checks.array_of("x", x, "an array", jnp.number, jnp.bool_)
    if x.ndim < 2:
        raise ValueError(f"x must be [..., M, N], got shape {x.shape}")
    rows, height, columns, width = _grid("x", x.shape, blocksize)
    if rows * columns > INT32_MAX:
        raise ValueError(f"x has too many blocks for int32 indices: {rows} by {columns}")

    def convert(x: Any) -> Any:
        # With Explicit sharding, a reshape may split only one axis, or join one.
        strips = jnp.reshape(x, (*x.shape[:-1], columns, width))
        grid = strips.reshape(*x.shape[:-2], rows, height, columns, width)
        is_stored = (grid != 0).any((-3, -1))
        return _gather_blocks(grid, is_stored, _room("x", is_stored.sum((-2, -1)), nnz))

    data, indices, indptr = now_if_known(convert, x)
    return data, indices, indptr, x.shape


@functools.partial(jax.jit, static_argnums=2)
def _gather_blocks(grid: jax.Array, is_stored: jax.Array, nnz: int) -> tuple[jax.Array, ...]:
    @functools.partial(jnp.vectorize, signature="(r,h,c,w),(r,c)->(e,h,w),(e),(p)")
    def one(grid: jax.Array, is_stored: jax.Array) -> tuple[jax.Array, ...]:
        rows, columns = jnp.nonzero(is_stored, size=nnz, fill_value=is_stored.shape)
        data, indptr = jnp.zeros((nnz, *grid.shape[1::2]), grid.dtype), _ends(is_stored.sum(1))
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
            grid, row = as_nan(grid, is_bad), jnp.where(is_bad, rows, row)
            data = with_nan_gradient(data, is_bad)
        if grid.size:
            grid = _added(grid.at[row, :, column], data)
        strips = grid.reshape(rows * height, columns, width)
        return strips.reshape(rows * height, columns * width)

    is_bad = pattern.needs_check and pattern.is_malformed()
    return one(data, pattern.rows(), pattern.columns(), is_bad)


def from_scipy(matrix: Any, blocksize: Any) -> Parts:
    import scipy.sparse

    if not scipy.sparse.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(f"matrix must be a SciPy sparse matrix, got {_checks.brief(matrix)}")
    if blocksize is not None:
        blocksize = _grid("matrix", matrix.shape, blocksize)[1::2]
    try:
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices.
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"matrix is malformed: {error}") from error
    matrix = matrix.tobsr(blocksize)
    matrix.has_canonical_format = matrix.has_sorted_indices = False
    matrix.sum_duplicates()
    return matrix.data, matrix.indices, matrix.indptr, matrix.shape


def to_scipy(data: Any, indices: Any, indptr: Any, shape: tuple[int, ...]) -> Any:
    import scipy.sparse

    if len(shape) != 2:
        raise ValueError(f"SciPy's bsr_array has no batch axes, and the BSR's shape is {shape}")
    if not all(map(_checks.is_concrete, (data, indices, indptr))):
        raise TypeError("to_scipy needs a concrete BSR: call it outside jax.jit")
    is_narrow = jnp.issubdtype(data.dtype, jnp.floating) and data.dtype.itemsize < 4
    data, used = np.array(data, np.float32 if is_narrow else None), int(indptr[-1])
    arrays = data[:used], np.array(indices)[:used], np.array(indptr)
    return scipy.sparse.bsr_array(arrays, shape=shape, blocksize=data.shape[1:])


def from_bcsr(matrix: Any, blocksize: Any, nnz: Any) -> Parts:
    from jax.experimental.sparse import BCSR

    if not isinstance(matrix, BCSR) or matrix.n_dense:
        raise TypeError(f"matrix must be a BCSR without dense axes, got {_checks.brief(matrix)}")
    grid, batch = _grid("matrix", matrix.shape, blocksize), matrix.shape[:-2]

    def sort(indices: Any, indptr: Any) -> Any:
        is_bad = _is_malformed_bcsr(indices, indptr)
        if _checks.is_concrete(is_bad) and is_bad.any():
            raise ValueError(
                f"matrix is malformed: its indptr must rise from 0 to at most {matrix.nse}, and "
                "its indices cannot be negative"
            )
        places = _sort_into_blocks(indices, indptr, grid)
        return places, is_bad, _room("matrix", places[-1].sum(-1), nnz)

    def fill(data: Any, places: Any, is_bad: Any, nnz: int) -> Any:
        return _fill_blocks(jnp.broadcast_to(data, (*batch, matrix.nse)), places, is_bad, grid, nnz)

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
def _sort_into_blocks(indices: jax.Array, indptr: jax.Array, grid: tuple[int, ...]) -> Any:
    """By block: the elements' rows, columns and numbers, and which is the first of its block."""
    rows, height, columns, width = grid

    @functools.partial(jnp.vectorize, signature="(n),(p)->(n),(n),(n),(n)")
    def one(n: jax.Array, indptr: jax.Array) -> tuple[jax.Array, ...]:
        numbers = jnp.arange(len(n), dtype=jnp.int32)
        m = jnp.searchsorted(indptr[1:], numbers, side="right")
        m = jnp.where((n >= 0) & (n < columns * width), m, rows * height)  # Padding goes last.
        row, column, m, n, numbers = lax.sort((m // height, n // width, m, n, numbers), num_keys=2)
        is_new = (row != jnp.roll(row, 1)) | (column != jnp.roll(column, 1))
        return m, n, numbers, (is_new | (jnp.arange(len(n)) == 0)) & (row < rows)

    return one(as_int32(indices), as_int32(indptr))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _fill_blocks(values: Any, places: Any, is_bad: Any, grid: tuple[int, ...], nnz: int) -> Any:
    rows, height, columns, width = grid

    @functools.partial(jnp.vectorize, signature="(n),(n),(n),(n),(n),()->(e,h,w),(e),(p)")
    def one(values: Any, m: Any, n: Any, numbers: Any, is_first: Any, is_bad: Any) -> Any:
        counts = jnp.zeros(rows + 1, jnp.int32).at[m // height].add(is_first)
        indptr = jnp.where(is_bad, -1, _ends(counts[:-1]))
        is_bad |= indptr[-1] > nnz
        values = with_nan_gradient(values, is_bad)
        entry = jnp.where(m < rows * height, jnp.cumsum(is_first) - 1, nnz)
        data, indices = jnp.zeros((nnz, height, width), values.dtype), jnp.full(nnz, columns)
        if nnz:
            data = _added(data.at[entry, m % height, n % width], values[numbers])
            indices = indices.at[entry].set((n // width).astype(indices.dtype), mode="drop")
        return as_nan(data, is_bad), indices.astype(jnp.int32), indptr

    return one(values, *places, is_bad)


def to_bcsr(pattern: Pattern, data: jax.Array, shape: tuple[int, ...]) -> Any:
    from jax.experimental.sparse import BCSR

    if math.prod(data.shape[-3:]) > INT32_MAX:
        raise ValueError(f"the BSR's data has too many elements for a BCSR: {data.shape}")
    return BCSR(_by_element(pattern, data), shape=shape, indices_sorted=True, unique_indices=True)


@jax.jit
def _by_element(pattern: Pattern, data: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    (_, rows, columns, height, width), nnz = pattern.layout, pattern.entries

    @functools.partial(jnp.vectorize, signature="(e,h,w),(e),(e),(p),()->(n),(n),(q)")
    def one(data: Any, row: Any, column: Any, indptr: Any, is_bad: Any) -> tuple[jax.Array, ...]:
        entry, i, j = (lax.broadcasted_iota(jnp.int32, data.shape, axis) for axis in range(3))
        counts = jnp.diff(indptr, append=nnz)  # The spare blocks make one more row.
        first, count = (x[row, None, None] for x in (indptr, counts))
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
    each = jax.core.min_dim(jax.core.max_dim(count // max(M, 1), 1), N)
    rows = jax.core.min_dim(count, M)
    places, row = (jnp.arange(x, dtype=jnp.int32) for x in (count, M + 1))
    indices = jnp.where(places < rows * each, places % jnp.maximum(each, 1), N)
    return places, indices, jnp.minimum(row, rows) * each


def _added(places: Any, values: jax.Array) -> jax.Array:
    """Scatters into `x.at[...]`, and drops what lies outside. The sum of booleans is their "or"."""
    return (places.max if values.dtype == bool else places.add)(values, mode="drop")


def _grid(name: str, shape: tuple[int, ...], blocksize: Any) -> tuple[int, int, int, int]:
    """The rows of blocks and their height, and the columns and their width."""
    (M, N), (height, width) = shape[-2:], map(int, _checks.pair("blocksize", blocksize))
    if M % height or N % width:
        raise ValueError(f"blocksize {(height, width)} must divide {name}'s last axes, {(M, N)}")
    return M // height, height, N // width, width


def _room(name: str, counts: jax.Array, nnz: Any) -> int:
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
