"""Trials of tangents and second derivatives, on the calls and in the programs of `trials`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from tests.fuzz import calls, distributions, trials
from tests.fuzz.calls import pick
from tests.support.derivatives import oracle, ways
from tests.support.embedded import attention, derivatives
from tests.support.oracle import draw as draw_inputs
from tests.support.oracle import learned


def is_chosen(seed):
    """No kernel differentiates wide heads, so their seeds are left to the other trials."""
    return seed % 7 == 6 and not calls.is_wide(seed)


class Trial(NamedTuple):
    """The `mode` of `call` is one of `derivatives.places`."""

    call: trials.Trial
    way: Callable
    along: tuple[str, ...]

    def __str__(self):
        return f"{self.way.__name__} along {', '.join(self.along)} in {self.call}"


def draw(seed):
    call, random = trials.draw(seed), np.random.default_rng([seed, 2])
    way = pick(random, *ways.FIRST_ORDER, *ways.WAYS.values())
    names = list(dict(*learned(call.options)))
    if random.random() < 0.85:  # Only those that the kernels take.
        taken = ["sinks"] if way in ways.SECOND_ORDER else ["sinks", "bias", "alibi_slopes"]
        names = [name for name in names if name in taken]
    names += [*oracle.TENSORS, *ways.COTANGENTS * (way in ways.SECOND_ORDER)]
    share = pick(random, 0.3, 0.7, 1)
    along = [name for name in names if random.random() < share] or [pick(random, *names)]
    program = pick(random, "layers", call.program, call.program)
    call = call._replace(program=program, mode=pick(random, *derivatives.places(way)))
    return Trial(call, way, tuple(along))


def _in_proportion(sample):
    """So that the logits' tangents are near 1, and the other tangents as large as their arrays."""
    query, key, value, d_out = (np.median(np.abs(np.float64(x))) or 1 for x in sample.inputs[:4])
    factors = {"query": 1 / key, "key": 1 / query, "value": value, "d_out": d_out, "d_lse": d_out}
    given = sample.tangents.items()
    return sample._replace(
        tangents={name: np.asarray(x * factors.get(name, 1)).astype(x.dtype) for name, x in given}
    )


def _iteration(trial, random, number):
    """The distribution's name, and the sample."""
    call, seed = trial.call, random.integers(2**32)
    options = attention.varied(call.options, number)
    kind = pick(random, *distributions.suited_to(options))
    inputs = kind(random, draw_inputs(call.dtype, **call.shape, seed=seed))
    sample = oracle.sample(trial.way, inputs, options, trial.along, seed=seed)
    means = {name: random.uniform(1, 8) for name in ("key", "value") if random.random() < 0.2}
    name = kind.__name__ + "".join(f", with a mean in the {x}'s tangent," for x in means)
    return name, _in_proportion(sample.with_means(**means)).with_padding(np.nan)


def check(trial):
    """As `trials.check`."""
    call, random, compiled = trial.call, np.random.default_rng([trial.call.seed, 1]), None
    implementation = trials.available(call.implementation)
    how = {"implementation": implementation, "precision": call.precision}
    for _ in range(trials.ROUNDS):
        each = [_iteration(trial, random, i) for i in range(call.iterations)]
        kinds, samples = zip(*each, strict=True)
        function, arguments = derivatives.prepare(samples, call.program, call.mode, **how)
        compiled = compiled or function
        for i, found in enumerate(derivatives.run(compiled, arguments)):
            try:
                rounds_ds = jax.default_backend() == "gpu"
                oracle.assert_accurate(found, samples[i], call.precision, rounds_ds)
            except AssertionError as error:
                error.add_note(f"In iteration {i}, on {kinds[i]} inputs.")
                raise
    return implementation or "default"
