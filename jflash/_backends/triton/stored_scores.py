"""The backward pass of wide heads, through P and dS in global memory.

A wide dQ, dK or dV leaves a block no room for large tiles of scores, and their three launches would
compute P three times and dS twice. But beside so long a product, storing a score costs little. So
for a few heads at a time, a *round*, one kernel stores P and dS, and another multiplies them:

    dQ = dS @ K,    dK = dS.T @ Q,    dV = P.T @ dO.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import lax

from jflash._backends.gpu.backend import shapes_of
from jflash._backends.gpu.backward import BackwardPass
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.backward_kernel import TileProducts, recompute
from jflash._backends.triton.launch import call
from jflash._backends.triton.operands import Inputs, products_of
from jflash._backends.triton.plan import TiledTensor, TritonPlan, make_plan
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import KEY, Buffers, TileIndex, load, product, store
from jflash._backends.triton.walk import (
    LoadedWalk,
    bounds_of,
    may_be_idle,
    numbered_work_tile,
    tile_at,
)
from jflash._jax.numbers import Numeric, ceil_div, largest_divisor
from jflash._schedule.walks import by_key, by_query
from jflash._sizes import Side


class Rounds(NamedTuple):
    """The query heads of all batch rows go in rounds. Each tile of their scores has a *place*.

    Attributes:
      heads: In a round.
      group: How many of them add to one head of dK and dV.
      tile: The queries and the keys of a place.
      tiles: How many places a head has along each of those.
    """

    heads: int
    group: int
    tile: tuple[int, int]
    tiles: tuple[int, int]

    @classmethod
    def of(cls, kernels: BackwardPass, config: tuning.StoredTuning) -> "Rounds | None":
        """The largest that have room, or None if not even one head has."""
        B, T, S, N, *_ = kernels.problem.sizes
        tile = config.scores.rows, config.scores.columns
        tiles = ceil_div(T, tile[0]), ceil_div(S, tile[1])
        room = tuning.room_for_scores(kernels.problem)
        most = room // (2 * tile[0] * tile[1] * tiles[0] * tiles[1])
        if not most:
            return None
        group = largest_divisor(N // kernels.key_heads, most)
        return cls(group * largest_divisor(B * N // group, most // group), group, tile, tiles)


class Gradient(NamedTuple):
    """One of dQ, dK and dV, in `slices` of `width` columns. A block makes one slice of a tile."""

    tensor: TiledTensor
    width: int
    slices: int

    @classmethod
    def of(cls, tensor: TiledTensor, heads: int, most: int) -> "Gradient":
        width = min(tuning.width(tensor.size), most)
        return cls(tensor._replace(heads=heads), width, ceil_div(tensor.size, width))


def gradients(
    kernels: BackwardPass, inputs: list[Numeric | None], config: tuning.StoredTuning, rounds: Rounds
) -> tuple[jax.Array | None, jax.Array, jax.Array]:
    """As `BackwardPass.along_keys`. `inputs` are what `jflash_scores` takes before `Buffers`."""
    problem, device = kernels.problem, kernels.device
    B, T, S, N, K, H, Hv = problem.sizes
    query, key, _, d_out, *_ = inputs

    def planned(
        side: Side, tiles: tuning.TritonConfig, group: int
    ) -> tuple[TritonPlan, list[Numeric | None], int]:
        """With the number of a round's work tiles."""
        schedule = (by_key if side is Side.KEY else by_query)(problem, tiles.tile(side))
        chunks = tuning.head_chunks(problem, tiles)
        owners = B, N // group
        plan, buffers = make_plan(problem, schedule, side, owners, device, kernels.idle, chunks)
        work = plan.work._replace(together=rounds.heads // group)
        return plan._replace(work=work), buffers, work.together * work.tiles

    of_scores = planned(Side.QUERY, config.scores, 1)
    of_keys = planned(Side.KEY, config.sums, rounds.group)
    of_queries = None if kernels.reduces_d_query else planned(Side.QUERY, config.sums, 1)
    places = rounds.heads * rounds.tiles[0] * rounds.tiles[1]
    scores = jax.ShapeDtypeStruct((places, *rounds.tile), problem.query.dtype)
    flags = jax.ShapeDtypeStruct((places,), np.int32)

    def one_round(number: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
        plan, buffers, work_tiles = of_scores
        weights, d_scores, is_stored = call(
            jflash_scores,
            [*inputs, *buffers, number],
            [scores, scores, flags],
            work_tiles * config.shares,
            config.scores,
            device,
            zeroed=(2,),
            may_fuse=plan.may_fuse,
            plan=plan,
            rounds=rounds,
            shares=config.shares,
        )

        def summed(
            sums: list[jax.Array],
            factors: list[Numeric | None],
            planned: tuple[TritonPlan, list[Numeric | None], int],
        ) -> list[jax.Array]:
            plan, buffers, work_tiles = planned
            tensors = [plan.keys, plan.values] if plan.side is Side.KEY else [plan.queries]
            made = tuple(Gradient.of(x, plan.work.heads, config.slice) for x in tensors)
            absent = [None] * (2 - len(sums))
            return call(
                jflash_gradients,
                [*sums, *absent, d_scores, weights, is_stored, *factors, *absent, *buffers, number],
                [*shapes_of(sums), *absent],
                work_tiles * sum(x.slices for x in made),
                config.sums.for_dependent_loads(),  # The scores' loads wait for the flags.
                device,
                in_place=2,
                plan=plan,
                rounds=rounds,
                made=made,
            )[: len(sums)]

        d_query = [] if of_queries is None else summed(found[2:], [key], of_queries)
        return summed(found[:2], [query, d_out], of_keys) + d_query

    heads = N // rounds.group
    dtype = kernels.dtype if heads == K else np.dtype(np.float32)
    start = [jnp.zeros((B, S, heads, size), dtype) for size in (H, Hv)]
    start += [] if of_queries is None else [jnp.zeros((B, T, N, H), kernels.dtype)]
    d_key, d_value, *d_query = lax.fori_loop(np.int32(0), B * N // rounds.heads, one_round, start)
    return (d_query[0] if d_query else None), d_key, d_value


@triton.jit
def jflash_scores(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    any_peak: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    round_number: tl.tensor,
    applied: tl.tensor,
    d_scores: tl.tensor,
    is_stored: tl.tensor,
    plan: tl.constexpr,
    rounds: tl.constexpr,
    shares: tl.constexpr,
) -> None:
    """Stores P after dropout, and dS, for a share of a walk's tiles, and flags their places."""
    inputs = Inputs(query, key, value, d_out)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = _work_tile(round_number, shares, buffers, plan)
    has_peaks = tl.load(any_peak) != 0
    scale = load_table("scale", buffers, work, plan)
    bounds = bounds_of(buffers, work, plan)
    dtype: tl.constexpr = query.dtype.element_ty
    for step in range(tl.program_id(0) % shares, walk.count, shares):
        at = TileIndex(work.batch, work.head, work.row, tile_at(walk, step, plan))
        has_idle = may_be_idle(walk, step, plan)
        scores, d_weights = products_of(inputs, (), (), (), (), buffers, at, has_idle, plan)
        tile = TileProducts(scores, d_weights, scale, bounds, has_peaks)
        weights, _d_logits, gradient = recompute(
            tile, peak, log_sum, delta, buffers, at, walk, step, plan
        )
        place, offsets = _place_of(at, plan, rounds)
        tl.store(applied + offsets, terms.dropped(weights, buffers, at, plan).to(dtype))
        tl.store(d_scores + offsets, gradient.to(dtype))
        tl.store(is_stored + place, 1)


@triton.jit
def jflash_gradients(
    _first: tl.tensor,
    _second: tl.tensor,
    d_scores: tl.tensor,
    applied: tl.tensor,
    is_stored: tl.tensor,
    factor: tl.tensor,
    d_out: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    round_number: tl.tensor,
    first: tl.tensor,
    d_value: tl.tensor,
    plan: tl.constexpr,
    rounds: tl.constexpr,
    made: tl.constexpr,
) -> None:
    """Along keys, `first` is dK and `factor` is Q. Along queries they are dQ and K, with no dV."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    slices: tl.constexpr = made[0].slices + (made[1].slices if plan.side == KEY else 0)
    work, walk = _work_tile(round_number, slices, buffers, plan)
    index = tl.program_id(0) % slices
    if index < made[0].slices:
        tensor: tl.constexpr = plan.queries if plan.side == KEY else plan.keys
        column = index * made[0].width
        total = _sum(
            d_scores,
            is_stored,
            factor,
            tensor,
            column,
            made[0].width,
            work,
            walk,
            buffers,
            plan,
            rounds,
        )
        total *= load_table("scale", buffers, work, plan) * plan.gain
        store(first, made[0].tensor, work, total, column, made[0].width)
    elif plan.side == KEY:
        start = (index - made[0].slices) * made[1].width
        dv = _sum(
            applied,
            is_stored,
            d_out,
            plan.outs,
            start,
            made[1].width,
            work,
            walk,
            buffers,
            plan,
            rounds,
        )
        store(d_value, made[1].tensor, work, dv * plan.gain, start, made[1].width)


@triton.jit
def _sum(
    stored: tl.tensor,
    is_stored: tl.tensor,
    factor: tl.tensor,
    tensor: TiledTensor,
    first: tl.tensor,
    width: tl.constexpr,
    work: TileIndex,
    walk: LoadedWalk,
    buffers: Buffers,
    plan: TritonPlan,
    rounds: Rounds,
) -> tl.tensor:
    """Stored tiles times some columns of a tensor, over a walk for each of a work tile's heads.

    A walk may visit a hidden tile that the walks of `jflash_scores` skip. That counts as zeros.
    """
    heads: tl.constexpr = plan.queries.heads // plan.work.heads
    total = tl.zeros((plan.rows, width), tl.float32)
    # Triton's own way round an empty loop can make ptxas serialise the products.
    if walk.count > 0:
        for head in range(heads):
            for step in range(walk.count):
                at = TileIndex(
                    work.batch, work.head * heads + head, work.row, tile_at(walk, step, plan)
                )
                place, offsets = _place_of(at, plan, rounds)
                x = tl.load(stored + offsets, tl.load(is_stored + place) != 0, 0.0)
                has_idle = may_be_idle(walk, step, plan)
                y = load(factor, tensor, buffers, at, at.column, has_idle, first, width)
                total = product(tl.trans(x) if plan.side == KEY else x, y, total, plan)
    return total


@triton.jit
def _work_tile(
    round_number: tl.tensor, blocks: tl.constexpr, buffers: Buffers, plan: TritonPlan
) -> tuple[TileIndex, LoadedWalk]:
    """This block's, where so many neighbouring `blocks` share each of a round's work tiles."""
    first = tl.load(round_number) * (plan.work.together * plan.work.tiles)
    return numbered_work_tile(buffers, first + tl.program_id(0) // blocks, plan)


@triton.jit
def _place_of(at: TileIndex, plan: TritonPlan, rounds: Rounds) -> tuple[tl.tensor, tl.tensor]:
    """The place that holds a tile, and the offsets of its scores, [queries, keys]."""
    height: tl.constexpr = rounds.tile[0]
    width: tl.constexpr = rounds.tile[1]
    queries: tl.constexpr = plan.queries.rows
    keys: tl.constexpr = plan.keys.rows
    i = (at.column if plan.side == KEY else at.row) * queries
    j = (at.row if plan.side == KEY else at.column) * keys
    head = (at.batch * plan.queries.heads + at.head).to(tl.int32) % rounds.heads
    place = (head * rounds.tiles[0] + i // height) * rounds.tiles[1] + j // width
    # Triton loses the alignment in the remainders, and would move the scores one by one.
    first = tl.multiple_of((place * height + i % height) * width + j % width, keys)
    return place, first + (tl.arange(0, queries)[:, None] * width + tl.arange(0, keys)[None, :])
