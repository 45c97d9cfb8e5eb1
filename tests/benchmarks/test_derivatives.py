"""The suites of tangents and of Hessian-vector products, at tiny sizes."""

import dataclasses
import functools

import jax
import pytest

from benchmarks import derivatives
from benchmarks.attention import Attention, Shape
from benchmarks.case import Call, Contender
from benchmarks.suites import hvp, tangents
from tests.benchmarks.in_process import statuses

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

ATTENTION = Attention(Shape.of(B=2, T=32, N=4, K=2, H=16, dtype="float32"), causal=True)
ATTEND = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def beside(case, faulty, *names):
    """The statuses of these contenders, and of a function of the operands and their tangents."""
    run = functools.partial(jax.jit(faulty), ATTENTION.operands.qkv, ATTENTION.tangents)
    contenders = {**case.contenders, "faulty": Contender(lambda which: Call(run))}
    return statuses(dataclasses.replace(case, contenders=contenders), *names, "faulty")


def test_a_wrong_tangent_of_a_right_output_is_noticed():
    def without_the_keys(qkv, tangents):
        tangents = tangents[0], 0 * tangents[1], tangents[2]
        return derivatives.meanflow(ATTEND, qkv, tangents, ATTENTION.operands.d_out)

    found = beside(tangents.tangent_case("tiny", ATTENTION), without_the_keys, "jflash")
    assert found == {"jflash": {"right"}, "faulty": {"wrong"}}


def test_a_product_without_the_losss_own_curvature_is_noticed():
    def with_a_fixed_d_out(qkv, vector):
        d_out = ATTEND(*qkv)
        return jax.jvp(lambda *qkv: jax.vjp(ATTEND, *qkv)[1](d_out), qkv, vector)[1]

    orders = "jflash", "forward over reverse"
    found = beside(hvp.hvp_case("tiny", ATTENTION), with_a_fixed_d_out, *orders)
    assert found == {"jflash": {"right"}, "forward over reverse": {"right"}, "faulty": {"wrong"}}
