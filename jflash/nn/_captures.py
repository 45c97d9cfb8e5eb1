"""Refuses a `score_mod` that an nnx layer keeps, if it closes over a parameter.

nnx's transformations copy the modules, but not a closure. That would go on reading the
original, which gets no gradient. Adopting the parameter would move it in the model's checkpoint.
"""

import gc
import weakref
from typing import Any

from flax import nnx

from jflash._term_arguments import parse_score_mod

#: By their ids, the arrays that belong to no parameter. Looking takes some milliseconds.
_constants: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check(score_mod: Any, dtype: Any) -> None:
    hoisted = parse_score_mod(score_mod, dtype)
    unknown = [x for x in (hoisted.captured if hoisted else ()) if id(x) not in _constants]
    # A trace shows the arrays that were read, but not through which object.
    if unknown and any(isinstance(x, nnx.Param) for x in gc.get_referrers(*unknown)):
        raise ValueError(
            "score_mod captures an nnx.Param, which would get no gradient, since nnx cannot see "
            "into a function that a layer keeps. Give score_mod in the call of jflash's layer, or "
            "give its constructor an nnx.Module that holds the parameter and has such a __call__"
        )
    _constants.update({id(x): x for x in unknown})
