"""The part of the sparse suite that memory bounds, on operands of about 1 GB, beside a copy."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.arrays import normal, to_numpy
from benchmarks.case import Call, Case, Contender, Expected, Pass
from benchmarks.peers import in_jax
from benchmarks.suites.random_bsr import (
    BLOCKS,
    SIDE,
    random_bsr,
    softmax_of_last_row,
    softmax_of_row,
    stored_blocks,
)
from jflash import sparse
from jflash.compat import flash_attn, triton_ops

_BLOCK = 64
_SCALE = 0.125


class _Operation(NamedTuple):
    call: Call
    expected: Expected


def _case(name: str, shape: str, moved: int, make: Callable[[], _Operation]) -> Case:
    """`moved` counts each array as read or written once."""
    operation = functools.cache(make)

    def copy(which: Pass) -> Call:
        from benchmarks.peers import driver_copy

        return driver_copy.build(moved)

    def reference() -> Callable[[], list[Expected]]:
        return lambda: [operation().expected]

    contenders = {
        "jflash": Contender(lambda _: operation().call, "jflash"),
        "copy": Contender(copy, "baseline", ("torch",)),
    }
    return Case(
        name,
        shape,
        contenders,
        reference,
        passes=("forward",),
        bytes=moved,
        group="bandwidth",
        memory=5 * moved // 2,
    )


def bsr_softmax(side: int, block: int, *batch: int) -> Case:
    def make() -> _Operation:
        bsr = random_bsr(side, block, *batch)

        def softmax(data: jax.Array) -> list[jax.Array]:
            return [
                sparse.bsr_softmax(sparse.BSR(data, bsr.indices, bsr.indptr, (side, side))).data
            ]

        return _Operation(in_jax.compiled(softmax, bsr.data), softmax_of_last_row(bsr))

    shape = " x ".join(f"{size:,}" for size in (*batch, side, side))
    elements = math.prod(batch) * stored_blocks(side, block) * block**2
    return _case(f"`bsr_softmax`, {shape}, block {block}", shape, 4 * elements, make)


def packed_softmax(
    name: str,
    layout: np.ndarray,
    batch: int,
    dtype: str = "bfloat16",
    *,
    is_causal: bool = False,
    is_backward: bool = False,
) -> Case:
    """`triton_ops.softmax`. The last row of the layout must be full."""
    heads, rows, columns = layout.shape
    count = int(layout.sum())
    where = (slice(-1, None), slice(-columns, None))

    def make() -> _Operation:
        logits = normal(0, (_BLOCK, batch, count, _BLOCK), dtype).reshape(batch, -1, _BLOCK, _BLOCK)
        softmax = functools.partial(
            triton_ops.softmax(layout, _BLOCK), scale=_SCALE, is_causal=is_causal
        )
        row = to_numpy(logits[where])
        scaled = _SCALE * row
        if is_causal:
            scaled[:, -1, ~np.tri(_BLOCK, dtype=bool)] = -np.inf
        weights = softmax_of_row(scaled)
        if not is_backward:
            call = in_jax.compiled(lambda x: [softmax(x)], logits)
            return _Operation(call, Expected(where, weights))
        # The logits serve as the weights' cotangent too.
        _, pull_back = jax.vjp(softmax, logits)
        gradient = _SCALE * weights * (row - (weights * row).sum((-3, -1), keepdims=True))
        call = in_jax.compiled(lambda pull_back, x: pull_back(x), pull_back, logits)
        return _Operation(call, Expected(where, gradient))

    size = batch * count * _BLOCK**2 * jnp.dtype(dtype).itemsize
    shape = f"{batch} x {heads} x {rows * _BLOCK:,} x {columns * _BLOCK:,}"
    return _case(name, shape, (3 if is_backward else 2) * size, make)


def postprocess(batch: int, heads: int, length: int, head_size: int) -> Case:
    def make() -> _Operation:
        accumulated = normal(0, (batch, heads, length * head_size), "float32")
        finish = functools.partial(
            flash_attn.bwd_postprocess, seqlen=length, head_dim=head_size, dtype=jnp.bfloat16
        )
        last_head = _SCALE * to_numpy(accumulated[-1, -1]).reshape(1, length, 1, head_size)
        expected = Expected((slice(-1, None), slice(None), slice(-1, None)), last_head)
        return _Operation(in_jax.compiled(lambda x: [finish(x, _SCALE)], accumulated), expected)

    shape = f"{batch} x {length:,}, {heads} x {head_size}"
    moved = (4 + 2) * batch * heads * length * head_size
    return _case(f"`bwd_postprocess`, head size {head_size}", shape, moved, make)


def cases() -> list[Case]:
    causal = np.tril(np.ones((8, 64, 64), int))
    return [
        *(bsr_softmax(SIDE, block, 80) for block in BLOCKS),
        *(bsr_softmax(73_216, block) for block in BLOCKS),
        packed_softmax("`softmax`, causal", causal, 8, is_causal=True),
        packed_softmax("`softmax`, causal, float32", causal, 4, "float32", is_causal=True),
        packed_softmax("`softmax`, causal, backward", causal, 8, is_causal=True, is_backward=True),
        packed_softmax("`softmax`, full rows of 32,768", np.ones((1, 256, 512), int), 1),
        *(postprocess(8, 4096 // size, 8192, size) for size in (64, 128)),
    ]
