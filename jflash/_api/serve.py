"""Runs a checked `Call`: makes a `Problem` of it, and gives that to the back ends' passes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._api.call import Call
from jflash._dispatch.autodiff import attend
from jflash._dispatch.choose import Deferred, Request, abstract, backend_for
from jflash._dispatch.derivatives import DifferentiatedPasses
from jflash._dispatch.passes import Passes
from jflash._jax.debugging import checked, unchecked
from jflash._jax.numbers import Numeric, accumulator_dtype, as_int32
from jflash._jax.sharding import vary_alike, with_batch_axes
from jflash._problem.problem import Problem, Result
from jflash._static import StaticFloat


def serve(call: Call, passes: Callable[[Deferred], Passes] = DifferentiatedPasses) -> Any:
    """The output, or a tuple that goes on with lse and the largest logits, if the call asks."""
    if call.symbolic_size:  # It has only types, and those are the same for all passes.
        passes = DifferentiatedPasses
    with unchecked():
        out, *more = _run(call, passes(Deferred(backend_for)))
    out = checked(out, "jflash's attention")
    return (out, *more) if more else out


@functools.partial(jax.jit, static_argnums=1)
def _run(call: Call, passes: Passes) -> list[jax.Array]:
    problem = as_problem(call)
    if not call.symbolic_size:
        problem = passes.prepared(problem)
    request = Request(call.implementation, abstract(problem))
    choice = dataclasses.replace(passes.choice, request=request, refusal=call.symbolic_size)
    result = attend(dataclasses.replace(passes, choice=choice), problem, call.forward_mode)
    more = [result.lse.mT] if call.return_residual else []
    more += [_of_heads(result)] if call.return_max_logits else []
    return [result.out, *(x.astype(jnp.float32) for x in more)]


def _of_heads(result: Result) -> jax.Array:
    """Each head's largest logit. A maximum may pass over NaN, so infinity stands in for that."""
    lse, of_rows = lax.stop_gradient((result.lse, result.max_logits))
    largest = jnp.where(jnp.isnan(lse), jnp.inf, of_rows).max(-1, initial=-jnp.inf)
    return jnp.where(largest == jnp.inf, jnp.nan, largest)


def as_problem(call: Call) -> Problem:
    """Gives every array the batch axes, and numbers the batch rows and heads."""
    batch = call.query.shape[:-3]
    N = call.sizes.N
    ones = (1,) * len(batch)
    terms = dataclasses.replace(call.terms, dropout=(x := call.terms.dropout) and x.with_words())
    scales = jax.tree.map(lambda x: x.astype(jnp.float32), (call.kv.key_scale, call.kv.value_scale))
    kv = dataclasses.replace(call.kv, key_scale=scales[0], value_scale=scales[1])
    parts: Any = {"kv": kv, "visibility": call.visibility, "terms": terms, "spoiled": call.spoiled}
    parts = {name: x and with_batch_axes(x, len(batch)) for name, x in parts.items()}
    call = vary_alike(dataclasses.replace(call, **parts))
    query, *factors = _with_positive_scale(call)
    scale, stretch = jax.tree.map(lambda x: x.reshape(ones), factors)
    first_row, first_head = map(as_int32, call.first_ids)
    return Problem(
        query,
        call.kv,
        scale,
        call.visibility,
        batch_ids=jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch) + first_row,
        head_ids=jnp.arange(N, dtype=jnp.int32).reshape(*ones, N) + first_head,
        terms=dataclasses.replace(call.terms, stretch=stretch),
        spoiled=call.spoiled,
        precision=call.precision,
        reproducible=call.reproducible,
        batch_invariant=call.batch_invariant,
        wants_max_logits=call.return_max_logits,
    )


def _with_positive_scale(call: Call) -> tuple[jax.Array, Numeric, jax.Array | None]:
    """The queries with the scale's sign, which is exact, its magnitude, and `Terms.stretch`."""
    query = call.query
    scale = call.scale
    wide = accumulator_dtype(query.dtype)
    if isinstance(scale, float):
        if abs(scale) < np.finfo(wide).tiny:
            return query * 0, StaticFloat(1), None
        return query if scale > 0 else -query, StaticFloat(abs(scale)), None
    fixed = lax.stop_gradient(scale).astype(wide)
    magnitude = jnp.where(fixed == 0, 1, jnp.abs(fixed))
    # Equal to 0, but with the derivative that carries the scale's gradient.
    change = (scale.astype(wide) - fixed) / magnitude
    stretch = None
    if query.dtype == jnp.float16:
        stretch = 1 + change * jnp.sign(fixed)
        change *= (fixed == 0).astype(wide)
    sign = jnp.sign(fixed) + change
    # NaN in an idle query must not reach that gradient, which sums over all queries.
    is_finite = jnp.isfinite(query)
    signed = (jnp.where(is_finite, query, 0).astype(wide) * sign).astype(query.dtype)
    signed = jnp.where(is_finite, signed, query * jnp.sign(fixed).astype(query.dtype))
    return signed, magnitude, stretch
