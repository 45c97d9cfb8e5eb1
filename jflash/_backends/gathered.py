"""Serves a fine `Selected` mask with any back end's ordinary kernels, list by list.

Each list of `_schedule.gather` becomes a small problem of its own, whose keys are all visible:

- A batch row, with a copy of its keys and values. That serves both passes.
- A paged sequence, whose pages are single keys. That copies nothing, but has no backward pass.
"""

import dataclasses
import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._backends.base import (
    Backend,
    Device,
    ForwardLaunch,
    gradient_shapes,
    result_shapes,
    sum_like,
)
from jflash._jax.numbers import accumulator_dtype, ceil_div, round_up
from jflash._jax.sharding import vary_alike
from jflash._problem.key_values import TOO_MANY_SLOTS, KeyValues
from jflash._problem.problem import Gradients, Problem, Result
from jflash._problem.visibility import Visibility
from jflash._schedule.gather import NONE, QueryRound, Selection, in_rounds
from jflash._static import StaticInt

#: The score terms that need no positions.
_TERMS = frozenset({"soft_cap", "sinks"})
#: The edge of a tile, as far as the choice of a route needs it.
_TILE = 128
#: To gather a key takes as long as its products with this many rows: on a CPU, and elsewhere. To
#: add to its gradient as well takes twice as long.
_ROWS_A_KEY = 32, 128
#: To gather a row and to store its part of the output takes as long as products with so many keys.
_KEYS_A_ROW = 320
#: A longer block is cut into strips, each of which leaves such a part.
WIDEST_STRIP = 1024
#: Below this many keys in a block, or this many lists for each block, nothing goes by key.
_FEWEST_KEYS = 16
_FEWEST_LISTS = 4
#: A round's copies have this many elements: on a CPU, whose cache should hold them, and elsewhere.
_COPIED = 2**21, 2**27


class Route(enum.Enum):
    """How a back end serves a call."""

    #: By the tile schedule.
    TILES = "tiles"
    #: Each list gathers its keys.
    BY_QUERY = "by query"
    #: Each block of keys gathers the queries that list it.
    BY_KEY = "by key"


