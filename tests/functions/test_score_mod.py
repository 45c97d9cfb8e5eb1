"""What a `score_mod` may be, and which back end takes it. tests/support/term_cases.py has more."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jflash
from jflash._backends.gpu import score_mod as splitter
from jflash._functions.closures import hoist
from tests.support.oracle import assert_close, check, draw, plain_formula
from tests.support.with_reference import modifier, normal


def test_a_general_gather():
    mod = modifier(
        lambda xp, s, b, n, i, j, bias: s + bias,
        table=(normal(4, 32), lambda b, n, i, j: (n, (i * j) % 32)),
    )
    options = {"score_mod": mod, "is_causal": True}
    check(draw(jnp.float32, B=2, T=300, N=4, K=2), "xla", **options)


def test_arithmetic_in_16_bits(implementation, dtype):
    mod = modifier(lambda xp, s, b, n, i, j: s + (i - j).astype(jnp.bfloat16).astype("f") * 2**-6)
    check(draw(dtype, T=200), implementation, score_mod=mod)


@jax.custom_jvp
def straight_through(x):
    return jnp.floor(x)


straight_through.defjvp(lambda x, dx: (straight_through(*x), 3 * dx[0]))


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))

WITH_RULES = {
    "custom_jvp": lambda s, w, i, j: s + straight_through(w * (i - j).astype("f") / 4) / 8,
    "custom_jvp in a table": lambda s, w, i, j: s * straight_through(w + 3) / 2,
    "jax.nn": lambda s, w, i, j: jax.nn.softplus(s * w) + jax.nn.relu(w * 0 + (i - j) * 0.01),
    "stop_gradient": lambda s, w, i, j: s * lax.stop_gradient(s * w) / 4 + w * s,
    "custom_vjp": lambda s, w, i, j: clipped_gradient(s * w),
    "cond": lambda s, w, i, j: lax.cond(i > j, lambda: s + straight_through(w) * s / 2, lambda: s),
}


@pytest.mark.parametrize("name", WITH_RULES)
def test_derivatives_of_the_users_own(name, implementation, dtype):
    if implementation != "xla" and name in ("custom_vjp", "cond"):
        pytest.skip("the XLA back end serves it")
    inputs, function = draw(dtype, T=70), WITH_RULES[name]

    def ours(q, k, v, w):
        def mod(s, b, n, i, j):
            return function(s, w[n], i, j)

        return jflash.attention(q, k, v, score_mod=mod, implementation=implementation)

    def plain(q, k, v, w):
        def mod(s, b, n, i, j, w):
            return jnp.vectorize(function)(s, w, i, j)

        places = [("w", lambda b, n, i, j: n)]
        return plain_formula(q, k, v, {"w": w}, seen=True, scale=32**-0.5, mod=(mod, places))[0]

    def gradients(f, d_out, *arguments):
        return jax.vjp(f, *arguments)[1](d_out)

    arguments = inputs.d_out, *inputs[:3], np.float32([0.75, -1.25])
    with jax.enable_x64():
        want = jax.jit(gradients, static_argnums=0)(plain, *map(np.float64, arguments))
    # w's gradient sums 4,900 terms that cancel. In float32 the plain formula can miss it by 1e-5.
    with jax.enable_x64(is_wide := implementation == "xla"):
        arguments = map(np.float64, arguments) if is_wide else arguments
        assert_close(jax.jit(gradients, static_argnums=0)(ours, *arguments), want, dtype)


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_rule_that_closes_over_a_learned_array(kind):
    q, k, v, *_ = draw(jnp.float32, T=8)

    def loss(has_rule, w):
        def shifted(s):
            return s + jnp.sin(w * s)

        if has_rule:
            shifted = kind(shifted)
            if kind is jax.custom_jvp:
                shifted.defjvp(lambda s, ds: (shifted(*s), ds[0]))
            else:
                shifted.defvjp(lambda s: (shifted(s), None), lambda _, g: (g,))
        return jflash.attention(
            q, k, v, score_mod=lambda s, *_: shifted(s), implementation="xla"
        ).sum()

    assert_close(*(jax.grad(loss, 1)(x, 0.5) for x in (True, False)), jnp.float32)


def _with_a_network(w, s, n, i, j):
    features = jnp.log(1.0 + i - j) * w[n]  # NaN where it is hidden.
    return s + (jnp.tanh(features) @ w.T).mean()


def _with_a_rotation(w, s, n, i, j):
    return s + (w[n, i % 8] * w[n, j % 8].conj()).real


@pytest.mark.parametrize(
    ("function", "captured"),
    [(_with_a_network, lambda w: w), (_with_a_rotation, lambda w: jnp.exp(1j * w))],
    ids=["vectors", "complex"],
)
def test_gradients_through_more_than_real_scalars(function, captured):
    q, k, v, *_ = draw(jnp.float32, T=20)

    def loss(as_bias, w):
        one = functools.partial(function, captured(w))
        n, i, j = jnp.indices((2, 20, 20))
        term = {"score_mod": lambda s, b, n, i, j: one(s, n, i, j)}
        if as_bias:
            term = {"bias": jnp.vectorize(one)(0.0, n, i, jnp.minimum(i, j))}
        return jnp.sin(
            jflash.attention(q, k, v, is_causal=True, implementation="xla", **term)
        ).sum()

    got, want = (jax.jit(jax.grad(functools.partial(loss, x)))(normal(2, 8)) for x in (False, True))
    assert_close(got, want, jnp.float32)


def test_a_narrow_table_sums_its_gradient_in_float32(implementation):
    q, k, v, d_out, _ = draw(jnp.bfloat16, T=512)

    def loss(table):
        def mod(s, b, n, i, j):
            return s + table[n, j // 3 % 4].astype("f")

        out = jflash.attention(q, k, v, score_mod=mod, implementation=implementation)
        return (out.astype("f") * d_out.astype("f")).sum()

    table = normal(2, 4, dtype=jnp.bfloat16)
    assert_close(*(jax.jit(jax.grad(loss))(x) for x in (table, table.astype("f"))), jnp.bfloat16)


def test_new_captured_values_do_not_recompile(implementation, dtype):
    q, k, v, *_ = map(jnp.asarray, draw(dtype, T=33))
    first, second = jnp.asarray(normal(2, 2))

    def attend(w):
        def mod(s, b, n, i, j):
            return jax.nn.softplus(s * w[n])

        return jflash.attention(q, k, v, score_mod=mod, implementation=implementation)

    before, size = attend(first), jflash._api.serve._run._cache_size()
    assert not np.allclose(attend(second), before)
    assert jflash._api.serve._run._cache_size() == size


def test_captured_tracers_in_scan_checkpoint_and_vmap(implementation, dtype):
    (q, k, v, *_), weights = draw(dtype, B=2, T=40), normal(3, 2, 2) / 20

    def loss(as_mod, weights):
        def layer(x, w):
            def mod(s, b, n, i, j):
                return s - w[n] * abs(i - j)

            term = {"score_mod": mod} if as_mod else {"alibi_slopes": w}
            return jflash.attention(x, k, v, implementation=implementation, **term), None

        return jnp.sin(lax.scan(jax.checkpoint(layer), q, weights)[0].astype("f")).sum()

    got, want = (jax.vmap(jax.grad(functools.partial(loss, x)))(weights) for x in (True, False))
    assert_close(got, want, dtype)


TABLE = jnp.zeros((8, 8))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda s, b, n, i, j: s + TABLE[n, i + j], "general gather"),
        (lambda s, b, n, i, j: s + TABLE[i] @ TABLE[j], "dot_general on arrays"),
        (lambda s, b, n, i, j: clipped_gradient(s), "custom_vjp"),
        (lambda s, b, n, i, j: lax.cond(i > j, lambda: s, lambda: -s), "cond"),
        (lambda s, b, n, i, j: jnp.arctan(s), "atan"),
        (lambda s, b, n, i, j: s + (i + j).astype(jnp.int8), "int8"),
        (lambda s, b, n, i, j: s + clipped_gradient(TABLE[n, i - j]), "custom_vjp"),
        (lambda s, b, n, i, j: s + (i - j).astype(jnp.int8), None),
        (lambda s, b, n, i, j: s + jnp.arctan(TABLE[i - j] @ TABLE[n]), None),
        (lambda s, b, n, i, j: sum((TABLE[i, x % 8] for x in range(9)), s), "9 values"),
        (lambda s, b, n, i, j: s + jnp.arctan(TABLE[TABLE[b, i].astype(int)].sum()) * j, None),
        (lambda s, b, n, i, j: s * clipped_gradient(TABLE[n, j]), None),
    ],
)
def test_what_the_kernels_take(function, reason):
    examples = np.float32(0), *[np.int32(0)] * 4
    program = hoist(function, *examples, keeps_rules=True)[0].program
    if reason is None:
        assert splitter.split(program).tables
    else:
        with pytest.raises(splitter.Unsupported, match=reason):
            splitter.split(program)
