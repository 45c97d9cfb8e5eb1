"""The backward pass of lists that gather their keys, in 16 bits.

No block has the registers for a list's dQ beside its tiles. So one kernel takes a tile of a list's
keys, adds its dK and dV to the keys' rows, and stores its dS. A second makes dQ from those. Keys
are the rows of a tile, so that a list may have as few as 16 heads in its columns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends import gathered
from jflash._backends.base import Device, gradient_shapes, sink_gradient
from jflash._backends.gpu.backend import shapes_of
from jflash._backends.triton import gather_tuning, tuning
from jflash._backends.triton.gather_tile import (
    Arithmetic,
    add_to_rows,
    elements,
    gather,
    gradients,
    load_numbers,
    row_numbers,
    scales_of_rows,
    values_of,
)
from jflash._backends.triton.launch import call
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.gather import QueryRound, in_rounds
from jflash._sizes import Side, Sizes


class ByQueryPlan(NamedTuple):
    """The compile-time constant of both kernels.

    Attributes:
      sizes: The call's.
      queries: Of each batch row in a round.
      lists, group, length: As in `Selection`.
      heads: In a tile. A group with more has several *packs*.
      filled: The keys that a list has room for among the stored dS.
      reads_a_latent: Whether the keys serve as the values. dV is then added to dK.
    """

    sizes: Sizes
    arithmetic: Arithmetic
    queries: int
    lists: int
    group: int
    length: int
    heads: int
    packs: int
    filled: int
    reads_a_latent: bool


def backward(problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
    selection = gathered.selection_of(problem)
    B, T, _, N, _, H, _ = problem.sizes
    first, second, most_heads = gather_tuning.by_query(problem, device)
    heads = min(tuning.width(selection.group), most_heads)
    packs = ceil_div(selection.group, heads)
    filled = round_up(selection.length, first.rows)
    reads_a_latent = problem.kv.copies_a_latent
    numbers, delta = row_numbers(problem, result, d_result)
    scales = scales_of_rows(problem)
    shapes = gradient_shapes(problem)

    def step(at: QueryRound, sums: list[jax.Array]) -> list[jax.Array]:
        d_query, *of_keys = sums
        slots, lengths = gathered.slots_of(selection, at)
        plan = ByQueryPlan(
            problem.sizes,
            Arithmetic.of(problem, Side.KEY),
            at.size,
            selection.lists,
            selection.group,
            selection.length,
            heads,
            packs,
            filled,
            reads_a_latent,
        )
        owners = len(slots) * packs
        value = None if reads_a_latent else problem.value
        start = jnp.full(1, at.start, jnp.int32)
        shared = [problem.key, slots, lengths, scales]
        *of_keys, d_scores = call(
            jflash_by_query_backward,
            [*of_keys, problem.query, value, d_result.out, numbers, start, *shared],
            [
                *shapes_of(of_keys),
                jax.ShapeDtypeStruct((owners, filled, heads), problem.query.dtype),
            ],
            owners * (filled // first.rows),
            first,
            device,
            in_place=2,
            plan=plan,
            keys=first.rows,
            depth=first.columns,
            together=gather_tuning.LISTS_TOGETHER,
        )
        (own,) = call(
            jflash_by_query_dq,
            [d_scores, *shared],
            [jax.ShapeDtypeStruct((B, at.size, N, H), d_query.dtype)],
            owners * ceil_div(H, second.columns),
            second.for_dependent_loads(),
            device,
            plan=plan,
            keys=second.rows,
            width=second.columns,
        )
        return [at.put(d_query, own), *of_keys]

    zeros = [
        gathered.unwritten(shapes["query"], problem),
        jnp.zeros_like(problem.key, jnp.float32),
        jnp.zeros_like(problem.value, jnp.float32, (1,) if reads_a_latent else None),
    ]
    most = tuning.room_for_scores(problem) // (B * selection.lists * packs * filled * heads)
    d_query, d_key, d_value = in_rounds(T, most, step, zeros)
    if reads_a_latent:
        d_value = jnp.zeros_like(problem.value)
    found = {"query": d_query, "key": d_key, "value": d_value}
    found = {name: x.astype(shapes[name].dtype) for name, x in found.items()}
    return found | sink_gradient(problem, result, delta)


@triton.jit
def jflash_by_query_backward(
    _d_key: tl.tensor,
    _d_value: tl.tensor,
    query: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    numbers: tl.tensor,
    start: tl.tensor,
    key: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    scales: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    stored: tl.tensor,
    plan: tl.constexpr,
    keys: tl.constexpr,
    depth: tl.constexpr,
    together: tl.constexpr,
) -> None:
    """A block takes so many `keys` of one pack, and `depth` columns of the operands at a time.

    A set of packs goes `together` from tile to tile. Their keys ascend, so their additions meet in
    the L2 cache, which still holds their queries.
    """
    sizes: tl.constexpr = plan.sizes
    tiles: tl.constexpr = plan.filled // keys
    owners: tl.constexpr = sizes.B * plan.queries * plan.lists * plan.packs
    first = tl.program_id(0) // (together * tiles) * together
    members = tl.minimum(owners - first, together)
    number = tl.program_id(0) - first * tiles
    owner, tile = first + number % members, number // members
    length = tl.load(lengths + owner // plan.packs)
    if tile * keys >= length:
        return
    place = tile * keys + tl.arange(0, keys)
    rows, exist = _keys(slots, owner, place, length, plan)
    batch, heads, are_heads = _heads(owner, plan)
    heads += (batch.to(tl.int64) * (sizes.T - plan.queries) + tl.load(start)) * sizes.N

    scores = tl.zeros((keys, plan.heads), tl.float32)
    d_weights = tl.zeros((keys, plan.heads), tl.float32)
    for column in range(0, sizes.H, depth):
        k = gather(key, rows, exist, sizes.H, column, depth)
        q = gather(query, heads, are_heads, sizes.H, column, depth)
        scores = tl.dot(k, tl.trans(q), scores)
        if plan.reads_a_latent:
            do = gather(d_out, heads, are_heads & (column < sizes.Hv), sizes.Hv, column, depth)
            d_weights = tl.dot(k, tl.trans(do), d_weights)
    if not plan.reads_a_latent:
        for column in range(0, sizes.Hv, depth):
            v = gather(value, rows, exist, sizes.Hv, column, depth)
            do = gather(d_out, heads, are_heads, sizes.Hv, column, depth)
            d_weights = tl.dot(v, tl.trans(do), d_weights)

    scale = tl.load(scales + batch)
    values, factor, derivative = values_of(scores, scale, plan.arithmetic)
    values = tl.where(exist[:, None] & are_heads[None, :], values, -float("inf"))
    of_heads = load_numbers(numbers, heads, are_heads, sizes.B * sizes.T * sizes.N, plan.arithmetic)
    weights, d_logits = gradients(values, factor, d_weights, of_heads)
    weights = weights.to(query.dtype.element_ty)
    d_scores = (d_logits * derivative).to(query.dtype.element_ty)
    own = stored + owner.to(tl.int64) * (plan.filled * plan.heads)
    tl.store(elements(own, place, exist, plan.heads, 0, plan.heads)[0], d_scores)

    for column in range(0, sizes.H, depth):
        added = tl.dot(d_scores, gather(query, heads, are_heads, sizes.H, column, depth)) * scale
        if plan.reads_a_latent:
            do = gather(d_out, heads, are_heads & (column < sizes.Hv), sizes.Hv, column, depth)
            added = tl.dot(weights, do, added)
        add_to_rows(d_key, rows, exist, sizes.H, column, added)
    if not plan.reads_a_latent:
        for column in range(0, sizes.Hv, depth):
            added = tl.dot(weights, gather(d_out, heads, are_heads, sizes.Hv, column, depth))
            add_to_rows(d_value, rows, exist, sizes.Hv, column, added)


@triton.jit
def jflash_by_query_dq(
    stored: tl.tensor,
    key: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    scales: tl.tensor,
    d_query: tl.tensor,
    plan: tl.constexpr,
    keys: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A block makes `width` columns of one pack's dQ, from so many `keys` at a time."""
    H: tl.constexpr = plan.sizes.H
    slices: tl.constexpr = (H + width - 1) // width
    owner, column = tl.program_id(0) // slices, tl.program_id(0) % slices * width
    length = tl.load(lengths + owner // plan.packs)
    own = stored + owner.to(tl.int64) * (plan.filled * plan.heads)
    total = tl.zeros((plan.heads, width), tl.float32)
    for first in range(0, length, keys):
        place = first + tl.arange(0, keys)
        rows, exist = _keys(slots, owner, place, length, plan)
        d_scores = gather(own, place, exist, plan.heads, 0, plan.heads)
        total = tl.dot(tl.trans(d_scores), gather(key, rows, exist, H, column, width), total)
    batch, heads, are_heads = _heads(owner, plan)
    where, inside = elements(d_query, heads, are_heads, H, column, width)
    total = tl.where(length > 0, total * tl.load(scales + batch), 0.0)
    tl.store(where, total.to(d_query.dtype.element_ty), inside)


@triton.jit
def _keys(
    slots: tl.tensor, owner: tl.tensor, place: tl.tensor, length: tl.tensor, plan: ByQueryPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of K at these places of a pack's list, and which of them exist."""
    exist = place < length
    own = slots + (owner // plan.packs).to(tl.int64) * plan.length
    return tl.load(own + place, exist, 0), exist


@triton.jit
def _heads(owner: tl.tensor, plan: ByQueryPlan) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A pack's batch row, its rows among the round's queries, and which of them exist."""
    number = owner // plan.packs
    head = owner % plan.packs * plan.heads + tl.arange(0, plan.heads)
    rows = number.to(tl.int64) * plan.group + head
    return number // (plan.queries * plan.lists), rows, head < plan.group
