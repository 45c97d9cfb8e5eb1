"""The block-sparse operations inside a program, with other data in each iteration."""

import numpy as np

from jflash import sparse
from tests.support.embedded.programs import embed, stack
from tests.support.sparse import dense
from tests.support.sparse.cases import CASES
from tests.support.sparse.dense import normal, summed, wide


def iterations(name, dtype, count=3):
    """The pattern, and each iteration's operands and cotangents. Spare blocks hold NaN."""
    shape, block, batch, free, options = CASES[name]
    drawn, (M, N) = dense.draw(shape, block, dtype, **options), shape[-2:]
    data, whole = np.asarray(drawn.bsr.data), np.broadcast_shapes(shape[:-2], batch)
    operands = *[data.shape] * 3, (*batch, N, free), (*batch, M, free), (*batch, free, N)
    results = (*whole, M, free), (*whole, *data.shape[-3:]), data.shape

    def draw(i):
        arrays = [normal(x, dtype, seed=(i, n)) for n, x in enumerate(operands + results)]
        blocks = (np.where(np.isnan(data), data, x) for x in arrays[:3])
        return (*blocks, *arrays[3:6]), tuple(arrays[6:])

    return drawn, [draw(i) for i in range(count)]


def prepare(drawn, each, program, mode):
    """Each operation has operands of its own, so that no gradient is a sum."""

    def call(operands, *_):
        matrix, addend, logits, x, a, b = *map(drawn.with_data, operands[:3]), *operands[3:]
        return (
            sparse.bsr_dense_mm(matrix, x),
            sparse.sampled_addmm(addend, a, b).data,
            sparse.bsr_softmax(logits).data,
        )

    return embed(call, program, mode), (*stack(each), (), ())


def reference(drawn, operands, cotangents):
    """The three results and the six gradients, in float64."""
    matrix, addend, logits = map(drawn.dense, operands[:3])
    x, a, b, d_product = map(wide, (*operands[3:], cotangents[0]))
    d_sample, d_weights = map(drawn.dense, cotangents[1:])
    weights = dense.softmax(logits, drawn.is_stored)
    gradients = (
        drawn.blocks(d_product @ x.mT),
        drawn.blocks(d_sample),
        drawn.blocks(dense.softmax_gradient(weights, d_weights)),
        matrix.mT @ d_product,
        d_sample @ b.mT,
        a.mT @ d_sample,
    )
    results = matrix @ x, drawn.blocks(a @ b + addend), drawn.blocks(weights)
    return *results, *map(summed, gradients, operands)
