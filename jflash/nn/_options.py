"""`attention`'s options, as layers take them: some when they are made, and more in each call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks
from jflash._api.names import NO_NAMES, advice
from jflash._api.options import NAMES as EVERY_NAME
from jflash._jax.concrete import on_host
from jflash._masks import Intersection, Mask, as_mask
from jflash._problem.spoiling import with_nan

#: Options on their way through a layer, which adds some of its own and takes them out again.
Keywords = dict[str, Any]

#: Flax's layers have arguments of their own for these.
FLAX_HAS = ("dropout_rate", "dropout_key", "precision")
#: A layer returns only its output, and makes its own keys and values.
_NOT_TAKEN = ("return_residual", "return_max_logits", "key_scale", "value_scale", "value_size")
#: All other options that a layer can take.
NAMES = tuple(name for name in EVERY_NAME if name not in _NOT_TAKEN + FLAX_HAS)
#: Among the options: for each batch row, whether a traced mask of numbers has a negative one.
IS_ADDITIVE = "is_additive"


def given(
    options: Mapping[str, Any], also: tuple[str, ...] = (), renamed: Mapping[str, str] = NO_NAMES
) -> Keywords:
    """Those that are not None. A mask of numbers becomes booleans, as in Flax and Haiku.

    The layer takes `NAMES` and `also`. `renamed` is for the `advice` on any other name.
    """
    if unknown := [name for name in options if name not in NAMES + also]:
        known = sorted(NAMES + also)
        raise TypeError(
            f"unexpected argument {unknown[0]}.{advice(unknown[0], known, renamed)} jflash's "
            f"options here are {', '.join(renamed.get(name, name) for name in known)}"
        )
    found = {name: x for name, x in options.items() if x is not None}
    mask = found.get("mask")
    if isinstance(mask, jax.Array | np.ndarray) and jnp.issubdtype(mask.dtype, jnp.number):
        found |= _from_numbers(mask)
    return found


def _from_numbers(mask: Any) -> Keywords:
    """As booleans, a mask of 0 and -1e9 would show just the keys that it is meant to hide."""
    if not _checks.is_concrete(mask):
        is_additive = (mask < 0).any(tuple(range(mask.ndim))[-3:])
        return {"mask": mask.astype(bool), IS_ADDITIVE: is_additive}
    if (least := on_host(lambda x: x.min(initial=0, where=x < 0), mask)) < 0:
        raise ValueError(
            f"mask shows a key wherever it is not 0, but it holds {least}. Give an additive mask "
            "as bias, or give mask == 0 as the mask"
        )
    return {"mask": mask.astype(bool)}


def unless_additive(out: jax.Array, is_additive: jax.Array | None) -> jax.Array:
    """A layer's output, with NaN in the batch rows whose mask was additive."""
    if is_additive is None:
        return out
    shape = (1,) * out.ndim + is_additive.shape + (1, 1)
    return with_nan(out, is_additive.reshape(shape[-out.ndim :]))


def peeled(function: Callable[..., Any], also: tuple[str, ...] = ()) -> tuple[Any, Keywords]:
    """A function without the options that `functools.partial` bound to it, and those options."""
    if not isinstance(function, functools.partial):
        return function, {}
    own = {name: x for name, x in function.keywords.items() if name in NAMES + also}
    rest = {name: x for name, x in function.keywords.items() if name not in own}
    if rest or function.args:
        return functools.partial(function.func, *function.args, **rest), given(own, also)
    return function.func, given(own, also)


def joined(*groups: Keywords) -> Keywords:
    """Masks join by "and". Any other later option replaces an earlier one."""
    every = functools.reduce(operator.or_, groups)
    if flags := [each[IS_ADDITIVE] for each in groups if IS_ADDITIVE in each]:
        every = every | {IS_ADDITIVE: functools.reduce(operator.or_, jnp.broadcast_arrays(*flags))}
    if len(masks := [each["mask"] for each in groups if "mask" in each]) > 1:
        return every | {"mask": Intersection.of(*(as_mask("mask", x) for x in masks))}
    return every


def is_array_mask(options: Keywords) -> bool:
    return "mask" in options and not isinstance(options["mask"], Mask)


def positions(input_positions: Any) -> Keywords:
    """Unless the layer's `rotary` takes them, they pass on to an `attention_fn` of the user's."""
    return {} if input_positions is None else {"input_positions": input_positions}


def key_value_heads(num_heads: int, num_kv_heads: Any) -> int:
    if num_kv_heads is None:
        return num_heads
    if num_heads % _checks.static_int("num_kv_heads", num_kv_heads, 1):
        raise ValueError(f"num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}")
    return int(num_kv_heads)


def in_one_dtype(*arrays: Any, dtype: Any = None) -> list[Any]:
    """`dtype`, or else the floating-point dtype that they promote to."""
    dtype = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(x, dtype) for x in arrays]


@contextlib.contextmanager
def needing(package: str, extra: str) -> Iterator[None]:
    """Around the import of a framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        advice = f"pip install {package}, or install jflash with its extra [{extra}]"
        raise ModuleNotFoundError(f"this layer needs {package}: {advice}", name=extra) from error
