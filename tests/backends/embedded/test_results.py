"""Calls inside programs against the float64 reference, on every back end."""

import jax.numpy as jnp
import numpy as np
import pytest

from jflash.compat import triton_ops
from tests.support import oracle, slow_back_end
from tests.support.derivatives import oracle as derivative_oracle
from tests.support.embedded import derivatives, sparse
from tests.support.embedded.programs import embed, run, stack
from tests.support.embedded.variants import DERIVATIVE_VARIANTS, USUAL, VARIANTS
from tests.support.sparse import dense


def each_variant():
    """Tests of the same kernels share a process, which compiles them once."""
    for variant in VARIANTS:
        for program, mode in variant.surroundings:
            group = pytest.mark.xdist_group(variant.name + "-inference" * (mode == "inference"))
            name = f"{variant.name}-{program}-{mode}"
            marks = group, pytest.mark.needs(variant.implementation)
            yield pytest.param(variant.implementation, variant, program, mode, id=name, marks=marks)


@pytest.mark.parametrize(
    ("implementation", "variant", "program", "mode"),
    list(each_variant()),
    indirect=["implementation"],
)
def test_attention(implementation, variant, program, mode):
    found = run(*variant.prepare(program, mode))
    for results, (inputs, options) in zip(found, variant.iterations(), strict=True):
        assert len(results) == 2 if mode == "inference" else len(results) >= 5
        oracle.assert_accurate(results, inputs, precision=variant.precision, **options)


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(x, id=x.name, marks=pytest.mark.needs(x.implementation))
        for x in DERIVATIVE_VARIANTS
    ],
)
def test_derivatives(variant):
    with slow_back_end.expected(False):
        each = derivatives.run(*variant.prepare())
    how = {"precision": variant.precision, "rounds_ds": variant.precision == "default"}
    for found, sample in zip(each, variant.samples(), strict=True):
        derivative_oracle.assert_accurate(found, sample, **how)


@pytest.mark.parametrize(("program", "mode"), USUAL[:2])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("blocks_64_by_32", jnp.bfloat16),
        ("spare_blocks", jnp.float32),
        ("few_blocks_long_sums", jnp.float32),
    ],
)
def test_sparse_operations(name, dtype, program, mode, sparse_kernels):
    drawn, each = sparse.iterations(name, dtype)
    found = run(*sparse.prepare(drawn, each, program, mode))
    for results, own in zip(found, each, strict=True):
        dense.assert_near(results, sparse.reference(drawn, *own), dtype)


@pytest.mark.parametrize(("program", "mode"), USUAL[:2])
def test_softmax_with_relative_logits(program, mode, sparse_kernels):
    """The kernel writes only part of their gradient. tests/compat checks the call alone."""
    softmax = triton_ops.softmax(np.tril(np.ones((1, 4, 4), int)), 16)

    def call(logits, relative):
        return softmax(logits, scale=0.5, rel_logits=relative, is_causal=True)

    shapes = (2, 10, 16, 16), (2, 1, 64, 64)
    each = [tuple(dense.normal(x, np.float32, seed=i) for x in shapes) for i in range(3)]
    alone = [dense.with_gradients(call, *operands) for operands in each]
    cotangents = stack((d_result.astype(np.float32),) for _, d_result in alone)
    function = embed(lambda operands, *_: (call(*operands),), program, mode)
    found = run(function, (stack(each), cotangents, (), ()))
    oracle.assert_close(found, [want for want, _ in alone], jnp.float32)
