"""A trial is one compiled program, drawn from a seed and run on several kinds of input."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.fuzz import by_index, calls, distributions
from tests.fuzz.calls import pick
from tests.support import machine, oracle, varlen
from tests.support.embedded import attention, programs

#: Compiling takes longer than checking, so a program runs on this many sets of inputs.
ROUNDS = 2


class Trial(NamedTuple):
    """`implementation` is a wish: where that back end cannot run, the default one serves."""

    seed: int
    implementation: str | None
    dtype: Any
    precision: str | None
    shape: dict
    options: dict
    program: str
    mode: str
    iterations: int

    @property
    def is_varlen(self):
        return "cu_seqlens_q" in self.options

    def __str__(self):
        given = {"implementation": self.implementation, "precision": self.precision}
        call = described(given | self.shape | self.options)
        return f"{self.program} of {self.iterations}, {self.mode}, {self.dtype.dtype}: {call}"


def described(arguments):
    def brief(x):
        if isinstance(x, np.ndarray):
            return f"{x.dtype}{list(x.shape)}" if x.size > 8 else str(x.tolist())
        if hasattr(x, "places"):
            return f"of {list(x.places)}"
        if isinstance(x, tuple):
            return f"({', '.join(map(brief, x))})"
        return x.__name__ if isinstance(x, type) else str(x)

    return ", ".join(f"{name}={brief(x)}" for name, x in arguments.items() if x is not None)


def back_end(random):
    """An implementation, with a dtype and a precision that it takes."""
    implementation = pick(random, *["hopper"] * 5, "triton", "triton", "xla", None)
    dtype = pick(random, jnp.bfloat16, jnp.float16, jnp.float32)
    if implementation == "hopper":
        dtype = pick(random, jnp.bfloat16, jnp.float16)
    precision = pick(random, "default", "highest") if dtype == jnp.float32 else None
    return implementation, dtype, precision


def draw(seed):
    """The same on every machine."""
    random = np.random.default_rng(seed)
    implementation, dtype, precision = back_end(random)
    shape = calls.shape(random, calls.is_wide(seed))
    if random.random() < 0.15:
        shape, options = shape | {"B": 1}, calls.packing(random, **shape)
        if by_index.is_chosen(seed):
            sequences = {"B": len(options["cu_seqlens_q"]) - 1}
            options["mask"] = by_index.selection(random, **shape | sequences)
    elif by_index.is_chosen(seed):
        shape, options = by_index.call(random, dtype, shape)
    else:
        options = calls.masking(random, **shape) | calls.terms(random, dtype, **shape)
    program, mode = pick(random, *programs.SURROUNDINGS, *(("vmap", x) for x in programs.MODES))
    iterations = pick(random, 1, 2, 2, 3)  # XLA removes a loop of one, which leaves a plain call.
    return Trial(seed, implementation, dtype, precision, shape, options, program, mode, iterations)


def _for_the_oracle(trial, options):
    return varlen.as_a_mask(trial.shape, options) if trial.is_varlen else options


def _iteration(trial, random, number):
    """The distribution's name, and the inputs, with NaN in all tokens that take no part."""
    options = attention.varied(trial.options, number)
    kind = pick(random, *distributions.suited_to(options))
    inputs = kind(random, oracle.draw(trial.dtype, **trial.shape, seed=random.integers(2**32)))
    inputs = oracle.with_padding(inputs, np.nan, **_for_the_oracle(trial, options))
    return kind.__name__, attention.Iteration(inputs, options)


def available(implementation):
    return None if implementation is None or machine.lacks(implementation) else implementation


def prepare(trial, each, implementation):
    attend = varlen.attend if trial.is_varlen else oracle.attend
    how = {"implementation": implementation, "precision": trial.precision}
    return attention.prepare(each, trial.program, trial.mode, attend, **how)


def rounds(trial):
    """For each, the names of the iterations' distributions, and the iterations."""
    random = np.random.default_rng([trial.seed, 1])
    for _ in range(ROUNDS):
        yield zip(*(_iteration(trial, random, i) for i in range(trial.iterations)), strict=True)


def check(trial):
    """Holds every iteration to the accuracy guarantee. Returns the back end that was named."""
    implementation, compiled = available(trial.implementation), None
    how = {"precision": trial.precision, "rounds_ds": jax.default_backend() == "gpu"}
    for kinds, each in rounds(trial):
        function, arguments = prepare(trial, each, implementation)
        compiled = compiled or function
        for i, results in enumerate(programs.run(compiled, arguments)):
            inputs, options = each[i].inputs, _for_the_oracle(trial, each[i].options)
            try:
                oracle.assert_accurate(results, inputs, **how, **options)
            except AssertionError as error:
                error.add_note(f"In iteration {i}, on {kinds[i]} inputs.")
                raise
    return implementation or "default"
