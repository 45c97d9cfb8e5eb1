"""The `keras.Variable`s among a layer's options. Keras trains only those that a layer holds."""

import contextlib
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from jflash.nn._keras_import import keras


def variables_in(option: Any) -> list[Any]:
    """The option itself, or those that it names if it is a function."""
    if isinstance(option, functools.partial):
        return variables_in(option.func) + _among([option.args, option.keywords])
    if not inspect.isfunction(option):
        return _among(option)
    named = [option.__defaults__, *map(option.__globals__.get, option.__code__.co_names)]
    for cell in option.__closure__ or ():
        with contextlib.suppress(ValueError):  # The name has no value yet.
            named.append(cell.cell_contents)
    return _among(named)


def _among(nest: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(nest) if isinstance(x, keras.Variable)]


def value_of(variable: Any) -> jax.Array:
    """In its own dtype. Keras casts a variable to the dtype of the layer that reads it."""
    reader = keras.layers.Lambda(
        lambda _: variable.value, autocast=False, dtype="float32", name="reader"
    )
    return reader(jnp.zeros(()))
