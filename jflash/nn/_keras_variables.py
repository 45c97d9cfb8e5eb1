"""The `keras.Variable`s among a layer's options. Keras trains only those that a layer holds."""

import functools
import types
from typing import Any

import jax
import jax.numpy as jnp

from jflash._functions.reachable import reachable
from jflash.nn._keras_import import keras

#: Any other object may be a layer, which holds its own variables.
_SEARCHED = types.FunctionType, types.CellType, functools.partial, dict, list, tuple


def variables_in(option: Any) -> list[Any]:
    """The option itself, or those that it names if it is a function."""
    held = reachable(option, is_end=lambda x: not isinstance(x, _SEARCHED))
    return [x for x in held if isinstance(x, keras.Variable)]


def value_of(variable: Any) -> jax.Array:
    """In its own dtype. Keras casts a variable to the dtype of the layer that reads it."""
    reader = keras.layers.Lambda(
        lambda _: variable.value, autocast=False, dtype="float32", name="reader"
    )
    return reader(jnp.zeros(()))
