"""Triton's block-sparse softmax and matmul. Each head is a group of one `Pattern`."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks
from jflash.sparse._kernels import run
from jflash.sparse._operands import check_dtypes, mismatch
from jflash.sparse._problem import (
    BLOCKS,
    LEFT,
    ONE,
    RIGHT,
    BlockGrid,
    Pattern,
    SparseProduct,
    SparseSoftmax,
)


class _Operation:
    """Equal to any other of its class that was made from the same arguments."""

    layout: np.ndarray
    block: int

    def _set(self, layout: Any, block: Any, **options: Any) -> Self:
        layout = _checks.array_of("layout", layout, "integers or booleans", jnp.integer, jnp.bool_)
        if not _checks.is_concrete(layout):
            raise TypeError("layout must be concrete, as it decides shapes: keep it out of jax.jit")
        if layout.ndim != 3:
            raise ValueError(f"layout must be [heads, rows, columns], got shape {layout.shape}")
        layout = np.asarray(layout)
        if layout.dtype != bool:
            _checks.integers("layout", layout, 0, 1)
        fields = {"block": int(_checks.static_int("block", block, 1))} | options
        stored = np.packbits(layout).tobytes()
        vars(self).update(fields, layout=layout != 0, _key=(layout.shape, stored, *fields.values()))
        self.layout.flags.writeable = False
        return self

    def __setattr__(self, name: str, _: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"{name} cannot change: make a new operation")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other)["_key"] == vars(self)["_key"]

    def __hash__(self) -> int:
        return hash(vars(self)["_key"])

    @functools.cached_property
    def _pattern(self) -> Pattern:
        H, R, C = self.layout.shape
        indptr = np.pad(self.layout.sum(2).cumsum(), (1, 0))
        sizes = BlockGrid(H, R, C, self.block, self.block)
        return Pattern(indptr.astype(np.int32), self.layout.nonzero()[2].astype(np.int32), sizes)

    def _check_packed(self, name: str, x: Any) -> None:
        wanted = self._pattern.entries, self.block, self.block
        if not isinstance(x, _checks.ARRAY_TYPES) or x.shape[1:] != wanted:
            form = f"[Z, {', '.join(map(str, wanted))}]"
            raise ValueError(f"{name} must be packed, {form}, got {_checks.brief(x)}")

    def _check_dense(self, name: str, x: Any) -> None:
        if not isinstance(x, _checks.ARRAY_TYPES) or x.ndim != 4 or x.shape[1] != len(self.layout):
            form = f"[Z, {len(self.layout)}, rows, columns]"
            raise ValueError(f"{name} must be dense, {form}, got {_checks.brief(x)}")

    @property
    def _sides(self) -> tuple[int, int]:
        """Those of each head's sparse matrix."""
        return self.layout.shape[1] * self.block, self.layout.shape[2] * self.block


class softmax(_Operation):
    """The softmax of each row over its stored blocks. It is hashable, so it may be static.

    Args:
      layout: [H, R, C], of zeros and ones.
      block: The side of a block.
      is_dense: Triton's promise that no row has a gap. It makes no difference.
    """

    def __init__(self, layout: ArrayLike, block: int, is_dense: bool = False) -> None:
        self._set(layout, block, is_dense=_checks.flag("is_dense", is_dense))

    def __call__(
        self,
        a: ArrayLike,
        *,
        scale: ArrayLike = 1.0,
        rel_logits: ArrayLike | None = None,
        is_causal: bool = False,
    ) -> jax.Array:
        """The softmax of a packed array, packed. m and n are an element's row and column.

        Args:
          a: The logits.
          scale: Multiplies `a`. It may be traced and differentiated.
          rel_logits: [Z or 1, H or 1, R * block, E]. Entry E - 1 - m + n of row m, where there is
            one, is added after the scale.
          is_causal: Whether n > m is hidden. A row that sees nothing gives zeros.
        """
        self._check_packed("a", a)
        check_dtypes(a=a)
        if rel_logits is not None:
            self._check_relative(rel_logits, a)
            rel_logits = rel_logits if 0 not in np.shape(rel_logits) else None
        if isinstance(scale, _checks.ARRAY_TYPES) and scale.size == 1:
            scale = scale.reshape(())
        factor = _checks.factor("scale", scale, jnp.result_type(a))
        problem = SparseSoftmax(
            self._pattern, a, factor, rel_logits, _checks.flag("is_causal", is_causal)
        )
        return run(problem, _checks.symbolic_size(3, rel_logits=rel_logits))

    def _check_relative(self, x: Any, a: Any) -> None:
        Z = a.shape[0]
        H = len(self.layout)
        M = self._sides[0]
        has_rows = isinstance(x, _checks.ARRAY_TYPES) and x.ndim == 4 and x.shape[2] == M
        if not has_rows or x.shape[0] not in (1, Z) or x.shape[1] not in (1, H):
            form = f"[{Z} or 1, {H} or 1, {M}, E]"
            raise ValueError(f"rel_logits must be {form}, got {_checks.brief(x)}")
        check_dtypes(a=a, rel_logits=x)


