"""Masks for `jflash.attention`. Join them with `&` and `|`, with each other or with boolean arrays.

`~mask` shows what a mask hides, and `mask.to_dense(T, S)` gives its booleans.

Examples:
  >>> from jflash import masks
  >>> masks.Causal() & (masks.Window(128, None) | masks.Prefix(4))
  Causal() & (Window(left=128, right=None) | Prefix(length=4))
"""

from jflash._api.plot import plot
from jflash._masks import (
    Blocks,
    Causal,
    FromFunction,
    Neighborhood,
    Prefix,
    Segments,
    Selected,
    Tree,
    Window,
)

__all__ = [
    "Blocks",
    "Causal",
    "FromFunction",
    "Neighborhood",
    "Prefix",
    "Segments",
    "Selected",
    "Tree",
    "Window",
    "plot",
]
