"""Products and softmax on a BSR. Batch axes broadcast as in NumPy, and no operand is copied."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash.sparse._bsr import BSR, check_shapes, pattern_of, unchecked
from jflash.sparse._kernels import run
from jflash.sparse._operands import Operand, check_dtypes, check_matrices, common_batch, mismatch
from jflash.sparse._problem import BLOCKS, LEFT, ONE, SparseProduct, SparseSoftmax


def sampled_addmm(
    input: BSR,
    mat1: jax.Array | np.ndarray,
    mat2: jax.Array | np.ndarray,
    *,
    beta: ArrayLike = 1.0,
    alpha: ArrayLike = 1.0,
) -> BSR:
    """Computes `alpha * (mat1 @ mat2) + beta * input` at every element of `input`'s stored blocks.

    Args:
      input: [..., M, N], of `mat1`'s dtype, or boolean if `beta` is 0. Its pattern says which
        elements to compute.
      mat1: [..., M, K], of a floating-point dtype.
      mat2: [..., K, N], of the same dtype.
      beta: The factor of `input`: a scalar, which may be traced and differentiated. If it is 0,
        `input` adds nothing, even if it holds NaN.
      alpha: The factor of the product, in the same way.

    Returns:
      A BSR with `input`'s pattern, `mat1`'s dtype and the broadcast batch shape.

    Raises:
      ValueError: If the shapes or the dtypes do not match.
    """
    check_shapes("input", input)
    check_matrices(mat1=mat1, mat2=mat2)
    check_dtypes(mat1=mat1, mat2=mat2)
    operands: dict[str, Operand] = {"input": input, "mat1": mat1, "mat2": mat2}
    M, K = mat1.shape[-2:]
    inner, N = mat2.shape[-2:]
    if inner != K:
        raise mismatch("mat2 must have a row for each of mat1's columns", **operands)
    if input.shape[-2:] != (M, N):
        raise mismatch("input must have mat1's rows and mat2's columns", **operands)
    batch = common_batch(**operands)
    dtype = jnp.result_type(mat1)
    weight = _checks.factor("beta", beta, dtype)
    scale = _checks.factor("alpha", alpha, dtype)
    if input.dtype != bool:
        check_dtypes(mat1=mat1, input=input)
    elif not _checks.is_concrete(weight) or weight != 0:
        raise ValueError(f"a boolean input needs a static beta of 0, got {_checks.brief(beta)}")
    is_added = input.dtype != bool and not (isinstance(weight, float) and weight == 0)
    problem = SparseProduct(
        pattern_of(input),
        operands=(None, mat1, mat2),
        wanted=BLOCKS,
        has_groups=False,
        flipped=(False, True),
        scale=scale,
        addend=input.data if is_added else None,
        weight=weight if is_added else None,
    )
    data = run(problem, _checks.symbolic_size(2, mat1=mat1) or _symbolic_size("input", input))
    return _with_data(input, data, batch)


def bsr_dense_mm(bsr: BSR, dense: jax.Array | np.ndarray) -> jax.Array:
    """Computes `bsr @ dense`.

    Args:
      bsr: [..., M, K], of a floating-point dtype.
      dense: [..., K, N], of the same dtype. Rows that no stored block meets are not read, so their
        NaNs do not spread.

    Returns:
      A dense array [..., M, N] of that dtype, with the broadcast batch shape.

    Raises:
      ValueError: If the shapes or the dtypes do not match.
    """
    check_shapes("bsr", bsr)
    check_matrices(dense=dense)
    check_dtypes(bsr=bsr, dense=dense)
    if dense.shape[-2] != bsr.shape[-1]:
        raise mismatch("dense must have a row for each of bsr's columns", bsr=bsr, dense=dense)
    common_batch(bsr=bsr, dense=dense)
    problem = SparseProduct(
        pattern_of(bsr),
        operands=(bsr.data, None, dense),
        wanted=LEFT,
        has_groups=False,
        flipped=(False, False),
        scale=ONE,
    )
    return run(problem, _checks.symbolic_size(2, dense=dense) or _symbolic_size("bsr", bsr))


def bsr_softmax(input: BSR, max_row_nnz: int | None = None) -> BSR:
    """Computes the softmax of each row over its stored elements.

    Args:
      input: The logits, [..., M, N], of a floating-point dtype. A stored zero is a logit of 0, and
        -inf hides its element.
      max_row_nnz: PyTorch's bound on a row's stored elements. It makes no difference here: a row of
        any length is right.

    Returns:
      A BSR with `input`'s pattern and dtype. A row of only -inf gives zeros.

    Raises:
      ValueError: If `input` is not a BSR of floats.
    """
    check_shapes("input", input)
    check_dtypes(input=input)
    if max_row_nnz is not None:
        _checks.integers("max_row_nnz", max_row_nnz, 0, 2**63)
    data = run(SparseSoftmax(pattern_of(input), input.data, ONE), _symbolic_size("input", input))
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
