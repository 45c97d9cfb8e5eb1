"""Stores a jaxpr as bytes.

Pickle alone cannot: equations hold tracebacks, and JAX tells primitives and types by identity.
"""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jflash._functions.interpreter import replay
from jflash._jax import internals


def dumps(jaxpr: internals.Jaxpr, name: str) -> tuple[str, bytes]:
    """JAX's version, and the jaxpr. `name` is that of the function that was traced."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(jaxpr)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(f"cannot pickle the traced function {name}: {error}") from error
    return jax.__version__, file.getvalue()


def loads(stored: tuple[str, bytes], name: str) -> internals.Jaxpr:
    version, data = stored
    if version == jax.__version__:
        return pickle.loads(data)
    try:  # Primitives change their parameters between releases.
        jaxpr = pickle.loads(data)
        types = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.invars)
        return jax.make_jaxpr(functools.partial(replay, jaxpr))(*types).jaxpr
    except Exception as error:
        raise pickle.UnpicklingError(
            f"the function {name} was traced by JAX {version}, and JAX {jax.__version__} cannot "
            f"run that trace: make its mask anew, or load it with JAX {version}"
        ) from error


def meaningful_parameters(equation: internals.JaxprEqn) -> dict[str, Any]:
    """Without the Python function that `lax.reduce` keeps, as a label, beside its trace."""
    is_labelled = equation.primitive is jax.lax.reduce_p
    return equation.params | {"computation": None} if is_labelled else equation.params


class _Pickler(pickle.Pickler):
    """Pickle's own memo keeps the identity of the variables."""

    def reducer_override(self, x: Any) -> Any:
        match x:
            case internals.Jaxpr() | internals.ClosedJaxpr():
                body: Any = getattr(x, "jaxpr", x)
                consts = x.consts if isinstance(x, internals.ClosedJaxpr) else None
                return _jaxpr, (body.constvars, body.invars, body.outvars, body.eqns, consts)
            case internals.JaxprEqn():
                _check_storable(x)
                return _equation, (x.primitive.name, x.invars, x.outvars, meaningful_parameters(x))
            case internals.Var():
                return type(x), (x.aval,)
            case internals.Literal():
                return internals.Literal, (x.val, x.aval)
            case internals.ShapedArray():
                return _type, (x.shape, x.dtype, x.weak_type, x.sharding)
            case np.ndarray() if type(x) is not np.ndarray:  # JAX's subclass loses its type.
                return np.asarray, (np.asarray(x),)
            case jax.sharding.Mesh() if not x.empty:  # A replay does not keep the trace's devices.
                return jax.sharding.AbstractMesh, (x.axis_sizes, x.axis_names, x.axis_types)
            case _ if x is _unspecified():
                return _unspecified, ()
        return NotImplemented


def _check_storable(equation: internals.JaxprEqn) -> None:
    name = equation.primitive.name
    if _primitives().get(name) is not equation.primitive:
        cause = "is not one of JAX's public primitives"
    elif equation.effects and not list(internals.jaxprs_in_params(equation.params)):
        cause = "has a side effect"
    else:
        return
    raise pickle.PicklingError(
        f"it uses {name}, which {cause}. Write it without that, or pickle the Python function "
        "and make the mask after loading"
    )


@functools.cache
def _primitives() -> dict[str, internals.Primitive]:
    return {x.name: x for x in internals.public_primitives()}


@functools.cache
def _unspecified() -> Any:
    """What `jax.jit` has in place of a sharding. It has no public name."""
    (call,) = jax.make_jaxpr(jax.jit(lambda x: x + x))(0).eqns
    return call.params["in_shardings"][0]


def _jaxpr(
    constants: Any, inputs: Any, outputs: Any, equations: Sequence[internals.JaxprEqn], consts: Any
) -> Any:
    debug_info = internals.DebugInfo("jflash", "unpickled", None, None)
    jaxpr = internals.Jaxpr(constants, inputs, outputs, equations, debug_info=debug_info)
    return jaxpr if consts is None else internals.ClosedJaxpr(jaxpr, consts)


def _equation(name: str, inputs: Any, outputs: Any, parameters: dict[str, Any]) -> Any:
    return internals.new_jaxpr_eqn(
        inputs, outputs, _primitives()[name], parameters, internals.no_effects
    )


def _type(shape: tuple[int, ...], dtype: DTypeLike, is_weak: bool, sharding: Any) -> Any:
    return internals.ShapedArray(shape, dtype, is_weak, sharding=sharding)
