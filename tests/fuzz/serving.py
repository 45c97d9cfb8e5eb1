"""Trials of what serving needs: pages, 8 bits, latents, trees of drafts and batch invariance."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from tests.fuzz import by_index, calls, distributions, trials
from tests.fuzz.calls import pick, size
from tests.support import paged_cases, sequences, term_cases, with_reference
from tests.support.embedded import programs

#: The ranges of the sequences, of their most queries and of their most keys. None is decoding.
FAMILIES = [
    ((1, 8), None, (1, 20_000)),
    ((8, 300), None, (1, 1500)),
    ((1, 12), (1, 20), (1, 9000)),
    ((1, 8), (20, 700), (20, 3000)),
    ((10, 100), (1, 150), (1, 500)),
]
PAGE_SIZES = 1, 2, 3, 8, 16, 16, 16, 24, 32, 48, 64, 64, 100, 128, 256, 1000


class Trial(NamedTuple):
    """`shape` holds arguments of `sequences.draw`. The rest is as in `trials.Trial`."""

    seed: int
    implementation: str | None
    dtype: Any
    precision: str | None
    shape: dict
    options: dict
    call: str
    program: str
    iterations: int

    def __str__(self):
        given = {"implementation": self.implementation, "precision": self.precision}
        call = trials.described(given | self.shape | self.options)
        return f"{self.program} of {self.iterations}, {self.call}, {self.dtype.dtype}: {call}"


def _shape(random, wide):
    count, most_queries, most_keys = pick(random, *FAMILIES)
    B, S, H = size(random, *count), size(random, *most_keys), pick(random, *calls.HEAD_SIZES)
    T = size(random, *most_queries) if most_queries else 1
    Hv = pick(random, H, H, H, pick(random, *calls.HEAD_SIZES))
    K, group = pick(random, 1, 1, 2, 3, 4, 8), pick(random, 1, 1, 2, 3, 4, 4, 7, 8, 16, 40)
    if wide:
        H, Hv = pick(random, *calls.WIDE_HEADS)
        K, group = pick(random, (K, group), (1, 16), (1, 64), (1, 128))
    B, K, group = calls.within_budget(random, B, K, group, T, S, max(H, Hv))

    def lengths(most):
        others = (pick(random, 0, 1, most, *[size(random, 1, most)] * 3) for _ in range(B - 1))
        return random.permutation([most, *others])

    shape = {"keys": lengths(S), "N": K * group, "K": K, "H": H, "Hv": Hv}
    if most_queries:
        shape |= {"queries": lengths(T), "padding": pick(random, 0, 1, size(random, 1, 300))}
        if random.random() < 0.8:  # Otherwise the first queries of some may see no key.
            shape["keys"] = np.maximum(shape["keys"], shape["queries"])
    shape |= {"page": pick(random, *PAGE_SIZES), "spare_columns": pick(random, 0, 0, 1, 50)}
    return shape


def _storage(random, implementation):
    """Scales by sequence would not let sequences share pages."""
    if random.random() < 0.6:
        return {"shared": pick(random, 0, size(random, 1, 500))}
    kinds = paged_cases.E4M3, paged_cases.E4M3, paged_cases.E5M2, paged_cases.INT8
    key = pick(random, *kinds)
    stored = pick(random, (key, key), (key, key), (key, pick(random, None, *kinds)), (None, key))
    if implementation == "hopper":  # It takes 8 bits only for both.
        stored = tuple(x or key for x in stored)
    scales = [x and pick(random, None, 0.05, "", "", "k", "bk", "bs", "bsk") for x in stored]
    return {"stored": stored, "scales": tuple(scales)}


def _options(random, keys, N, queries=(1,), **_):
    B, T, S = len(keys), int(max(queries)), int(max(keys))
    height, width = (pick(random, 1, 16, 48, 128) for _ in range(2))
    layout = pick(random, 1, N), -(-T // height), -(-S // width)
    masks = [
        lambda: with_reference.tree(with_reference.random_parents(*pick(random, [], [B]), T)),
        lambda: with_reference.window(size(random, 1, S), 0) | with_reference.prefix(4),
        lambda: with_reference.blocks(random.random(layout) < 0.5, (height, width)),
        lambda: calls.neighbourhood(random),
    ]
    masking = [
        lambda: {"is_causal": False},
        lambda: {"local_window_size": calls.window(random, S)},
        lambda: {"mask": pick(random, masks[0], *masks)()},
        lambda: {"query_offset": int(random.integers(-S, S + 1))},
        lambda: {"batch_invariant": True},
    ]
    options = calls.some(random, 0.25, masking)
    if "mask" in options:  # The reference finds a tree's first draft by the queries' positions.
        options.pop("query_offset", None)
    terms = [
        *calls.without_positions(random, N),
        lambda: {"alibi_slopes": term_cases.slopes(N)},
        lambda: {"score_mod": pick(random, term_cases.alibi(N), term_cases.vectors(B, N, T, S))},
        lambda: term_cases.dropout(0.1),
    ]
    return options | calls.some(random, pick(random, 0, 0, 0.15, 0.4), terms)


def draw(seed):
    """The same on every machine."""
    random = np.random.default_rng(seed)
    back_end = trials.back_end(random)
    wide = calls.is_wide(seed)
    shape = _shape(random, wide) | _storage(random, back_end[0])
    if shape["Hv"] <= shape["H"] and random.random() < (0.7 if wide else 0.15):
        shape["latent"] = True
    options = _options(random, **shape)
    if by_index.is_chosen(seed):
        sizes = {
            "B": len(shape["keys"]),
            "T": max(shape.get("queries", [1])),
            "S": max(shape["keys"]),
        }
        if random.random() < 0.75:
            options["mask"] = by_index.selection(random, **sizes | shape)
        else:
            options["score_mod"] = by_index.by_distance(random, **sizes | shape)
    call = pick(random, *sequences.CALLS, *["paged_attention"] * 3)
    program = pick(random, *(x for x in programs.PROGRAMS if "remat" not in x))
    return Trial(seed, *back_end, shape, options, call, program, pick(random, 1, 2, 2, 3))


def _iteration(trial, random, number):
    """The distribution's name, and the sequences, which trade their lengths in each iteration."""
    kind = pick(random, *distributions.suited_to(trial.options))
    rolled = {x: np.roll(trial.shape[x], number) for x in ("queries", "keys") if x in trial.shape}
    data = {"change": functools.partial(kind, random), "seed": random.integers(2**32)}
    return kind.__name__, sequences.draw(trial.dtype, trial.options, **trial.shape | rolled | data)


