"""Runs a neighbourhood's passes on copies whose tokens stand in boxes. Other calls pass through."""

import dataclasses

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend
from jflash._masks import Intersection
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import boxes as box_orders
from jflash._schedule import idle_tokens
from jflash._schedule.boxes import BOX, Boxes
from jflash._schedule.in_boxes import InBoxes, for_idle_search, movable_axes, moved_vector
from jflash._sizes import Side

#: Larger tiles are lines of many boxes, which gain little and have large patterns.
_LARGEST_TILE = 2 * BOX


def forward(backend: Backend, problem: Problem) -> Result:
    """`backend.forward`."""
    boxes = boxes_for(backend, problem, problem.is_for_backward)
    if boxes is None:
        return backend.forward(problem)
    # A mask replaces an idle query's scores. Only derivatives would meet its NaN.
    cleans_queries = problem.is_for_backward or backend.is_differentiable
    cleaned = _cleaned(problem, _idle(problem, Side.QUERY) if cleans_queries else None)
    result = backend.forward(in_boxes(cleaned, boxes))
    result = result.map_outputs(lambda x: boxes.restored(x, Side.QUERY, 1))
    return result.map_rows(lambda x: boxes.restored(x, Side.QUERY, 2))


def backward(backend: Backend, problem: Problem, result: Result, d_result: Result) -> Gradients:
    """`backend.backward`."""
    boxes = boxes_for(backend, problem, is_training=True)
    if boxes is None:
        return backend.backward(problem, result, d_result)

    def arranged(rows: Result) -> Result:
        rows = rows.map_outputs(lambda x: boxes.arranged(x, Side.QUERY, 1))
        return rows.map_rows(lambda x: boxes.arranged(x, Side.QUERY, 2))

    idle_queries = _idle(problem, Side.QUERY)
    moved = in_boxes(_cleaned(problem, idle_queries), boxes)
    lse = boxes.arranged(result.lse, Side.QUERY, 2, filler=-jnp.inf)
    d_result = d_result._replace(out=_zeroed(d_result.out, idle_queries))
    found = backend.backward(moved, arranged(result)._replace(lse=lse), arranged(d_result))
    for name, side in (("query", Side.QUERY), ("key", Side.KEY), ("value", Side.KEY)):
        found[name] = boxes.restored(found[name], side, 1)
    for side in Side:
        if "bias" in found and found["bias"].shape[2 + side] > 1:
            found["bias"] = boxes.restored(found["bias"], side, 2 + side)
    return found


def boxes_for(backend: Backend, problem: Problem, is_training: bool) -> Boxes | None:
    """None if the tokens stay in their order."""
    axes = movable_axes(problem)
    if axes is None or problem.spoiled is not None:
        return None
    # The tiles do not depend on which boxes these are.
    lines = Boxes(axes, (*[1] * (len(axes) - 1), BOX), len(axes) - 1, (0,) * len(axes))
    queries, keys, *_ = backend.tile(jax.eval_shape(lambda x: in_boxes(x, lines), problem))
    if max(queries, keys) > _LARGEST_TILE:
        return None
    return box_orders.choose(axes, (queries, keys), is_training)


def in_boxes(problem: Problem, boxes: Boxes) -> Problem:
    """For a problem whose idle tokens hold no NaN."""
    mask = Intersection.of(InBoxes.of(problem, boxes))
    visibility = dataclasses.replace(problem.visibility, mask=mask, lengths=(None, None))
    terms = problem.terms
    if terms.bias is not None:
        terms = terms.with_arrays({"bias": moved_vector(terms.bias, boxes)})
    return dataclasses.replace(
        problem,
        query=boxes.arranged(problem.query, Side.QUERY, 1),
        kv=KeyValues(*(boxes.arranged(x, Side.KEY, 1) for x in (problem.key, problem.value))),
        visibility=visibility,
        terms=terms,
    )


def _cleaned(problem: Problem, idle_queries: jax.Array | None) -> Problem:
    """With zeros for its idle keys and for these queries. XLA fuses that with the copies."""
    idle_keys = _idle(problem, Side.KEY)
    return problem.with_arrays(
        {
            "query": _zeroed(problem.query, idle_queries),
            "key": _zeroed(problem.key, idle_keys),
            "value": _zeroed(problem.value, idle_keys),
        }
    )


def _idle(problem: Problem, side: Side) -> jax.Array | None:
    return idle_tokens.find_flags(for_idle_search(problem, side), side)


def _zeroed(x: jax.Array, is_idle: jax.Array | None) -> jax.Array:
    return x if is_idle is None else jnp.where(is_idle[..., None, None], 0, x)