class matmul(_Operation):
    """c = a @ b, one of which is packed. It is hashable, so it may be static.

    Args:
      layout: [H, R, C], of zeros and ones. It describes the packed array as it is stored.
      block: The side of a block.
      mode: "sdd", "dsd" or "dds": which of c, a and b is sparse. The others are dense,
        [Z, H, rows, columns].
      trans_a: Whether a is stored as its transpose.
      trans_b: Whether b is stored as its transpose.
      trans_c: Whether c is stored as its transpose.
    """

    mode: str
    trans_a: bool
    trans_b: bool
    trans_c: bool

    def __init__(
        self,
        layout: ArrayLike,
        block: int,
        mode: str,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        if not isinstance(mode, str) or mode not in ("sdd", "dsd", "dds"):
            raise _UnknownMode(f"mode must be 'sdd', 'dsd' or 'dds', got {mode!r}")
        flags = {"trans_a": trans_a, "trans_b": trans_b, "trans_c": trans_c}
        self._set(layout, block, mode=mode, **{x: _checks.flag(x, flags[x]) for x in flags})

    def __call__(self, a: ArrayLike, b: ArrayLike) -> jax.Array:
        arrays: dict[str, Any] = {"c": None, "a": a, "b": b}
        sparse = "cab"[self.mode.index("s")]
        for name in "ab":
            (self._check_packed if name == sparse else self._check_dense)(name, arrays[name])
        check_dtypes(a=a, b=b)
        if np.shape(a)[0] != np.shape(b)[0]:
            raise mismatch("a and b must have the same batch size", a=a, b=b)

        # Each array's last two axes, as stored, in c[m, n] = a[m, k] @ b[k, n].
        stored = {"c": ("mn", self.trans_c), "a": ("mk", self.trans_a), "b": ("kn", self.trans_b)}
        axes = {
            name: x[::-1] if is_transposed else x for name, (x, is_transposed) in stored.items()
        }
        sizes = dict(zip(axes[sparse], self._sides, strict=True))
        for name in "ab".replace(sparse, ""):
            for axis, size in zip(axes[name], arrays[name].shape[-2:], strict=True):
                if sizes.setdefault(axis, size) != size:
                    which = "rows" if axis == axes[name][0] else "columns"
                    rule = f"for this layout and these flags, {name} needs {sizes[axis]} {which}"
                    raise mismatch(rule, a=a, b=b)

        dense = [next(x for x in axes if x != sparse and side in axes[x]) for side in axes[sparse]]
        left, right = (axes[x][1] in axes[sparse] for x in dense)
        roles = dict(zip((sparse, *dense), (BLOCKS, LEFT, RIGHT), strict=True))
        operands: Any = tuple(arrays[name] for name in roles)
        problem = SparseProduct(self._pattern, operands, roles["c"], True, (left, right), ONE)
        return run(problem, _checks.symbolic_size(3, a=a, b=b))


class _UnknownMode(NotImplementedError, ValueError):
    """Triton raises the first, and the rest of jflash would raise the second."""


def pack(dense: ArrayLike, layout: ArrayLike, block: int) -> jax.Array:
    """The stored blocks of [Z, H, R * block, C * block], as [Z, nnz, block, block]."""
    blocks = _Operation()._set(layout, block)
    blocks._check_dense("dense", dense)
    if np.shape(dense)[2:] != blocks._sides:
        raise ValueError(f"dense must end in {blocks._sides}, got shape {np.shape(dense)}")
    Z, *_ = np.shape(dense)
    H, R, C = blocks.layout.shape
    h, r, c = blocks.layout.nonzero()
    return jnp.reshape(dense, (Z, H, R, block, C, block))[:, h, r, :, c].swapaxes(0, 1)


def unpack(packed: ArrayLike, layout: ArrayLike, block: int) -> jax.Array:
    """The inverse of `pack`, with zeros in the absent blocks."""
    blocks = _Operation()._set(layout, block)
    blocks._check_packed("packed", packed)
    Z, *_ = np.shape(packed)
    H, R, C = blocks.layout.shape
    h, r, c = blocks.layout.nonzero()
    grid = jnp.zeros_like(packed, shape=(Z, H, R, block, C, block))
    return grid.at[:, h, r, :, c].set(jnp.swapaxes(packed, 0, 1)).reshape(Z, H, *blocks._sides)
