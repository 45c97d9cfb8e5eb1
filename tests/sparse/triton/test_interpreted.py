"""The block-sparse Triton kernels against the reference, in Triton's interpreter.

The tests in the folder above that carry `also_interpreted` run in the interpreter too.
"""

import jax.numpy as jnp
import pytest

from tests.support.sparse import cases
from tests.support.sparse.blocksparse import check_matmul, check_softmax, random_layout

pytestmark = [pytest.mark.needs("triton package"), pytest.mark.usefixtures("interpreted_triton")]


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_case(operation, name, interpreted_triton):
    interpreted_triton(90, cores=132)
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
