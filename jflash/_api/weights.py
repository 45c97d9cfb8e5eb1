"""`weights`: the matrix that the kernels never store, for as many of its rows as are wanted."""

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api.call import Call, parse
from jflash._api.options import Options, WeightsOptions, check_names, spelled_out
from jflash._api.serve import as_problem
from jflash._backends.xla import weights as on_xla
from jflash._checks import Integers
from jflash._dispatch.choose import Deferred
from jflash._jax.debugging import checked, unchecked
from jflash._jax.kernel_call import call_kernel
from jflash._jax.numbers import accumulator_dtype, as_int32
from jflash._jax.sharding import vary_alike
from jflash._problem.key_values import KeyValues
from jflash._problem.problem import Problem


@spelled_out
def weights(
    query: ArrayLike,
    key: ArrayLike,
    *,
    rows: Integers | slice | range | None = None,
    **options: Unpack[WeightsOptions],
) -> jax.Array:
    """The weights by which `attention`, with the same options, multiplies the values.

    It is for looking into a model, and runs in XLA on every device. Its memory follows the number
    of `rows`. It can be differentiated.

    Args:
      query: [..., T, N, H].
      key: [..., S, K, H].
      rows: The queries whose weights are wanted: a slice, one int, or a list or an array of them,
        which may be traced. Negative ones count from the end. The default is all.
      **options: Those of `attention`, apart from the `return_` flags. Those that concern only the
        values or the kernels change nothing.

    Returns:
      [..., N, rows, S] in float32, or in float64 for such inputs. A hidden key's weight is exactly
      0. A row adds up to 1, unless it sees no key, shares with a sink, or has dropout.

    Examples:
      >>> import jax.numpy as jnp, jflash
      >>> x = jnp.ones((1, 4, 2, 64))
      >>> jflash.weights(x, x, rows=[1, -1], is_causal=True)[0, 0].tolist()
      [[0.5, 0.5, 0.0, 0.0], [0.25, 0.25, 0.25, 0.25]]
    """
    check_names("weights", options)
    for name in ("return_residual", "return_max_logits"):
        if options.get(name):
            raise TypeError(f"weights takes no {name}: give it to attention")
    given: Options = {**options, "value_size": 0, "value_scale": None}
    call = parse(query, key, None, given)
    return _of(call, _parse_rows(rows, call.sizes.T))


def weights_before_dropout(call: Call) -> jax.Array:
    """All rows, as the frameworks' layers report them."""
    terms = dataclasses.replace(call.terms, dropout=None)
    return _of(dataclasses.replace(call, terms=terms), None)


def _parse_rows(rows: Any, T: int) -> Any:
    if rows is None:
        return None
    if isinstance(rows, slice):
        try:
            rows = range(T)[rows]
        except (TypeError, ValueError) as error:
            raise TypeError(f"a slice as rows needs static ints, got {rows}") from error
    if isinstance(rows, range | list | tuple) and not rows:
        return np.zeros(0, np.int32)
    rows = _checks.integers("rows", list(rows) if isinstance(rows, range) else rows, -T, T - 1)
    if np.ndim(rows) > 1:
        raise ValueError(f"rows must be an int or have one axis, got shape {np.shape(rows)}")
    return np.int32(rows) if isinstance(rows, int) else rows  # So that none recompiles.


def _of(call: Call, rows: Any) -> jax.Array:
    with unchecked():
        found = _run(call, rows)
    return checked(found, "jflash's weights")


@jax.jit
def _run(call: Call, rows: jax.Array | None) -> jax.Array:
    _, T, S, N, *_ = call.sizes
    rows = jnp.arange(T, dtype=jnp.int32) if rows is None else as_int32(rows).ravel()
    call, rows = vary_alike((call, jnp.where(rows < 0, rows + T, rows)))
    problem = as_problem(call)
    key = problem.kv.dequantised(problem.query.dtype).key
    problem = dataclasses.replace(problem, kv=KeyValues(key, None, value_size=0))
    arguments = problem, jnp.expand_dims(rows, range(len(problem.batch_shape)))
    shape = jax.ShapeDtypeStruct((N, rows.shape[0], S), accumulator_dtype(problem.query.dtype))
    select = Deferred(_on_any_device, refusal=call.symbolic_size)
    return call_kernel(_kernel, _kernel, select, arguments, (problem.axes(), "r"), "n r s", shape)


def _on_any_device(*_: object) -> None:
    return None


def _kernel(_: None, problem: Problem, rows: jax.Array) -> jax.Array:
    return on_xla.weights(problem, rows)
