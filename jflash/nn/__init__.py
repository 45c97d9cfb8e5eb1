"""Attention layers for Flax (`linen` and `nnx`), Haiku, Equinox and Keras.

Each module loads its framework when it is first used.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from jflash.nn import equinox, haiku, keras, linen, nnx

__all__ = ["equinox", "haiku", "keras", "linen", "nnx"]


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
