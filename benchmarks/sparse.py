"""Times the block-sparse operations against torch, the dense product and a plain copy."""

import argparse
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, report
from jflash import sparse
from jflash._selfcheck.timing import take_turns
from jflash.compat import flash_attn, triton_ops

SIDE, INNER, SHARE, BLOCKS = 8192, 1024, 0.1, (16, 32, 64, 128)


def normal(*shape: int, dtype: Any = jnp.bfloat16, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


def random_bsr(side: int, block: int, *batch: int) -> sparse.BSR:
    count = side // block
    stored = np.sort(np.random.default_rng(0).choice(count**2, round(SHARE * count**2), False))
    indptr = np.searchsorted(stored // count, np.arange(count + 1))
    data = normal(*batch, len(stored), block, block)
    return sparse.BSR(data, stored % count, indptr, (side, side))


def in_torch(x: Any) -> Any:
    import torch

    if not isinstance(x, sparse.BSR):
        return torch.from_dlpack(x)
    indptr, indices, data = map(torch.from_dlpack, (x.indptr, x.indices, x.data))
    return torch.sparse_bsr_tensor(indptr, indices, data, x.shape, check_invariants=True)


def disagreement(ours: Any, theirs: Any) -> float:
    """The largest difference, as a share of the largest value."""
    if isinstance(ours, sparse.BSR):
        ours, theirs = ours.data, theirs.values()
    return float((in_torch(ours).float() - theirs.float()).abs().max() / theirs.abs().max())


def sparse_set(rounds: int) -> tuple[list[str], bool]:
    """The table, and whether every result agrees with torch's within two roundings."""
    from torch.sparse import _triton_ops

    square = normal(SIDE, SIDE)
    dense_product = functools.partial(jax.jit(jnp.matmul), square, normal(SIDE, SIDE, seed=1))
    operands = {
        "bsr_dense_mm": [square],
        "sampled_addmm": [normal(SIDE, INNER), normal(INNER, SIDE, seed=1)],
        "bsr_softmax": [],
    }
    rows, leads, agree = [], [], True
    for name, dense in operands.items():
        for block in BLOCKS:
            arguments = [random_bsr(SIDE, block), *dense]
            calls = {
                "jflash": functools.partial(jax.jit(getattr(sparse, name)), *arguments),
                "torch": functools.partial(getattr(_triton_ops, name), *map(in_torch, arguments)),
            }
            is_same = disagreement(*(call() for call in calls.values())) <= 2**-6
            if name == "bsr_dense_mm":
                calls["dense"] = dense_product
            times = take_turns(calls, rounds, contenders.wait)
            ours, theirs, whole = times["jflash"], times["torch"], times.get("dense")
            figures = [f"{1e3 * ours:.3f}", f"{1e3 * theirs:.3f}", f"{theirs / ours:.1f}x"]
            figures[2] = figures[2] if is_same else "results differ"
            rows.append(
                [f"`{name}`", str(block), *figures, f"{whole / ours:.1f}x" if whole else ""]
            )
            leads.append(theirs / ours)
            agree &= is_same
    rows.append(["Geometric mean (worst)", "", "", "", report.summary([*leads]), ""])
    header = ["Function", "Block", "jflash, ms", "torch, ms", "Against torch", "Against dense"]
    return report.table(header, rows), agree


def _bsr_softmax(side: int, block: int, *batch: int) -> tuple[Callable[..., Any], list[Any]]:
    bsr = random_bsr(side, block, *batch)

    def softmax(data: jax.Array) -> jax.Array:
        return sparse.bsr_softmax(sparse.BSR(data, bsr.indices, bsr.indptr, (side, side))).data

    return softmax, [bsr.data]


def _causal_softmax(dtype: Any, is_backward: bool = False) -> tuple[Callable[..., Any], list[Any]]:
    layout = np.tril(np.ones((8, 64, 64), int))
    softmax = functools.partial(triton_ops.softmax(layout, 64), scale=0.125, is_causal=True)
    logits = normal(16 // jnp.dtype(dtype).itemsize, layout.sum(), 64, 64, dtype=dtype)
    if not is_backward:
        return softmax, [logits]
    return lambda pull_back, x: pull_back(x), [jax.vjp(softmax, logits)[1], logits]


def _long_rows() -> tuple[Callable[..., Any], list[Any]]:
    return triton_ops.softmax(np.ones((1, 256, 512), int), 64), [normal(1, 256 * 512, 64, 64)]


def _postprocess(head_dim: int) -> tuple[Callable[..., Any], list[Any]]:
    options: Any = {"scale": 0.125, "seqlen": 8192, "head_dim": head_dim, "dtype": jnp.bfloat16}
    accumulated = normal(8, 4096 // head_dim, 8192 * head_dim, dtype=jnp.float32)
    return functools.partial(flash_attn.bwd_postprocess, **options), [accumulated]


#: Each makes a function, and its operands of about 1 GB.
MEMORY_BOUND: dict[str, Callable[[], tuple[Callable[..., Any], list[Any]]]] = {
    **{
        f"`bsr_softmax`, 80 of 8,192², block {x}": functools.partial(_bsr_softmax, SIDE, x, 80)
        for x in BLOCKS
    },
    **{
        f"`bsr_softmax`, 73,216², block {x}": functools.partial(_bsr_softmax, 73_216, x)
        for x in BLOCKS
    },
    "`softmax`, causal, 4,096², block 64": lambda: _causal_softmax(jnp.bfloat16),
    "The same in float32": lambda: _causal_softmax(jnp.float32),
    "Its backward pass, in bf16": lambda: _causal_softmax(jnp.bfloat16, is_backward=True),
    "`softmax`, full rows of 32,768, block 64": _long_rows,
    **{f"`bwd_postprocess`, head size {x}": functools.partial(_postprocess, x) for x in (64, 128)},
}


def bandwidths(rounds: int) -> list[str]:
    """Each array counts as read or written once. The copy is the CUDA driver's."""
    source = in_torch(normal(2**29))
    copy, rows = functools.partial(source.clone().copy_, source), []
    for label, prepare in MEMORY_BOUND.items():
        function, operands = prepare()
        call = functools.partial(jax.jit(function), *operands)
        moved = sum(x.nbytes for x in jax.tree.leaves((operands, call())))
        times = take_turns({"jflash": call, "copy": copy}, rounds, contenders.wait)
        ours, most = moved / times["jflash"], 2 * source.nbytes / times["copy"]
        rows.append([label, f"{ours / 1e12:.2f}", f"{most / 1e12:.2f}", f"{ours / most:.0%}"])
    return report.table(["Operation", "TB/s", "Copy, TB/s", "Share"], rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options, device = parser.parse_args(), jax.devices()[0]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if device.platform != "gpu" or importlib.util.find_spec("torch") is None:
        parser.error("this needs a GPU and torch")
    import torch

    print(f"{device.device_kind}, JAX {jax.__version__}, torch {torch.__version__}.\n")
    lines, agree = sparse_set(options.rounds)
    print("\n".join([*lines, "", *bandwidths(options.rounds)]))
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
