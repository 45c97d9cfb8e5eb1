"""The block-sparse operations, beside torch's and the dense product. `bandwidth` adds cases."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.arrays import normal, to_numpy
from benchmarks.case import Call, Case, Contender, Expected, Pass
from benchmarks.peers import in_jax
from benchmarks.suites import bandwidth
from benchmarks.suites.random_bsr import BLOCKS, SIDE, last_row, random_bsr, softmax_of_last_row
from jflash import sparse


def _last_row_of_product(bsr: sparse.BSR, dense: jax.Array) -> Expected:
    blocks = last_row(bsr)
    height = bsr.blocksize[0]
    met = to_numpy(dense).reshape(-1, height, dense.shape[1])[np.asarray(bsr.indices)[blocks]]
    product = np.tensordot(to_numpy(bsr.data)[blocks], met, ((0, 2), (0, 1)))
    return Expected((slice(-height, None),), product)


def _last_row_of_sampled(bsr: sparse.BSR, left: jax.Array, right: jax.Array) -> Expected:
    blocks = last_row(bsr)
    height = bsr.blocksize[0]
    by_column = (to_numpy(left)[-height:] @ to_numpy(right)).reshape(height, -1, height)
    sampled = by_column.swapaxes(0, 1)[np.asarray(bsr.indices)[blocks]]
    return Expected((blocks,), sampled + to_numpy(bsr.data)[blocks])


#: What each function gives for the last row of blocks.
_EXPECTED: dict[str, Callable[..., Expected]] = {
    "bsr_dense_mm": _last_row_of_product,
    "sampled_addmm": _last_row_of_sampled,
    "bsr_softmax": softmax_of_last_row,
}


def operation_case(name: str, side: int, block: int, *dense_shapes: tuple[int, int]) -> Case:
    @functools.cache
    def operands() -> tuple[sparse.BSR, list[jax.Array]]:
        dense = [normal(seed, shape) for seed, shape in enumerate(dense_shapes, 1)]
        return random_bsr(side, block), dense

    def apply(bsr: sparse.BSR, dense: list[jax.Array]) -> list[jax.Array]:
        result = getattr(sparse, name)(bsr, *dense)
        return [result.data if isinstance(result, sparse.BSR) else result]

    def in_torch(which: Pass) -> Call:
        from benchmarks.peers import torch_sparse

        bsr, dense = operands()
        return torch_sparse.build(name, bsr, *dense)

    def dense_product(which: Pass) -> Call:
        return in_jax.compiled(lambda a, b: [a @ b], normal(0, (side, side)), *operands()[1])

    def reference() -> Callable[[], list[Expected]]:
        bsr, dense = operands()
        expected = [_EXPECTED[name](bsr, *dense)]
        return lambda: expected

    contenders = {
        "jflash": Contender(lambda _: in_jax.compiled(apply, *operands()), "jflash"),
        "torch": Contender(in_torch, "peer", ("torch",)),
    }
    if name == "bsr_dense_mm":
        contenders["dense product"] = Contender(dense_product, "baseline")
    return Case(
        f"`{name}`, block {block}",
        f"{side:,} x {side:,}",
        contenders,
        reference,
        passes=("forward",),
        group="operations",
    )


def cases() -> list[Case]:
    inner = 1024
    dense_shapes = {
        "bsr_dense_mm": [(SIDE, SIDE)],
        "sampled_addmm": [(SIDE, inner), (inner, SIDE)],
        "bsr_softmax": [],
    }
    operations = [
        operation_case(name, SIDE, block, *shapes)
        for name, shapes in dense_shapes.items()
        for block in BLOCKS
    ]
    return [*operations, *bandwidth.cases()]
