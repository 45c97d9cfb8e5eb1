"""Products and softmax on a BSR. Batch axes broadcast as in NumPy, and no operand is copied."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jflash import _checks
from jflash.sparse._bsr import BSR, check_shapes, pattern_of, unchecked
from jflash.sparse._kernels import ONE, run
from jflash.sparse._operands import check_dtypes, check_matrices, common_batch, mismatch
from jflash.sparse._problem import BLOCKS, LEFT, Product, Softmax


def sampled_addmm(
    input: BSR, mat1: ArrayLike, mat2: ArrayLike, *, beta: ArrayLike = 1.0, alpha: ArrayLike = 1.0
) -> BSR:
    """alpha * (mat1 @ mat2) + beta * input, at every element of `input`'s stored blocks.

    Args:
      input: [..., M, N], of `mat1`'s dtype, or boolean if `beta` is 0.
      mat1: [..., M, K].
      mat2: [..., K, N].
      beta, alpha: Scalars, which may be traced and differentiated. A term whose factor is 0 adds
        nothing, even if it holds NaN.

    Returns:
      A BSR with `input`'s pattern, `mat1`'s dtype and the broadcast batch shape.
    """
    check_shapes("input", input)
    check_matrices(mat1=mat1, mat2=mat2)
    check_dtypes(mat1=mat1, mat2=mat2)
    operands = {"input": input, "mat1": mat1, "mat2": mat2}
    (M, K), (inner, N) = jnp.shape(mat1)[-2:], jnp.shape(mat2)[-2:]
    if inner != K:
        raise mismatch("mat2 must have a row for each of mat1's columns", **operands)
    if input.shape[-2:] != (M, N):
        raise mismatch("input must have mat1's rows and mat2's columns", **operands)
    batch, dtype = common_batch(**operands), jnp.result_type(mat1)
    weight, scale = _checks.factor("beta", beta, dtype), _checks.factor("alpha", alpha, dtype)
    if input.dtype != bool:
        check_dtypes(mat1=mat1, input=input)
    elif not _checks.is_concrete(weight) or weight != 0:
        raise ValueError(f"a boolean input needs a static beta of 0, got {_checks.brief(beta)}")
    is_added = input.dtype != bool and not (isinstance(weight, float) and weight == 0)
    added = (input.data, weight) if is_added else ()
    dense = None, mat1, mat2
    problem = Product(pattern_of(input), dense, BLOCKS, False, (False, True), scale, *added)
    data = run(problem, _checks.symbolic_size(2, mat1=mat1) or _symbolic_size("input", input))
    return _with_data(input, data, batch)


def bsr_dense_mm(bsr: BSR, dense: ArrayLike) -> jax.Array:
    """bsr @ dense: [..., M, K] times [..., K, N] gives the dense [..., M, N].

    Rows of `dense` that no stored block meets are not read.
    """
    check_shapes("bsr", bsr)
    check_matrices(dense=dense)
    check_dtypes(bsr=bsr, dense=dense)
    if jnp.shape(dense)[-2] != bsr.shape[-1]:
        raise mismatch("dense must have a row for each of bsr's columns", bsr=bsr, dense=dense)
    common_batch(bsr=bsr, dense=dense)
    problem = Product(pattern_of(bsr), (bsr.data, None, dense), LEFT, False, (False, False), ONE)
    return run(problem, _checks.symbolic_size(2, dense=dense) or _symbolic_size("bsr", bsr))


def bsr_softmax(input: BSR, max_row_nnz: int | None = None) -> BSR:
    """The softmax of each row over its stored elements, zeros included, in the same pattern.

    A row of only -inf gives zeros. `max_row_nnz`, PyTorch's bound on a row's stored elements, makes
    no difference: a row of any length is right.
    """
    check_shapes("input", input)
    check_dtypes(input=input)
    if max_row_nnz is not None:
        _checks.integers("max_row_nnz", max_row_nnz, 0, 2**63)
    data = run(Softmax(pattern_of(input), input.data, ONE), _symbolic_size("input", input))
    return unchecked(data, input.indices, input.indptr, input.shape)


def _symbolic_size(name: str, matrix: BSR) -> str | None:
    return _checks.symbolic_size(3, **{f"{name}'s data": matrix.data})


def _with_data(matrix: BSR, data: jax.Array, batch: tuple[int, ...]) -> BSR:
    """The pattern keeps its shapes, as a loop's carry must, unless the batch has grown."""

    def whole(x: jax.Array, rank: int) -> jax.Array:
        return x if x.shape[:-rank] == batch else jnp.broadcast_to(x, batch + x.shape[-rank:])

    if batch == matrix.shape[:-2]:
        return unchecked(whole(data, 3), matrix.indices, matrix.indptr, matrix.shape)
    return unchecked(
        whole(data, 3), whole(matrix.indices, 1), whole(matrix.indptr, 1), matrix.shape
    )