def route(
    problem: Problem, device: Device, is_training: bool, may_go_by_key: bool = False
) -> Route:
    """The fastest, as far as shapes tell. Both passes of a call that `is_training` get the same."""
    selection = Selection.of(problem)
    # Lists add to dK and dV in no fixed order.
    needs_order = problem.batch_invariant or (problem.reproducible and is_training)
    if selection is None or needs_order or not problem.terms.names() <= _TERMS:
        return Route.TILES

    # Each cost is that of one list, in products of a row with a key.
    _, T, S, _, K, _, _ = problem.sizes
    rows, count, block = selection.group, selection.count, selection.block
    rows_a_key = _ROWS_A_KEY[device.platform != "cpu"]
    queries = 1 if problem.visibility.has_single_queries else min(T, _TILE)
    keys = S - min(T, S) // 2 if problem.visibility.mask.reach()[1] == 0 else S
    touched = min(count * ceil_div(queries, selection.height) * round_up(block, _TILE), keys)
    costs = {
        Route.TILES: touched * max(rows, rows_a_key / queries),
        Route.BY_QUERY: selection.length * max(rows, rows_a_key * (1 + is_training)),
    }
    lists_a_block = T * (selection.lists // K) * count / ceil_div(S, block)
    if (
        may_go_by_key
        and _can_go_by_key(problem)
        and block >= _FEWEST_KEYS
        and lists_a_block >= _FEWEST_LISTS
    ):
        costs[Route.BY_KEY] = count * rows * (block + ceil_div(block, WIDEST_STRIP) * _KEYS_A_ROW)
    return min(costs, key=costs.__getitem__)


def _can_go_by_key(problem: Problem) -> bool:
    """A block must hold a strip's keys and values as they are stored."""
    *_, H, Hv = problem.sizes
    kv = problem.kv
    is_plain = not (kv.is_paged or kv.is_latent or problem.is_quantised)
    return is_plain and max(H, Hv) <= 256 and has_few_slots(problem)


def has_few_slots(problem: Problem) -> bool:
    """Whether 32 bits number the rows of the keys as a matrix."""
    return math.prod(problem.key.shape[:-1]) < TOO_MANY_SLOTS


def selection_of(problem: Problem) -> Selection:
    """For a problem whose route is not by tiles."""
    selection = Selection.of(problem)
    assert selection is not None
    return selection


def launch_of(problem: Problem, route: Route) -> ForwardLaunch:
    """For a route that is not by tiles."""
    return ForwardLaunch(None, selection_of(problem).group, gathering=route.value)


def no_result(problem: Problem) -> Result:
    """What the rounds fill in."""
    return jax.tree.map(lambda x: unwritten(x, problem), result_shapes(problem))


def unwritten(shape: jax.ShapeDtypeStruct, problem: Problem) -> jax.Array:
    return vary_alike((lax.empty(shape.shape, shape.dtype), problem.query))[0]


def with_round(result: Result, at: QueryRound, part: Result) -> Result:
    """Each array of `part` holds the round's numbers in the order of [B, queries, N, ...]."""
    B, _, N, _ = result.out.shape
    part = part.map_outputs(lambda x: x.reshape(B, at.size, N, -1))
    part = part.map_rows(lambda x: x.reshape(B, at.size, N).mT)
    return jax.tree.map(lambda x, new: at.put(x, new, 1 if x.ndim == 4 else 2), result, part)


def forward_on_copies(backend: Backend, problem: Problem) -> Result:
    selection = selection_of(problem)

    def step(at: QueryRound, result: Result) -> Result:
        return with_round(result, at, backend.forward(_copied(selection, at, selection.keys(at))))

    return in_rounds(problem.sizes.T, _most_copied(selection, backend), step, no_result(problem))


def backward_on_copies(
    backend: Backend, problem: Problem, result: Result, d_result: Result
) -> Gradients:
    selection = selection_of(problem)
    B, T, S, N, *_ = problem.sizes
    shapes = gradient_shapes(problem)

    def step(at: QueryRound, sums: Gradients) -> Gradients:
        keys = selection.keys(at)
        lists = dataclasses.replace(_copied(selection, at, keys), is_unrounded=True)
        rows, queries, heads, _ = lists.query.shape

        def of_lists(whole: Result) -> Result:
            part = whole.map_outputs(lambda x: at.cut(x).reshape(rows, queries, heads, -1))
            return part.map_rows(lambda x: at.cut(x, 2).mT.reshape(rows, heads, queries))

        found = backend.backward(lists, of_lists(result), of_lists(d_result))
        batch, _ = selection.places(at, keys)
        place = batch, jnp.minimum(keys, S), selection.key_heads()
        added = {"query": at.put(sums["query"], found["query"].reshape(B, at.size, N, -1))}
        for name in ("key", "value"):
            added[name] = (
                sums[name].at[place].add(found[name].reshape(*keys.shape, -1), mode="drop")
            )
        if "sinks" in sums:
            by_query = found["sinks"].reshape(B, at.size, N)
            added["sinks"] = sums["sinks"] + by_query.sum(1, where=at.is_own()[..., None])
        return added

    wide = accumulator_dtype(problem.query.dtype)
    sums = {name: jnp.zeros_like(x, wide) for name, x in problem.arrays().items()}
    sums["query"] = unwritten(shapes["query"], problem)
    if "sinks" in sums:
        sums["sinks"] = jnp.zeros_like(problem.query, wide, (B, N))
    sums = in_rounds(T, _most_copied(selection, backend), step, sums)
    if "sinks" in sums:
        sums["sinks"] = sum_like(sums["sinks"], problem.terms.sinks)
    return {name: x.astype(shapes[name].dtype) for name, x in sums.items()}


def can_read_in_place(problem: Problem) -> bool:
    """Whether the lists may be one call's sequences, which share all but their keys."""
    kv = problem.kv
    stored = kv.key.shape[:-1]
    scales_fit = all(x is None or x.size == 1 or x.shape == stored for x in kv.scales)
    sinks = problem.terms.sinks
    sinks_fit = sinks is None or (len(sinks) == 1 and selection_of(problem).lists == 1)
    return scales_fit and sinks_fit and has_few_slots(problem) and np.size(problem.scale) == 1


def forward_in_place(backend: Backend, problem: Problem) -> Result:
    selection = selection_of(problem)
    _, T, _, _, _, H, Hv = problem.sizes
    kv = KeyValues(problem.key, None, value_size=Hv) if problem.kv.copies_a_latent else problem.kv

    def as_pool(x: jax.Array) -> jax.Array:
        """Each head of each token is a page."""
        is_scale = x.ndim < problem.key.ndim
        return x.reshape(1, -1, 1, 1, *(() if is_scale else x.shape[-1:]))

    pool = jax.tree.map(as_pool, dataclasses.replace(kv, table=None))

    def step(at: QueryRound, result: Result) -> Result:
        slots, lengths = slots_of(selection, at)
        everything = Visibility(
            _masks.Intersection(()),
            StaticInt(0),
            boundaries=(None, None),
            paged_lengths=lengths[None],
        )
        lists = dataclasses.replace(
            problem,
            query=at.cut(problem.query).reshape(1, -1, selection.group, H),
            kv=dataclasses.replace(pool, table=slots[None]),
            visibility=everything,
            batch_ids=problem.batch_ids[:1],
            head_ids=problem.head_ids[:1, : selection.group],
        )
        return with_round(result, at, backend.forward(lists).map_rows(lambda x: x.mT))

    return in_rounds(T, selection.most_listed, step, no_result(problem))


def slots_of(selection: Selection, at: QueryRound) -> tuple[jax.Array, jax.Array]:
    """The rows that each list reads of the keys as a matrix, and how many of those count.

    They are [lists of the round, `Selection.length`] and [lists of the round].
    """
    *_, inner, K, _ = selection.problem.key.shape
    keys = selection.ascending_keys(at)
    outer, place = selection.places(at, keys)
    slots = (outer * inner + place) * K + selection.key_heads()
    return slots.reshape(-1, selection.length), (keys != NONE).sum(3, dtype=jnp.int32).ravel()


def _most_copied(selection: Selection, backend: Backend) -> int:
    """The queries in a round."""
    B, *_, H, Hv = selection.problem.sizes
    elements = _COPIED[backend.device.platform != "cpu"]
    return elements // (B * selection.lists * selection.length * (H + Hv))


def _copied(selection: Selection, at: QueryRound, keys: jax.Array) -> Problem:
    """The problem whose batch rows are a round's lists, which have these `keys`."""
    problem = selection.problem
    B, _, _, N, _, H, _ = problem.sizes
    rows = B * at.size * selection.lists
    place = *selection.places(at, keys), selection.key_heads()

    def copy(x: jax.Array) -> jax.Array:
        x = x[0] if problem.kv.is_paged else x
        found = x.at[place].get(mode="clip")
        return found.reshape(rows, selection.length, 1, *x.shape[3:])

    def of_lists(x: jax.Array) -> jax.Array:
        """From [B or 1, N or 1]."""
        return jnp.broadcast_to(x[:, None], (B, at.size, N)).reshape(rows, -1)

    kv: KeyValues = jax.tree.map(copy, dataclasses.replace(problem.kv, table=None))
    terms, scale = problem.terms, problem.scale
    # As queries, the heads fill a tile in every kernel. But only heads have sinks of their own.
    heads = 1
    if terms.sinks is not None:
        heads = selection.group
        wide = accumulator_dtype(problem.query.dtype)
        terms = terms.with_arrays({"sinks": of_lists(terms.sinks.astype(wide))})
    seen = _masks.Booleans((keys != NONE).reshape(rows, 1, 1, -1))
    return dataclasses.replace(
        problem,
        query=at.cut(problem.query).reshape(rows, -1, heads, H),
        kv=kv.apart() if kv.is_joint else kv,
        scale=scale if np.size(scale) == 1 else of_lists(scale[:, None])[:, 0],
        visibility=Visibility(_masks.Intersection((seen,)), StaticInt(0)),
        batch_ids=problem.batch_ids[:1],
        head_ids=problem.head_ids[:1, :heads],
        terms=terms,
    )
