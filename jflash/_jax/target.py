"""What a program is lowered for. Tracers do not tell that, so all that depends on it waits."""

import functools
import math
import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from jflash._jax import internals
from jflash._jax.internals import custom_partitioning


class Target(NamedTuple):
    """The platform and the devices of a program.

    Attributes:
      platform: The compiler's: "cpu", "cuda", "rocm" or "tpu".
      size: How many devices share the program.
      assigned: Those devices, if JAX has told them. See `request_for_devices`.
      available: The devices of this platform that the program could be for. There may be none.
      model: The `jax.sharding.AbstractDevice` that the program's mesh names, if any.
      is_exported: Whether the program is for `jax.export`.
    """

    platform: str
    size: int = 1
    assigned: tuple[internals.JaxDevice, ...] = ()
    available: tuple[internals.JaxDevice, ...] = ()
    model: Any = None
    is_exported: bool = False

    @classmethod
    def of(
        cls, context: internals.LoweringRuleContext, platform: str | None, mesh: AbstractMesh
    ) -> "Target":
        """From a lowering rule's context, its platform if it has one, and its operands' mesh."""
        program = internals.Lowering.of(context)
        platform = platform or program.platform
        kind = device_platform(platform)
        # A program for another platform than its arrays' still has their client and devices.
        is_own = program.client is not None and program.client.platform == kind
        models = mesh.abstract_device, jax.sharding.get_abstract_mesh().abstract_device
        return cls(
            platform,
            program.size,
            tuple(x for x in program.devices if x.platform == kind),
            tuple(program.client.devices()) if is_own else devices_of(platform),
            next((x for x in models if x is not None and _platform_of(x) == kind), None),
            program.is_exported,
        )


def mesh_in(context: internals.LoweringRuleContext, size: int) -> AbstractMesh:
    """That of a program's arguments or results, or else one with a single axis.

    Types have no mesh if only `jax.jit` was told the shardings.
    """
    for attributes in internals.signature_attributes(context):
        for axes in re.findall(r"mesh<\[(.+?)\]", attributes):
            sizes = {axis: int(n) for axis, n in re.findall(r'"(.+?)"=(\d+)', axes)}
            if math.prod(sizes.values()) == size:
                return _auto_mesh(sizes)
    return _auto_mesh({"devices": size})


def _auto_mesh(sizes: dict[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def device_platform(platform: str) -> str:
    """What the devices of a compiler's platform call theirs."""
    return "gpu" if platform in ("cuda", "rocm") else platform


def _platform_of(model: AbstractDevice) -> str:
    return "gpu" if "NVIDIA" in model.device_kind else device_platform(model.platform)


@functools.cache
def devices_of(platform: str) -> tuple[internals.JaxDevice, ...]:
    try:
        return tuple(jax.devices(platform))
    except RuntimeError:
        return ()


def request_for_devices() -> Any:
    """A jaxpr that makes JAX tell a lowering its devices, if it is among an equation's parameters.

    It is None unless the GPUs differ, as JAX then refuses programs on an abstract mesh.
    """
    return _needs_devices() if len({x.device_kind for x in devices_of("cuda")}) > 1 else None


@functools.cache
def _needs_devices() -> Any:
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(lambda *_: None, sharding_rule="i -> i")
    with use_abstract_mesh(AbstractMesh((), ())):
        return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32"))
