"""What the card does on its easiest work, measured in the same run as the cases beside it."""

import jax.numpy as jnp

from benchmarks.arrays import normal
from benchmarks.case import GIB, Call, Case, Contender, Pass
from benchmarks.peers import in_jax

_SIDE = 8192


def _product(which: Pass) -> Call:
    operands = (normal(seed, (_SIDE, _SIDE)) for seed in range(2))
    return in_jax.compiled(lambda a, b: [a @ b], *operands)


def _copy(which: Pass) -> Call:
    # `jnp.copy` would launch no kernel that the profiler times.
    return in_jax.compiled(lambda x: [jnp.negative(x)], normal(0, (2**8, 2**21), "float32"))


MATMUL = Case(
    "matmul",
    f"{_SIDE:,} x {_SIDE:,}",
    {"XLA": Contender(_product, "baseline")},
    reference=None,
    passes=("forward",),
    flop={"forward": 2 * _SIDE**3},
    group="card",
)

COPY = Case(
    "copy",
    "2 GiB",
    {"XLA": Contender(_copy, "baseline")},
    reference=None,
    passes=("forward",),
    bytes=4 * GIB,
    group="card",
    is_profiled=True,
    memory=4 * GIB,
)
