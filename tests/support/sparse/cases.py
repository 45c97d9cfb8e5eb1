"""Shapes that between them reach every path through the block-sparse kernels."""

import numpy as np
import pytest

from tests.support.sparse.dense import check_addmm, check_mm, check_softmax, draw, normal

#: The sparse shape, its block, the dense operands' batch and free size, and options of `draw`.
CASES = {
    "single_elements": ((6, 5), 1, (), 3, {}),
    "blocks_2_by_3": ((2, 8, 12), (2, 3), (2,), 5, {}),
    "blocks_of_16": ((64, 80), 16, (), 300, {}),
    "blocks_of_24": ((72, 96), 24, (), 17, {}),
    "blocks_16_by_64": ((64, 256), (16, 64), (), 40, {}),
    "blocks_64_by_32": ((256, 128), (64, 32), (), 72, {}),
    "blocks_of_128": ((384, 384), 128, (), 264, {}),
    "blocks_past_a_tile": ((260, 600), (130, 300), (), 33, {"share": 0.7}),
    "one_column": ((48, 48), 16, (), 1, {}),
    "shared_sparse": ((48, 64), 16, (2, 3), 20, {}),
    "shared_dense": ((2, 3, 48, 64), 16, (), 20, {}),
    "crossed_batches": ((2, 1, 48, 64), 16, (3,), 20, {}),
    "shared_pattern": ((48, 64), 16, (), 20, {"data_batch": (2,)}),
    "shared_data": ((2, 48, 64), 16, (), 20, {"data_batch": ()}),
    "spare_blocks": ((2, 48, 64), 16, (2,), 20, {"spare": 19}),
    "few_blocks_long_sums": ((16, 32), 16, (3,), 2100, {"share": 0.5}),
    "one_long_row": ((64, 2048), (4, 8), (), 8, {"layout": np.eye(16, 256, dtype=bool)}),
    "no_blocks": ((32, 32), 16, (2,), 8, {"share": 0}),
    "only_spare_blocks": ((32, 32), 16, (), 8, {"share": 0, "spare": 2}),
}
CASES["one_long_row"][-1]["layout"][2] = True
OPERATIONS = ["mm", "addmm", "softmax"]


def check(operation, name, dtype):
    shape, block, batch, free, options = CASES[name]
    drawn, (M, N) = draw(shape, block, dtype, **options), shape[-2:]
    if operation == "mm":
        check_mm(drawn, normal((*batch, N, free), dtype))
    elif operation == "addmm":
        a, b = normal((*batch, M, free), dtype), normal((*batch[1:], free, N), dtype, seed=1)
        check_addmm(drawn, a, b, alpha=-0.5, beta=1.5)
    else:
        check_softmax(drawn)


#: Runs a test on Triton's interpreter as well as on the back ends.
also_interpreted = pytest.mark.parametrize(
    "sparse_kernels",
    [
        "xla",
        pytest.param("triton", marks=pytest.mark.needs("triton")),
        pytest.param("interpreted", marks=pytest.mark.needs("triton package")),
    ],
    indirect=True,
)
