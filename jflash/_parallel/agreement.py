"""Sees to it that an option means the same on whichever device a query is worked on."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _masks
from jflash._api.call import Call
from jflash._api.shard_axes import differs_along
from jflash._jax import internals


def agreed(call: Call, axis_name: Hashable) -> Call:
    """With the first device's dropout key, and with NaN if the devices differ in other options.

    `parse_shares` has compared the lengths, the query offset and the masks' counts.
    """
    for name, function, _ in call.functions:
        if _reads_the_device(function.program.jaxpr, jax.tree.leaves(axis_name)):
            raise ValueError(
                f"{name} reads the device's index along {axis_name!r}, but any device may work on "
                "a query. Use i and j, which count through the whole sequence"
            )
    atoms = _masks.atoms(call.visibility.mask)
    parts = [x for x in atoms if x.of_keys() is None and not x.counts()]
    terms = dataclasses.replace(call.terms, dropout=None)
    arrays = jax.tree.leaves((parts, terms, call.scale, call.first_ids))
    differences = (differs_along(axis_name, _bits(x)) for x in arrays if isinstance(x, jax.Array))
    call = call.spoiling(*(x.any() for x in differences if x is not None))
    if call.terms.dropout is None:
        return call
    dropout = call.terms.dropout.with_words()
    if differs_along(axis_name, dropout.key) is not None:
        key = lax.psum(jnp.where(lax.axis_index(axis_name) == 0, dropout.key, 0), axis_name)
        dropout = dataclasses.replace(dropout, key=key)
    return dataclasses.replace(call, terms=dataclasses.replace(terms, dropout=dropout))


def _bits(x: jax.Array) -> jax.Array:
    """As integers, among which NaN equals itself."""
    if not isinstance(x, internals.Tracer):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return lax.stop_gradient(x).view(f"uint{8 * x.dtype.itemsize}")


def _reads_the_device(jaxpr: Any, axes: list[Hashable]) -> bool:
    for equation in jaxpr.eqns:
        is_index = equation.primitive.name == "axis_index"
        if is_index and set(jax.tree.leaves(equation.params["axis_name"])).intersection(axes):
            return True
        if any(_reads_the_device(x, axes) for x in internals.jaxprs_in_params(equation.params)):
            return True
    return False
