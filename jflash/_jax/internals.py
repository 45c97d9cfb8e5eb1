"""Every name of JAX's core that jflash uses and JAX does not promise to keep.

When a release moves one, this is the file to mend. The rest of the package imports them from here,
and the Mosaic GPU kernels have a file like this for Pallas.
"""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr, max_dim, min_dim
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_default_device
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxprs_in_params,
    new_jaxpr_eqn,
    no_effects,
    primitives,
)
from jax.extend.random import threefry2x32_p
from jax.interpreters.ad import (
    Zero,
    defjvp,
    deflinear2,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
    zeros_like_aval,
)
from jax.interpreters.batching import defvectorized, fancy_primitive_batchers
from jax.interpreters.mlir import LoweringRuleContext, ShardingContext, lower_fun, register_lowering
from jax.interpreters.partial_eval import (
    custom_partial_eval_rules,
    partial_eval_jaxpr_custom_rules,
)
from jax.sharding import Mesh

if TYPE_CHECKING:
    from jax.experimental.sparse import BCSR

__all__ = [
    "ClosedJaxpr",
    "DebugInfo",
    "Jaxpr",
    "JaxprEqn",
    "Layout",
    "Literal",
    "LoweringRuleContext",
    "Primitive",
    "ShapedArray",
    "SymbolicZero",
    "Tracer",
    "Var",
    "Zero",
    "custom_partial_eval_rules",
    "custom_partitioning",
    "defjvp",
    "deflinear2",
    "defvectorized",
    "eval_context",
    "eval_jaxpr",
    "fancy_primitive_batchers",
    "get_default_device",
    "instantiate_zeros",
    "is_undefined_primal",
    "jaxprs_in_params",
    "lower_fun",
    "max_dim",
    "min_dim",
    "new_jaxpr_eqn",
    "no_effects",
    "partial_eval_jaxpr_custom_rules",
    "primitive_jvps",
    "primitive_transposes",
    "register_lowering",
    "set_xla_metadata",
    "threefry2x32_p",
    "with_layout_constraint",
    "zero_from_primal",
    "zeros_like_aval",
]

#: One of `jax.devices()`. Type checkers cannot see into its class, which is compiled.
JaxDevice: TypeAlias = Any
Key = TypeVar("Key")


def bcsr_class() -> "type[BCSR]":
    """JAX's sparse matrix. Its package is slow to import."""
    from jax.experimental.sparse import BCSR

    return BCSR


def own_attention() -> Any:
    """`jax.nn.dot_product_attention` as JAX defines it. A program may have rebound that name."""
    return jax.nn.get_scaled_dot_general_config.__globals__["dot_product_attention"]


def public_primitives() -> Iterator[Primitive]:
    """All that JAX exports by name."""
    for namespace in (primitives, jax.lax, jax.lax.linalg, jax.custom_derivatives):
        yield from (x for x in vars(namespace).values() if isinstance(x, Primitive))


def setting(context_manager: Any) -> Any:
    """The present value of one of JAX's options, such as `jax.enable_x64`."""
    return context_manager.value


def nonzero(tangents: dict[Key, Any]) -> dict[Key, Any]:
    """Without those that a `jax.custom_jvp` rule gets as symbolic zeros."""
    return {key: x for key, x in tangents.items() if not isinstance(x, SymbolicZero)}


def zero_tangent(x: jax.Array) -> Zero:
    return Zero(jax.typeof(x).to_tangent_aval())


def varying_axes_of(array_type: Any) -> frozenset[Hashable]:
    """Inside `jax.shard_map`, the mesh axes over which an array of this type varies."""
    return array_type.mat.varying


class Lowering(NamedTuple):
    """What JAX knows of a program while it lowers it.

    Attributes:
      platform: The first that it is lowered for: "cpu", "cuda", "rocm" or "tpu".
      size: How many devices share it.
      devices: Those devices, if JAX has told them.
      client: The runtime that holds its arrays, or None.
      is_exported: Whether it is for `jax.export`.
    """

    platform: str
    size: int
    devices: tuple[JaxDevice, ...]
    client: Any
    is_exported: bool

    @classmethod
    def of(cls, context: LoweringRuleContext) -> "Lowering":
        module: Any = context.module_context
        axes = module.axis_context
        if hasattr(axes, "mesh"):  # Inside `jax.shard_map`.
            size = axes.mesh.size
            devices = tuple(axes.mesh.devices.flat) if isinstance(axes.mesh, Mesh) else ()
        else:
            size = axes.num_devices
            devices = tuple(axes.device_assignment or ())
        platform = (context.platforms or module.platforms)[0]
        return cls(platform, size, devices, module.backend, module.lowering_parameters.for_export)


def signature_attributes(context: LoweringRuleContext) -> Iterator[str]:
    """The MLIR attributes of the program's arguments and results, which hold their shardings."""
    module: Any = context.module_context.module
    for function in module.body.operations:
        for name in ("arg_attrs", "res_attrs"):
            if name in function.attributes:
                yield str(function.attributes[name])


def on_devices(
    context: LoweringRuleContext, devices: tuple[JaxDevice, ...], callbacks: list[Any]
) -> LoweringRuleContext:
    """A context in which `custom_partitioning` finds devices, and adds to `callbacks`."""
    module = context.module_context
    module.add_keepalive(callbacks)
    axes = ShardingContext(len(devices), devices)
    return context.replace(module_context=module.replace(axis_context=axes, keepalives=callbacks))
