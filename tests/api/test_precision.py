"""`precision`, and the kinds of product that the other tests leave out."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

import jflash
from jflash._api.precision import parse_precision
from jflash._selfcheck.reference import reference
from tests.support.cases import CASES
from tests.support.oracle import check, draw, run
from tests.support.term_cases import TERM_CASES

EVERY = list(CASES | TERM_CASES)


def check_case(name, dtype, implementation, **more):
    shape, options = (CASES | TERM_CASES)[name]
    check(draw(dtype, **shape), implementation, **options, **more)


@pytest.mark.needs("triton")
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
def test_case_in_16_bits(name, implementation):
    """Triton has other tiles for them, and another way to dQ."""
    check_case(name, (jnp.float16, jnp.bfloat16)[EVERY.index(name) % 2], implementation)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(
    "name", [x for x in EVERY if re.match("ragged_(lengths|every_term|head_1_)|logits|whole", x)]
)
def test_case_in_tf32(name, in_float32):
    """A CPU's products are always exact."""
    check_case(name, jnp.float32, in_float32, precision="default")


def test_the_argument_overrides_the_setting(in_float32):
    inputs = draw(jnp.float32, T=300, H=64)
    with jax.default_matmul_precision("default"):
        rough, exact = (
            run(inputs, implementation=in_float32, precision=x) for x in (None, "highest")
        )
    for results, bound in ((rough, 2**-10), (exact, 2**-18)):
        for got, want in zip(results, reference(*inputs), strict=False):
            assert np.abs(got - want).max() <= bound * np.abs(want).max()
    assert (rough[0] != exact[0]).any() == (jax.default_backend() == "gpu")


@pytest.mark.parametrize(("inside", "outside"), [("highest", "default"), ("default", "highest")])
def test_the_backward_pass_keeps_the_setting_of_the_call(inside, outside):
    def loss(x):
        with jax.default_matmul_precision(inside):
            return jflash.attention(x, x, x, implementation="xla").sum()

    with jax.default_matmul_precision(outside):
        text = jax.jit(jax.grad(loss)).lower(draw(jnp.float32).query).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 7
    assert {"HIGHEST" in line for line in products} == {inside == "highest"}


@pytest.mark.parametrize(
    ("level", "spellings"),
    [
        (Precision.DEFAULT, ["default", "bfloat16", "fastest", "BF16_BF16_F32", "DEFAULT"]),
        (Precision.HIGH, ["tensorfloat32", ("high", "default"), DotAlgorithmPreset.TF32_TF32_F32]),
        (Precision.HIGHEST, ["float32", "F32_F32_F32", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3"]),
        (Precision.HIGHEST, [(Precision.DEFAULT, Precision.HIGHEST), DotAlgorithm(*["f4"] * 3)]),
    ],
)
def test_it_takes_what_jnp_dot_takes(level, spellings):
    for precision in (level, *spellings):
        jax.eval_shape(functools.partial(jnp.dot, precision=precision), np.ones(2), np.ones(2))
        assert parse_precision(precision, np.dtype(np.float32)) == level


def test_it_must_be_static():
    x = draw(jnp.float32).query
    with pytest.raises(TypeError, match="precision must be static"):
        jax.jit(lambda precision: jflash.attention(x, x, x, precision=precision))(2)
