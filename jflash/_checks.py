"""Checks of single arguments. Each error names the argument."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash._functions.closures import Hoisted, hoist
from jflash._jax import internals
from jflash._jax.concrete import is_concrete
from jflash._jax.numbers import INT32_MAX, Numeric, is_symbolic
from jflash._static import StaticFloat, StaticInt

ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class NnxVariable(Protocol):
    def get_value(self) -> Any: ...


#: What `explain` and the nnx layer take in place of an array.
StandIn: TypeAlias = jax.ShapeDtypeStruct | NnxVariable
#: An int, an array of them, or lists of them.
Integers: TypeAlias = ArrayLike | StandIn | Sequence[Any]
Flag: TypeAlias = bool | np.bool_
Real: TypeAlias = float | np.floating
#: A height and a width, or one int for both.
Pair: TypeAlias = int | np.integer | Sequence[int | np.integer]


def is_unchecked(x: object) -> bool:
    """Whether it is an array whose values no check could read."""
    return isinstance(x, jax.Array) and not is_concrete(x)


def flag(name: str, value: object) -> bool:
    check_static(name, value)
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def static_int(name: str, value: object, least: int, most: int = INT32_MAX) -> StaticInt:
    check_static(name, value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return integers(name, int(value), least, most)


def static_float(name: str, value: object) -> StaticFloat:
    check_static(name, value)
    if isinstance(value, jax.Array | np.ndarray) and not value.shape:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a float, got {brief(value)}")
    return StaticFloat(value)


def factor(name: str, x: Any, dtype: Any) -> Numeric:
    """A real scalar that multiplies sums of this dtype. It is static unless it is a JAX array."""
    is_real_array = isinstance(x, (*ARRAY_TYPES, np.generic)) and (
        jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)
    )
    if isinstance(x, bool) or not (is_real_array or isinstance(x, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {x!r}")
    if np.shape(x):
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(x)}")
    wide = np.dtype("float64" if jax.dtypes.canonicalize_dtype(dtype) == "float64" else "float32")
    if is_concrete(x) and not abs(float(x)) <= float(np.finfo(wide).max):
        raise ValueError(f"{name} must be finite in {wide}, got {x}")
    return x if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else StaticFloat(x)


def pair(name: str, size: object) -> tuple[StaticInt, StaticInt]:
    """A height and a width, which one int may stand for."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be an int or a pair, got {size!r}")
    return static_int(name, sides[0], 1), static_int(name, sides[1], 1)


def check_static(name: str, value: object) -> None:
    if isinstance(value, internals.Tracer):
        raise TypeError(f"{name} must be static under jax.jit: name it in static_argnames")


def check_array(name: str, x: object) -> None:
    if not isinstance(x, ARRAY_TYPES):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(x).__name__}")


def check_float_array(name: str, x: Any) -> None:
    check_array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")


def array_of(name: str, x: object, what: str, *dtypes: Any) -> Any:
    """`x`, or the array that it lists, if its dtype is one of `dtypes`. `what` describes those."""
    if isinstance(x, list | tuple):
        leaves = jax.tree.leaves(x)
        try:
            x = (np if all(map(is_concrete, leaves)) else jnp).asarray(x, None if leaves else int)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a regular array, got {x!r}") from error
    elif isinstance(x, np.generic):
        x = np.asarray(x)
    if not isinstance(x, ARRAY_TYPES):
        raise TypeError(f"{name} must be {what}, got {x!r}")
    if not any(jnp.issubdtype(x.dtype, dtype) for dtype in dtypes):
        raise TypeError(f"{name} must be {what}, got {x.dtype}")
    return x


def integers(name: str, x: Any, least: int, most: int) -> Numeric:
    """A static int, or an integer array. Its values are checked if they are known."""
    x = jnp.asarray(x) if is_symbolic(x) else x
    most = INT32_MAX if is_symbolic(most) else most
    is_int = isinstance(x, int) and not isinstance(x, bool)
    if not is_int:
        x = array_of(name, x, "an int or an integer array", jnp.integer)
    if is_concrete(x):
        values = np.asarray(x)
        outside = values[(values < least) | (values > most)]
        if outside.size:
            raise ValueError(f"{name} must lie between {least} and {most}, got {outside[0]}")
    return StaticInt(x) if is_int else x


