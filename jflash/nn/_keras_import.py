"""Imports Keras, and sees that it runs on JAX."""

from jflash.nn import _options

_ADVICE = (
    "jflash's layer needs Keras on JAX, but Keras's back end is {}. "
    "Set the environment variable KERAS_BACKEND=jax before Keras is first imported"
)

try:
    with _options.needing("keras", "keras"):
        import keras
except ModuleNotFoundError as error:
    # Keras imports its back end at once, and its default is TensorFlow.
    if (missing := str(error.name).partition(".")[0]) in ("tensorflow", "torch"):
        raise ImportError(_ADVICE.format(missing)) from error
    raise

if keras.config.backend() != "jax":
    raise ImportError(_ADVICE.format(keras.config.backend()))

__all__ = ["keras"]
