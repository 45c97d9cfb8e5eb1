"""The block-sparse Triton kernels against the reference, in Triton's interpreter."""

import jax.numpy as jnp
import pytest

from tests.sparse import test_malformed, test_operations, test_transforms
from tests.support.sparse import cases
from tests.support.sparse.blocksparse import check_matmul, check_softmax, random_layout

pytestmark = pytest.mark.usefixtures("in_the_interpreter")


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_case(operation, name, in_the_interpreter):
    in_the_interpreter(90, cores=132)
    cases.check(operation, name, jnp.bfloat16)


@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_float32_on_a_small_card(operation):
    cases.check(operation, "blocks_64_by_32", jnp.float32)


@pytest.mark.parametrize("flags", [(False, False, False), (True, False, True), (False, True, True)])
@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_heads_and_transposes(mode, flags):
    check_matmul(mode, flags, 16, jnp.float16, Z=1, sizes=(48, 64, 32))


@pytest.mark.parametrize(("relative", "is_causal"), [((1, 2, 9), True), ((2, 1, 30), False)])
def test_relative_logits(relative, is_causal):
    check_softmax(random_layout(2, 3, 4), 6, jnp.float32, -0.7, is_causal, relative)


def test_a_row_of_many_steps():
    test_operations.test_a_row_of_150000(jnp.float32, (1, 150_000))


def test_values_that_are_not_finite():
    test_operations.test_extreme_logits()
    test_operations.test_a_factor_of_zero_hides_nan(0, 0, 1, [0, 0], jnp.float32)
    test_operations.test_empty_rows_are_zeros_and_untouched_rows_are_not_read()


def test_malformed_patterns_give_nan():
    test_malformed.test_the_product("triton")
    test_malformed.test_the_gradient_of_a_shared_operand("triton")
    test_malformed.test_the_sampled_product("triton")
    test_malformed.test_the_softmax("triton")


def test_bad_traced_patterns(monkeypatch):
    test_transforms.test_bad_traced_patterns_stay_in_bounds(monkeypatch)
