"""Inside a kernel: products with Q, K, V and dO, which a block may or may not hold.

A tile is a tuple of chunks. If its tensor has a `depth` it is empty, and each product loads
what it needs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.plan import TiledTensor, TritonPlan
from jflash._backends.triton.tile import (
    KEY,
    Buffers,
    TileIndex,
    load,
    product,
    scores_of,
    scores_of_chunks,
    store,
    unchained,
)


class Inputs(NamedTuple):
    """Pointers to Q, K, V and dO."""

    query: tl.tensor
    key: tl.tensor
    value: tl.tensor
    d_out: tl.tensor


@triton.jit
def hold(
    inputs: Inputs,
    side: tl.constexpr,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
) -> tuple[tl.tuple, tl.tuple]:
    """A tile's K and V, or its Q and dO."""
    tile = at.row if side == plan.side else at.column
    if side == KEY:
        first = held(inputs.key, plan.keys, buffers, at, tile, has_idle)
        second = held(inputs.value, plan.values, buffers, at, tile, has_idle)
    else:
        first = held(inputs.query, plan.queries, buffers, at, tile, has_idle)
        second = held(inputs.d_out, plan.outs, buffers, at, tile, has_idle)
    return first, second


@triton.jit
def held(
    start: tl.tensor,
    tensor: TiledTensor,
    buffers: Buffers,
    at: TileIndex,
    tile: tl.tensor,
    has_idle: tl.tensor,
    exists: tl.constexpr = True,
) -> tl.tuple:
    """A tile of one tensor. That of a tangent that does not exist is empty too."""
    chunks = ()  # type: tl.tuple
    if exists and tensor.depth is None:
        widths: tl.constexpr = tensor.widths
        for i in tl.static_range(len(widths)):
            chunks += (load(start, tensor, buffers, at, tile, has_idle, i * widths[0], widths[i]),)
    return chunks


@triton.jit
def products_of(
    inputs: Inputs,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    do: tl.tuple,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's Q @ K.T and dO @ V.T, transposed if its rows are keys."""
    query, key, value, d_out = inputs
    if plan.keys.depth is not None:
        scores = streamed(query, plan.queries, key, plan.keys, buffers, at, has_idle, plan)
        d_weights = streamed(d_out, plan.outs, value, plan.values, buffers, at, has_idle, plan)
    elif plan.side == KEY:
        scores = scores_of_chunks(k, q, plan)
        d_weights = product_of_chunks(v, do, None, plan)
    else:
        scores = scores_of_chunks(q, k, plan)
        d_weights = product_of_chunks(do, v, None, plan)
    return scores, d_weights


@triton.jit
def product_of_chunks(
    rows: tl.tuple, columns: tl.tuple, total: tl.tensor, plan: TritonPlan
) -> tl.tensor:
    """rows @ columns.T + total."""
    for i in tl.static_range(len(rows)):
        total = unchained(product(rows[i], tl.trans(columns[i]), total, plan), plan)
    return total


@triton.jit
def product_tangent(
    rows: tl.tuple,
    rows_tangent: tl.tuple,
    columns: tl.tuple,
    columns_tangent: tl.tuple,
    moves_rows: tl.constexpr,
    moves_columns: tl.constexpr,
    plan: TritonPlan,
) -> tl.tensor:
    """The tangent of rows @ columns.T.

    The flags say which tangents exist. Their tuples cannot: Triton compiles one function for two
    calls that differ only in where an empty tuple stands.
    """
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    if moves_rows:
        total = product_of_chunks(rows_tangent, columns, total, plan)
    if moves_columns:
        total = product_of_chunks(rows, columns_tangent, total, plan)
    return total


@triton.jit
def streamed(
    of_queries: tl.tensor,
    queries: TiledTensor,
    of_keys: tl.tensor,
    keys: TiledTensor,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
) -> tl.tensor:
    """One of `products_of`, in a loop over the head."""
    depth: tl.constexpr = keys.depth
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for i in range((keys.size + depth - 1) // depth):
        if plan.side == KEY:
            rows = load(of_keys, keys, buffers, at, at.row, has_idle, i * depth, depth)
            columns = load(of_queries, queries, buffers, at, at.column, has_idle, i * depth, depth)
        else:
            rows = load(of_queries, queries, buffers, at, at.row, has_idle, i * depth, depth)
            columns = load(of_keys, keys, buffers, at, at.column, has_idle, i * depth, depth)
        total = scores_of(rows, columns, total, plan)
    return total


@triton.jit
def add_product(
    before: tl.tuple,
    x: tl.tensor,
    tiles: tl.tuple,
    start: tl.tensor,
    tensor: TiledTensor,
    buffers: Buffers,
    at: TileIndex,
    has_idle: tl.tensor,
    plan: TritonPlan,
) -> tl.tuple:
    """before + x @ the tensor's tile, whose tokens are the columns of `x`."""
    widths: tl.constexpr = tensor.widths
    after = ()  # type: tl.tuple
    for i in tl.static_range(len(widths)):
        if tensor.depth is None:
            chunk = tiles[i]
        else:
            chunk = load(start, tensor, buffers, at, at.column, has_idle, i * widths[0], widths[i])
        after += (product(x, chunk, before[i], plan),)
    return after


@triton.jit
def store_sum(
    start: tl.tensor,
    tensor: TiledTensor,
    work: TileIndex,
    total: tl.tuple,
    factor: tl.tensor,
) -> None:
    """Stores total * factor in a work tile's rows."""
    for i in tl.static_range(len(total)):
        store(start, tensor, work, total[i] * factor, i * tensor.widths[0], tensor.widths[i])