def reach(name: str, x: object) -> Numeric | None:
    """One side of a window. None is unbounded."""
    if x is None or (isinstance(x, int) and x > INT32_MAX):
        return None
    if isinstance(x, int) and x < 0:
        raise ValueError(f"{name} cannot be negative (None is no limit), got {x}")
    return integers(name, x, 0, INT32_MAX)


def check_not_additive(name: str, layout: Any) -> None:
    """A layout of 0 and -10,000 would show just the blocks that it is meant to hide."""
    is_signed = jnp.issubdtype(layout.dtype, jnp.signedinteger)
    if is_signed and is_concrete(layout) and (least := np.asarray(layout).min(initial=0)) < 0:
        raise ValueError(
            f"{name} shows a block wherever it is not 0, but it holds {least}. Give booleans, "
            "such as layout == 0 for an additive mask"
        )


def segment_ids(name: str, x: object) -> Any:
    x = array_of(name, x, "an integer array", jnp.integer)
    if not x.ndim:
        raise ValueError(f"{name} must have an id for each token, got a scalar")
    kept = jnp.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
    # JAX would drop the upper bits, which could make two ids equal.
    return x if kept.dtype == x.dtype else integers(name, x, kept.min, kept.max)


def function(name: str, fn: Any, wanted: str, takes: list[Any], returns: Any) -> Hoisted:
    """Traces a function on scalars of the dtypes `takes`. `wanted` describes it."""
    wanted = f"{name} must be {wanted}"
    examples = [jax.ShapeDtypeStruct((), x) for x in takes]
    try:
        hoisted, result = hoist(fn, *examples, keeps_rules=returns is jnp.floating)
    except jax.errors.JAXTypeError as error:
        advice = "Index JAX arrays, not NumPy's, and write &, | and jnp.where, not and, or and if"
        raise TypeError(f"{wanted}. {advice}.") from error
    except (TypeError, IndexError) as error:
        raise TypeError(f"{wanted}, but calling it failed: {error}") from error
    is_scalar = isinstance(result, jax.ShapeDtypeStruct) and not result.shape
    if not is_scalar or not jnp.issubdtype(result.dtype, returns):
        raise TypeError(f"{wanted}, but it returns {brief(result)}")
    return hoisted


def symbolic_size(axes: int, **arrays: Any) -> str | None:
    """Why kernels cannot take these arrays, which have this many axes after the batch, or None."""
    for name, x in arrays.items():
        if is_symbolic(*np.shape(x)[-axes:]):
            return (
                f"{name} has the shape {x.shape}, but only its batch axes can be symbolic outside "
                f"jax.eval_shape: give its last {axes} axes fixed sizes"
            )
    return None


def brief(x: Any) -> str:
    is_array = isinstance(x, ARRAY_TYPES)
    return f"{x.dtype}[{','.join(map(str, x.shape))}]" if is_array else repr(x)


def check_broadcasts(
    name: str, shape: tuple[int, ...], batch: tuple[int, ...], rest: tuple[int, ...]
) -> None:
    target = (batch or (1,)) + rest  # jax.nn takes a batch axis of 1 for unbatched input.
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} must broadcast to {batch + rest}, got shape {shape}")


def check_per_row(name: str, x: Any, batch: tuple[int, ...] | None) -> None:
    """`x` must be a scalar, or have one value per batch row unless `batch` is None."""
    # jax.nn takes [1] for unbatched input.
    if np.shape(x) not in ([()] if batch is None else [(), batch or (1,)]):
        wanted = "a scalar" if batch is None else f"a scalar or of the batch's shape, {batch}"
        raise ValueError(f"{name} must be {wanted}, got shape {np.shape(x)}")