def _stacked(*arrays):
    """Pools may differ in size. A pool's last page is in no use."""
    if len(set(map(np.shape, arrays))) > 1:
        most = max(map(len, arrays))
        arrays = [x[np.arange(most).clip(max=len(x) - 1)] for x in arrays]
    return np.stack(arrays)


def _assert_invariant(drawn, results, random, implementation, precision):
    """Another call, with other pages and some neighbours' keys gone, must give the same bits."""
    stays = random.random(len(drawn.keys)) < 0.6
    other = drawn.replace(keys=drawn.keys * stays, page=pick(random, *PAGE_SIZES), padding=7)
    arguments = other.arguments(pick(random, *sequences.CALLS))
    again = other.run(arguments, implementation, precision=precision)
    sequences.assert_same_bits(*([x[stays] for x in each] for each in (again, results)))


def check(trial):
    """Holds every iteration to the accuracy guarantee. Returns the back end that was named."""
    implementation = trials.available(trial.implementation)
    random = np.random.default_rng([trial.seed, 1])
    kinds, each = zip(*(_iteration(trial, random, i) for i in range(trial.iterations)), strict=True)
    arguments = [x.arguments(trial.call) for x in each]
    attend = each[0].function(trial.call, implementation, precision=trial.precision)
    program = programs.embed(lambda arrays, *_: attend(arrays), trial.program, "inference")
    arrays = jax.tree.map(_stacked, *(x.arrays for x in arguments))
    for i, results in enumerate(programs.run(program, (arrays, (), (), ()))):
        try:
            results = [arguments[i].rows(x) for x in results]
            each[i].assert_accurate(results, precision=trial.precision)
            if "batch_invariant" in trial.options and not i:
                _assert_invariant(each[i], results, random, implementation, trial.precision)
        except AssertionError as error:
            error.add_note(f"In iteration {i}, on {kinds[i]} inputs.")
            raise
    return implementation or "default"
