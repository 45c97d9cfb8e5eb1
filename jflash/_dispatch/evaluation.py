"""Evaluates a call's boolean matrices and mask functions into tables of bits, before its passes.

That is a kernel of its own, which reads no query, key or value. So both passes get its result, XLA
merges those of layers that share a mask, and JAX moves it out of a scan that it differentiates.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Device
from jflash._dispatch.choose import Deferred
from jflash._jax.kernel_call import call_kernel
from jflash._jax.sharding import fold
from jflash._masks import Mask
from jflash._masks.function import HEAD, ROW
from jflash._problem.problem import Problem
from jflash._problem.visibility import Visibility
from jflash._schedule.bit_table import BitTable, in_tables, words_in_a_row
from jflash._schedule.from_mask import SCORES_AT_ONCE
from jflash._schedule.strips import FUSED_AT_ONCE, ScoreMatrix
from jflash._static import StaticInt


def with_tables(problem: Problem) -> Problem:
    """The same problem, with a `BitTable` for each part of its mask that gains by one."""
    visibility = problem.visibility
    _, T, S, N, *_ = problem.sizes
    is_decoding = min(64, S // 8) >= T
    if is_decoding or visibility.boundaries is not None or 0 in (*problem.batch_shape, T, S, N):
        return problem
    mask = in_tables(visibility.mask, lambda part: _table_of(part, problem))
    return dataclasses.replace(problem, visibility=dataclasses.replace(visibility, mask=mask))


def _table_of(part: Mask, problem: Problem) -> BitTable:
    """It has size 1 along each batch axis, and along the heads, unless the part differs there."""
    rank = len(problem.batch_shape)
    T, S = problem.sizes.lengths
    offset = problem.visibility.query_offset if part.reads_position() else StaticInt(0)
    visibility = lax.stop_gradient(Visibility(part, offset))
    function = part.function()
    by_row = function is not None and function.reads(ROW)
    by_head = function.reads(HEAD) if function else "n" in jax.tree.leaves(part.axes())[0]
    batch_ids = problem.batch_ids if by_row else None
    head_ids = problem.head_ids if by_head else None

    # A kernel is sharded as its first operand is. This one has only the queries' type.
    arrays = jax.tree.leaves((visibility, batch_ids))
    shared = tuple(axis for axis in range(rank) if all(x.shape[axis] == 1 for x in arrays))
    rows = lax.stop_gradient(problem.query).sum((-3, -1))
    rows = jnp.zeros_like(rows.sum(shared if by_head else (*shared, -1), keepdims=True))

    heads = "n" if by_head else "_"
    arguments = rows, visibility, (StaticInt(T), StaticInt(S)), batch_ids, head_ids
    axes = heads, visibility.axes(), "" if by_row else None, "n" if by_head else None
    shape = jax.ShapeDtypeStruct((rows.shape[-1], T, words_in_a_row(S)), jnp.uint32)
    select = Deferred(_is_gpu)
    return BitTable(call_kernel(evaluate, evaluate, select, arguments, axes, f"{heads} t w", shape))


def _is_gpu(_request: None, device: Device, _is_exported: bool) -> bool:
    return device.platform == "gpu"


@functools.partial(jax.jit, static_argnums=0)
def evaluate(
    is_gpu: bool,
    rows: jax.Array,
    visibility: Visibility,
    counts: tuple[int, int],
    batch_ids: jax.Array | None,
    head_ids: jax.Array | None,
) -> jax.Array:
    """The words for one device's `rows`, [..., heads]. Ids are None unless the mask reads them."""
    *batch, N = rows.shape
    visibility, batch_ids, head_ids = jax.tree.map(
        lambda x: fold(x, tuple(batch)), (visibility, batch_ids, head_ids)
    )
    zero = jnp.zeros((1, 1), jnp.int32)
    ids = (zero if x is None else x for x in (batch_ids, head_ids))
    scores = ScoreMatrix(visibility, counts, *ids)
    function = visibility.mask.function()
    is_fused = is_gpu and not (function and function.captured)
    # XLA would take minutes to fold the table of a large mask that is a constant.
    mask = lax.optimization_barrier(visibility.mask)
    words = BitTable.of(mask, scores, FUSED_AT_ONCE if is_fused else SCORES_AT_ONCE).words
    words = jnp.broadcast_to(words, (math.prod(batch), N, *words.shape[2:]))
    return words.reshape(*batch, *words.shape[1:])
