"""Every name of Pallas, Mosaic GPU and MLIR that the kernels use. JAX may change any of them.

The kernels import `pl`, `plgpu` and the rest from here. Each stands for the module of its usual
alias, but gives only the names that are listed for it, and a test looks each of those up.
"""

import dataclasses
import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class ListedModule:
    """Some names of a module, which is imported on first use.

    Attributes:
      path: The module's full name.
      names: "Layout.WGMMA" gives `Layout`, and says which of its members is used.
    """

    path: str
    names: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        return getattr(_module_with(name, self), name)


@functools.cache
def _module_with(name: str, module: ListedModule) -> ModuleType:
    if not any(name == listed.partition(".")[0] for listed in module.names):
        raise AttributeError(f"{module.path}.{name} is not listed in {__name__}")
    return importlib.import_module(module.path)


if TYPE_CHECKING:
    from jax.experimental import pallas as pl
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith, llvm, memref, vector
    from jaxlib.mlir.dialects import math as math_dialect
else:
    pl = ListedModule("jax.experimental.pallas", ("Slice", "ds", "run_state", "when"))
    plgpu = ListedModule(
        "jax.experimental.pallas.mosaic_gpu",
        (
            "Barrier",
            "CompilerParams",
            "Layout.WGMMA.reduce",
            "Layout.WG_SPLAT",
            "LoweringSemantics.Lane",
            "OOBFillMode.PROMISE_IN_BOUNDS",
            "RefType",
            "SMEM",
            "ShapeDtypeStruct",
            "SwizzleTransform",
            "barrier_arrive",
            "barrier_wait",
            "broadcasted_iota",
            "commit_smem",
            "copy_gmem_to_smem",
            "copy_smem_to_gmem",
            "inline_mgpu",
            "kernel",
            "layout_cast",
            "load",
            "set_max_registers",
            "wait_smem_to_gmem",
            "warp_map",
        ),
    )
    mgpu = ListedModule(
        "jax.experimental.mosaic.gpu",
        (
            "FragmentedArray.splat",
            "FragmentedArray.store_untiled",
            "WGMMA_LAYOUT.registers_shape",
            "bytewidth",
            "c",
            "thread_idx",
            "warpgroup_barrier",
        ),
    )
    ir = ListedModule(
        "jaxlib.mlir.ir",
        (
            "F32Type.get",
            "IndexType.get",
            "IntegerType.get_signless",
            "MemRefType.get_strides_and_offset",
            "Type.parse",
            "Value",
            "VectorType.get",
        ),
    )
    arith = ListedModule(
        "jaxlib.mlir.dialects.arith",
        ("addi", "andi", "extui", "index_cast", "muli", "ori", "shrui"),
    )
    llvm = ListedModule(
        "jaxlib.mlir.dialects.llvm",
        ("StructType.get_literal", "bitcast", "extractvalue", "inline_asm", "intr_fma"),
    )
    math_dialect = ListedModule(
        "jaxlib.mlir.dialects.math",
        ("ceil", "cos", "erf", "expm1", "floor", "log", "log1p", "powf", "sin", "tanh"),
    )
    memref = ListedModule(
        "jaxlib.mlir.dialects.memref",
        ("extract_aligned_pointer_as_index", "extract_strided_metadata", "load"),
    )
    vector = ListedModule("jaxlib.mlir.dialects.vector", ("extract", "from_elements"))

__all__ = [
    "arith",
    "fragmented_array",
    "ir",
    "llvm",
    "math_dialect",
    "memref",
    "mgpu",
    "pl",
    "plgpu",
    "read_only_ref_type",
    "vector",
]


def fragmented_array(
    registers: np.ndarray, layout: Any, is_signed: bool | None = None
) -> "mgpu.FragmentedArray":
    """An array made of these registers. Mosaic GPU has only private arguments for that."""
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def read_only_ref_type() -> "plgpu.RefType":
    """JAX 0.12 assumes that inline code writes to its references, and refuses that for an input."""
    return plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
