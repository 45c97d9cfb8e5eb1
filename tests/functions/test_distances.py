"""Whatever a `score_mod` makes of i - j is a table. tests/support/term_cases.py has more cases."""

import contextlib
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash._backends.gpu import score_mod as splitter
from jflash._functions import distances
from jflash._functions.closures import hoist
from jflash._functions.interpreter import replay
from jflash._schedule import diagonals
from tests.support import diagonal_cases
from tests.support.oracle import assert_close, check, draw
from tests.support.term_cases import t5
from tests.support.with_reference import closure, modifier, normal, runs

TABLE = np.arange(64, dtype=np.float32)


def program_of(index):
    """That of a `score_mod` that looks an integer of (b, n, i, j) up in a table."""

    def score_mod(score, *at):
        return score + jnp.asarray(TABLE)[index(*at).astype(jnp.int32) % len(TABLE)]

    return hoist(score_mod, np.float32(0), *[np.int32(0)] * 4, keeps_rules=True)[0].program


def unsigned(x):
    return x.astype(jnp.uint32)


@pytest.mark.parametrize(
    ("index", "is_tabled"),
    [
        (lambda b, n, i, j: j - i + 3, True),
        (lambda b, n, i, j: (i + b * n) - j, True),
        (lambda b, n, i, j: -j + i, True),
        (lambda b, n, i, j: i >= j + n, True),
        (lambda b, n, i, j: jnp.maximum(i, j) - jnp.minimum(i, j), True),
        (lambda b, n, i, j: jnp.where(i > j, i, j) - j, True),
        (lambda b, n, i, j: 3 * i - j - j * 2, True),
        (lambda b, n, i, j: unsigned(i) - unsigned(j), True),
        (lambda b, n, i, j: jnp.searchsorted(jnp.arange(0, 40, 3), i - j), True),
        (lambda b, n, i, j: i + j, False),
        (lambda b, n, i, j: 2 * i - j, False),
        (lambda b, n, i, j: i * n - j, False),
        (lambda b, n, i, j: i // 4 - j // 4, False),
        (lambda b, n, i, j: jnp.maximum(i, 5) - j, False),
        (lambda b, n, i, j: unsigned(i) < unsigned(j), False),
        (lambda b, n, i, j: i.astype(jnp.int8) < j.astype(jnp.int8), False),
        (lambda b, n, i, j: i * 1000003 < j * 1000003, False),
    ],
)
def test_which_indices_go_by_distance(index, is_tabled):
    assert len(distances.worth_a_table(program_of(index).jaxpr)) == is_tabled


def test_alibi_stays_on_the_scores():
    def score_mod(score, b, n, i, j):
        return score - jnp.asarray(TABLE)[n] * abs(i - j)

    program = hoist(score_mod, np.float32(0), *[np.int32(0)] * 4)[0].program
    assert splitter.DIAGONAL not in {x.kind for x in splitter.split(program).tables}


def random_index(seed, xp, b, n, i, j):
    rng = random.Random(seed)

    def expression(depth):
        if not depth:
            return rng.choice([i, j, i, j, i + n, j - b, i - j])
        x, y, z = (functools.partial(expression, rng.randrange(depth)) for _ in range(3))
        return rng.choice(
            [
                lambda: x() - y(),
                lambda: x() + y(),
                lambda: -x(),
                lambda: x() * rng.choice([-1, 2]),
                lambda: x() // 3,
                lambda: abs(x()),
                lambda: rng.choice([xp.maximum, xp.minimum])(x(), y()),
                lambda: xp.where(x() < y(), z(), x()),
                lambda: (x() == y()).astype(np.int32),
            ]
        )()

    return expression(2) - expression(2)


def test_what_is_tabled_depends_on_the_distance_alone():
    tabled = 0
    i, j = np.random.default_rng(0).integers(-50, 50, (2, 40), np.int32)
    for seed in range(250):
        program = program_of(functools.partial(random_index, seed, jnp))
        if (cut := distances.cut_of(program)) is None:
            continue

        def by_parts(i, j, cut=cut):
            b, n = np.int32([1, 2])
            tables = replay(cut.maker, TABLE, b, n, i - j)
            return replay(cut.rest, TABLE, *tables, np.float32(0), b, n, i, j)[0]

        want = TABLE[random_index(seed, np, 1, 2, i, j) % len(TABLE)]
        np.testing.assert_array_equal(jax.vmap(by_parts)(i, j), want, f"seed {seed}")
        tabled += 1
    assert tabled >= 15


@pytest.mark.parametrize("is_tabled", [True, False], ids=["in a table", "on the scores"])
def test_the_largest_window_hides_nothing(is_tabled, implementation, dtype):
    """Layers that a scan runs may take it in place of none."""
    window = np.iinfo(np.int32).max

    def function(xp, s, b, n, i, j, bias):
        if is_tabled:
            return s + xp.where(j >= i - window, bias, -np.inf)
        return xp.where(j >= i - window, s + bias, -np.inf)

    mod = modifier(function, table=(normal(64), lambda b, n, i, j: (i - j) % 64))
    check(draw(dtype, T=20, S=40), implementation, score_mod=mod)


def test_a_random_key_by_distance_is_no_table():
    q, k, v, *_ = draw(jnp.float32, T=12)

    def noise(i, j):
        by_distance = jax.random.fold_in(jax.random.key(0), i - j)
        return jax.random.normal(jax.random.fold_in(by_distance, j))

    attend = functools.partial(jflash.attention, q, k, v, implementation="xla")
    got = attend(score_mod=lambda s, b, n, i, j: s + noise(i, j))
    assert_close(got, attend(jnp.vectorize(noise)(*np.indices((12, 12)))), jnp.float32)


@pytest.mark.parametrize("name", diagonal_cases.PACKED)
def test_packed_sequences(name, implementation, dtype):
    diagonal_cases.check_packed(name, implementation, dtype)


def test_bands(implementation, dtype, monkeypatch):
    monkeypatch.setattr(diagonals, "MOST_ROWS", 2)
    diagonal_cases.check_bands(implementation, dtype)


def test_second_derivatives_are_those_of_a_bias():
    (q, k, v, *_), table = draw(jnp.float32, T=20), np.linspace(-1, 1, 20, dtype=np.float32)

    def loss(as_bias, table):
        def term(i, j):
            return table[i - j] * jnp.log(1.0 + i - j)  # NaN where it is hidden.

        i, j = np.indices((20, 20))
        options = {"score_mod": lambda s, b, n, i, j: s + term(i, j)}
        if as_bias:
            options = {"bias": term(i, np.minimum(i, j))}
        options |= {"is_causal": True, "implementation": "xla"}
        return jnp.sin(jflash.attention(q, k, v, **options)).sum()

    def second(as_bias):
        first = jax.grad(functools.partial(loss, as_bias))
        return jax.jit(jax.grad(lambda x: (first(x) ** 2).sum()))(table)

    assert_close(second(False), second(True), jnp.float32)


def with_t5(attend, table, query, **options):
    """The gradient of the table, summed over what `attend` gives for equal q, k and v."""

    def loss(table):
        score_mod = closure(t5(table.shape[1]), {"table": table})
        out = attend(query, query, query, score_mod=score_mod, **options)
        return jnp.sin(out.astype(jnp.float32)).sum()

    return jax.grad(loss)(table)


@pytest.mark.parametrize("setting", ["strict", "x64"])
def test_in_a_mapped_scan_under_a_setting_of_jax(setting, implementation):
    query, tables = draw(jnp.bfloat16, B=2, T=40).query, normal(2, 2, 32, 2)
    ids = runs((0, 25, 1, 15))
    attend = functools.partial(jflash.attention, segment_ids=ids, implementation=implementation)

    def layers(tables):
        return jax.lax.map(jax.checkpoint(lambda x: with_t5(attend, x, query)), tables)

    with contextlib.ExitStack() as stack:
        if setting == "x64":
            stack.enter_context(jax.enable_x64())
        else:
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
        got = jax.jit(jax.vmap(layers))(tables)[1, 0]

    def as_bias(table):
        i, j = np.indices((40, 40))
        bias = table[t5(2).places["table"](0, np.arange(2)[:, None, None], i, j)]
        return jnp.sin(attend(query, query, query, bias).astype(jnp.float32)).sum()

    assert_close(got, jax.jit(jax.grad(as_bias))(tables[1, 0]), jnp.bfloat16)
