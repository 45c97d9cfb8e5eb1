"""Functions of two positions, of the kinds that assemblers get wrong. Each runs on NumPy too."""

import functools
import operator
import random

import jax.numpy as jnp
import numpy as np

from jflash import masks

#: Of the queries and of the keys.
LENGTH = 256
PLACES = np.arange(LENGTH, dtype=np.int32)[:, None], np.arange(LENGTH, dtype=np.int32)[None]


def steps(i, j, *widths):
    """How far apart two positions are along each axis of a grid, from the last axis on."""
    found = []
    for width in widths:
        found.append(i % width - j % width)
        i, j = i // width, j // width
    return [*found, i - j]


def within(reach, distances):
    return functools.reduce(operator.and_, (x <= reach for x in distances))


def neighbours(xp, i, j, *widths, dtype=np.int32):
    return within(3, (abs(x.astype(dtype)) for x in steps(i, j, *widths)))


def chebyshev(xp, i, j):
    return functools.reduce(xp.maximum, map(abs, steps(i, j, 8, 4))) <= 2


def by_selection(xp, i, j):
    x, y = steps(i, j, 16)
    x = xp.where(x < 0, -x, x)
    return xp.where(x < y, y, x) < 3


def hidden_negation(xp, i, j):
    x, y = steps(i, j, 16)
    return xp.minimum(xp.minimum(y, ~x + 1), x + y) > -4


#: Each takes `numpy` or `jax.numpy`, i and j, and says whether query i sees key j.
NAMED = {
    "neighbours": lambda *x: neighbours(*x, 32),
    "neighbours in odd rows": lambda *x: neighbours(*x, 13),
    "neighbours in a volume": lambda *x: neighbours(*x, 8, 6),
    "neighbours in int8": lambda *x: neighbours(*x, 16, dtype=np.int8),
    "neighbours in int16": lambda *x: neighbours(*x, 16, dtype=np.int16),
    "neighbours in floats": lambda _, i, j: within(2.5, map(abs, steps(i, j, 16))),
    "chebyshev": chebyshev,
    "manhattan": lambda xp, i, j: sum(xp.maximum(abs(x), 2) for x in steps(i, j, 16)) <= 7,
    "by selection": by_selection,
    "hidden negation": hidden_negation,
}


def drawn(seed, dtypes=(*[np.int32] * 3, np.int16, np.int8)):
    """A random function like those of `NAMED`. Narrow integers may overflow in it."""

    def distances(xp, i, j):
        rng = random.Random(seed)
        dtype, widths = rng.choice(dtypes), rng.choice([[16], [32], [12], [7], [8, 4], [5, 6]])
        leaves = [x.astype(dtype) for x in (*steps(i, j, *widths), i % 9, j % 11)]

        def expression(depth):
            if not depth:
                return rng.choice(leaves)
            x, y = (functools.partial(expression, d) for d in (depth - 1, rng.randrange(depth)))
            c, extreme = rng.randint(1, 6), rng.choice([xp.maximum, xp.minimum])
            return rng.choice(
                [
                    lambda: abs(x()),
                    lambda: -x(),
                    lambda: extreme(x(), y()),
                    lambda: extreme(y(), -x()),
                    lambda: extreme(abs(x()), abs(y())),
                    lambda: extreme(extreme(y(), -y()), x()),
                    lambda: xp.clip(x(), -c, c + 2),
                    lambda: xp.where((a := x()) < (b := -y()), a, b),
                    lambda: x() + y(),
                    lambda: c - x() * rng.choice([1, 3, 37]),
                    lambda: rng.choice([operator.floordiv, operator.mod])(x(), c + 1),
                ]
            )()

        return [expression(rng.randint(1, 3)) for _ in range(rng.randint(2, 3))]

    reach = int(np.median(functools.reduce(np.maximum, distances(np, *PLACES))))
    return lambda xp, i, j: within(reach, distances(xp, i, j))


def dense(function):
    return np.broadcast_to(function(np, *PLACES), (LENGTH, LENGTH))


def as_mask(function):
    return masks.FromFunction(lambda b, n, i, j: function(jnp, i, j))


def as_score_mod(function):
    return lambda score, b, n, i, j: jnp.where(function(jnp, i, j), score, -jnp.inf)


def in_both_places(seed):
    """One part runs on each score, and one in a table. Kernels take no narrower integers."""
    function = drawn(seed, [np.int32])
    return lambda xp, i, j: function(xp, i, j) ^ NAMED["chebyshev"](xp, i, i * 7 % LENGTH)


def traced_options(x):
    """From [3, rows]. XLA fuses these negations with the schedule."""
    return {
        "query_offset": -x[0],
        "query_seq_lengths": abs(x[1]),
        "key_value_seq_lengths": abs(x[2]),
    }
