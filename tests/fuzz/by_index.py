"""Draws the masks and terms whose routes only large calls take, and gives small calls those too."""

import contextlib
import math
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jflash._backends import gathered
from jflash._schedule import boxes, negligible
from jflash._schedule.tile_lists import SortedTiles
from tests.fuzz import calls
from tests.fuzz.calls import pick, size
from tests.support import term_cases, with_reference
from tests.support.listed_cases import always_listing


def is_chosen(seed):
    return seed % 3 == 1


def _unless_too_long(candidates, rows, grid, usual=SortedTiles.if_few):
    """XLA's tiles span batch rows and heads. A forced list of so many would not fit into a GPU."""
    is_too_long = candidates.shared(grid).size > max(2**16, candidates.size)
    return None if is_too_long else usual(candidates, rows, grid)


@contextlib.contextmanager
def routes(seed):
    """For a chosen seed, lists, gathering, boxes and the skipping under a bias always pay."""
    with contextlib.ExitStack() as stack:
        if is_chosen(seed):
            stack.enter_context(always_listing())
            stack.enter_context(mock.patch.object(SortedTiles, "if_few", _unless_too_long))
            stack.enter_context(mock.patch.object(negligible, "_pays", return_value=True))
            stack.enter_context(mock.patch.object(boxes, "_row_major", return_value=math.inf))
            stack.callback(boxes.choose.cache_clear)
        if is_chosen(seed) and seed % 9 != 1:
            stack.enter_context(mock.patch.multiple(gathered, _ROWS_A_KEY=(0, 0), _KEYS_A_ROW=-1))
        yield


def selection(random, B, T, S, N, K, **_):
    height = pick(random, 1, 1, 1, 2, 16, 64, 128)
    width = pick(random, 1, 1, 3, 16, 24, 64, 64, 128, 200)
    blocks = -(-S // width)
    count = min(size(random, 1, 8 if B * N * T * S > 10**6 else 200), -(-blocks // 2))
    shape = pick(random, 1, B, B), pick(random, 1, K, K, N), -(-T // height), count
    indices = random.integers(-1, blocks + 1, shape, np.int32)
    indices[random.random(shape) < 0.02] = pick(random, -(2**31), 2**31 - 1, 2**26)
    return with_reference.selected(indices, (height, width))


def by_distance(random, B, N, **_):
    return pick(random, term_cases.t5(N), term_cases.by_distance(B, N))


def additive(random, dtype, B, T, S, N, **_):
    """Documents or padding on either side, whose queries may see nothing else."""
    dtype = pick(random, dtype, jnp.float32)
    hidden = pick(random, -np.inf, float(jnp.finfo(dtype).min), -1e4)
    rows = pick(random, 1, B), pick(random, 1, 1, N)
    lo, hi = np.sort(random.integers(0, S + 1, (2, rows[0], 1, 1, 1)), 0)
    seen = (pick(random, 0, lo) <= np.arange(S)) & (np.arange(S) < pick(random, S, hi))
    if random.random() < 0.6:
        length = size(random, 1, S)
        seen = seen & ((np.arange(T)[:, None] + S - T) // length == np.arange(S) // length)
    shown = with_reference.normal(*rows, *np.atleast_2d(seen).shape[-2:]) * pick(random, 0, 1)
    return np.where(seen, shown, hidden).astype(dtype)


def call(random, dtype, shape):
    """The shape and the options of a call of `attention`."""
    kind = pick(random, "selected", "selected", "selected", "grid", "distance", "additive")
    if kind == "grid":
        tokens = int(np.sqrt(shape["T"] * shape["S"])) // 12 * 12 or 6
        shape = shape | {"T": tokens, "S": tokens}
    options = calls.some(random, 0.2, calls.without_positions(random, shape["N"]))
    if random.random() < 0.6:
        options |= calls.masking(random, **shape)
    if random.random() < 0.2:
        options |= calls.terms(random, dtype, **shape)
    if kind == "distance":
        return shape, options | {"score_mod": by_distance(random, **shape)}
    if kind == "additive":
        return shape, options | {"bias": additive(random, dtype, **shape)}
    if kind == "grid":
        moving = {
            name: x for name, x in options.items() if name not in ("is_causal", "query_offset")
        }
        return shape, moving | {"mask": with_reference.random_neighborhood(random, tokens)}
    mask = selection(random, **shape)
    return shape, options | {"mask": mask & options["mask"] if "mask" in options else mask}
