"""The check of tangents and second derivatives passes the truth, and fails planted faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jflash._selfcheck.reference import reference
from tests.support import oracle
from tests.support.cases import CAUSAL, lengths
from tests.support.derivatives import ways
from tests.support.derivatives.oracle import TENSORS, assert_accurate, sample, truth
from tests.support.oracle import Inputs, draw, with_means
from tests.support.term_cases import everything

NAMES = "out", "lse", *TENSORS


def rounded(exact, given):
    """`Derivatives` with these tangents and this curvature, and the true results."""
    dtype = given.inputs.query.dtype
    out, lse = reference(*given.inputs, **given.options)[:2]
    exact = {name: x.astype(np.float32 if name == "lse" else dtype) for name, x in exact.items()}
    tangents = exact.pop("out"), exact.pop("lse")
    return ways.Derivatives((out.astype(dtype), lse.astype(np.float32)), tangents, None, exact)


def assert_only_the_fault_fails(given, name, fault, **how):
    exact = truth(given)
    assert_accurate(rounded(exact, given), given, **how)
    with pytest.raises(AssertionError, match=f"the (tangent of|curvature by) {name}"):
        assert_accurate(rounded(exact | {name: fault(exact[name])}, given), given, **how)


def second(inputs, along=None, **options):
    return sample(ways.forward_over_reverse, inputs, options, along)


def test_the_truth_is_a_difference_of_the_numpy_reference():
    inputs = draw(np.float32, B=2, T=9, S=12, K=1, H=4)
    options = everything(2, 2, 9, 12) | CAUSAL | lengths(keys=(12, 5))
    given = second(inputs, [*Inputs._fields, *oracle.learned(options)[0]], **options)

    def after(step):
        def moved(arrays):
            return {x: y + step * np.float64(given.tangents[x]) for x, y in arrays.items()}

        terms = moved({name: options[name] for name in ("bias", "alibi_slopes", "sinks")})
        paired = options["score_mod"]
        terms["score_mod"] = paired._replace(arrays=moved(paired.arrays))
        found = reference(**moved(inputs._asdict()), **oracle.meaning(inputs, **options | terms)[0])
        return dict(zip(NAMES, found, strict=False)) | found.d_terms

    ahead, behind, exact = after(5e-4), after(-5e-4), truth(given)
    assert exact.keys() == ahead.keys()
    for name, want in exact.items():
        got = (ahead[name] - behind[name]) / 1e-3
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max(), err_msg=name)


@pytest.mark.parametrize("way", ways.WAYS.values())
def test_each_way_gives_the_same_derivatives(way):
    """Of a function that is small enough for pencil and paper. Only x and d_out have tangents."""
    x, y, c, d, t_x, t_c = jnp.array([2.0, 3, 5, 7, 11, 13])

    def f(arrays):
        return arrays["x"] ** 2 * arrays["y"], arrays["x"] * arrays["y"]

    found = jax.jit(way, static_argnums=0)(f, {"x": x, "y": y}, (c, d), {"x": t_x, "d_out": t_c})
    assert found.results == (12, 6)
    assert found.tangents == (12 * 11, 3 * 11)
    assert way is ways.jvp or found.gradients["x"] == 12 * 5 + 3 * 7
    curvature = {"x": 6 * 5 * 11 + 12 * 13, "y": (4 * 5 + 7) * 11 + 4 * 13}
    assert found.curvature == (curvature if way in ways.SECOND_ORDER else None)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_a_small_result_that_is_a_little_off(dtype, name):
    """On this many keys, every result is far below 1."""
    factor = {jnp.bfloat16: 0.95, jnp.float16: 0.99, jnp.float32: 0.999}[dtype]
    given = second(draw(dtype, T=8, S=4096, N=1))
    assert_only_the_fault_fails(given, name, lambda x: factor * x, rounds_ds=True)


def small(dtype=jnp.bfloat16, **how):
    """All in one shape, for which the formula is compiled once."""
    return draw(dtype, T=64, S=256, N=1, **how)


@pytest.mark.parametrize("lost", Inputs._fields)
def test_a_tangent_that_is_left_out(lost):
    given = second(small())
    without = given._replace(tangents={x: y for x, y in given.tangents.items() if x != lost})
    assert_only_the_fault_fails(given, "query", lambda _: truth(without)["query"], rounds_ds=True)


@pytest.mark.parametrize("name", ["out", "value"])
def test_large_logits_excuse_no_share(name):
    assert_only_the_fault_fails(second(small(spread=300)), name, lambda x: 0.9 * x)


def test_a_sharp_softmax_excuses_no_rounding_of_its_logits_tangents():
    """In P∘Ṡ·V - lsė O, two large terms cancel. They do not if only one of them is rounded."""
    inputs = small()
    inputs.query[..., 0], inputs.key[:, 0, :, 0] = 8, 12
    given = sample(ways.jvp, inputs, {}, along=["query"])
    t_lse = truth(given)["lse"]
    lost = (t_lse.astype(jnp.bfloat16) - t_lse)[..., None] * reference(*inputs).out
    assert_only_the_fault_fails(given, "out", lambda x: x + lost)


def test_a_wrong_tangent_of_delta_is_no_rounding_of_ds():
    """As if it came from the rounded tangent of the output."""
    given = second(with_means(small(), 8)).with_means(value=32)
    t_out = truth(given)["out"]
    missed = ((t_out.astype(jnp.bfloat16) - t_out) * given.inputs.d_out).sum(-1, keepdims=True)
    assert_only_the_fault_fails(given, "query", lambda x: x + missed * 8 / 32**0.5, rounds_ds=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("token", "value"), [(3, np.nan), (-1, 1e-20)], ids=["NaN", "padding"])
def test_one_element(token, value, name):
    def fault(x):
        x = x.copy()
        x[0, token, 0] = value
        return x

    assert_only_the_fault_fails(second(small(), **lengths([60], [200])), name, fault)
