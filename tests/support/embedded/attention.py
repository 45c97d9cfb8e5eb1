"""Puts a case of attention inside a program, with other data in each iteration."""

from typing import NamedTuple

import jax
import numpy as np

from tests.support import oracle
from tests.support.embedded.programs import embed, stack

_PER_ROW = "query_offset", "query_seq_lengths", "key_value_seq_lengths"


class Iteration(NamedTuple):
    inputs: oracle.Inputs
    options: dict


def varied(options, i):
    """Iteration i's options: the batch rows trade their lengths, and the terms shrink."""

    def shrunk(x):
        return (x.astype(np.float32) * (1 - i / 8)).astype(x.dtype)

    changed = {x: np.roll(options[x], i) for x in _PER_ROW if np.ndim(options.get(x))}
    changed |= {x: shrunk(options[x]) for x in ("bias", "alibi_slopes", "sinks") if x in options}
    if paired := options.get("score_mod"):
        changed["score_mod"] = paired._replace(arrays=jax.tree.map(shrunk, paired.arrays))
    return options | changed


def iterations(dtype, shape, options, count=3):
    """With NaN in all padding."""
    each = ((oracle.draw(dtype, **shape, seed=i), varied(options, i)) for i in range(count))
    return [Iteration(oracle.with_padding(x, np.nan, **own), own) for x, own in each]


def prepare(each, program, mode, attend=oracle.attend, **more):
    """The jitted program and its arguments. As in `oracle.run`, all array options are traced."""
    options = each[0].options | more
    shared = {"mask": options["mask"].mask} if "mask" in options else {}
    arrays = [x for x in options if isinstance(options[x], np.ndarray) or x == "segment_ids"]

    def call(primals, fixed, shared):
        return tuple(attend(*primals, **(options | fixed | shared)))

    arguments = stack(
        ((*inputs[:3], *oracle.learned(own)), inputs[3:], {name: own[name] for name in arrays})
        for inputs, own in each
    )
    return embed(call, program, mode), (*arguments, shared)
