"""Finds the kind of device that a call runs on."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from jflash._backends.base import Device
from jflash._jax import internals
from jflash._jax.internals import get_default_device
from jflash._jax.target import Target, device_platform

#: The Hopper kernels run on any H100 or H200, and this decides only how many blocks they have.
ANY_HOPPER = Device("gpu", "NVIDIA H100", 90, 132)

#: The models of each compute capability. The first that matches counts.
_MODELS = {
    120: r"RTX 50[5-9]0|RTX PRO \d+",
    103: r"\bG?B300\b",
    100: r"\bG?B[12]00\b",
    90: r"\bG?H(100|200|800|20)\b",
    89: r"\bL(4|20|40S?)\b|RTX 40[5-9]0|\bAda\b",
    86: r"\bA(2|10G?|16|40)\b|RTX (30[5-9]0|A\d+)",
    80: r"\bA(30|100|800)\b",
}
#: The multiprocessors of the cards that errors list. Other models count as having an H100's.
_CORES = {
    **{"T4": 40, "V100": 80, "A30": 56, "A100": 108, "A10": 72, "A10G": 80, "A40": 84},
    **{"RTX 3090": 82, "RTX A6000": 84, "L4": 58, "L40": 142, "L40S": 142, "RTX 4090": 128},
    **{"H20": 78, "H100": 132, "H100 PCIe": 114, "H200": 132, "GH200": 132},
    **{"B200": 148, "B300": 148, "RTX 5090": 170, "RTX PRO 6000": 188},
}


@dataclasses.dataclass(frozen=True)
class Undecided(Device):
    """An NVIDIA GPU whose model the program does not tell. `kind` says why not.

    Attributes:
      is_absent: Whether this machine has no GPU. If not, it has several kinds.
    """

    is_absent: bool = False


def device_of(where: Target | Sequence[Any]) -> Device:
    """That of a program that is being lowered. For arrays, the one that they suggest."""
    return _of_target(where) if isinstance(where, Target) else _of_arrays(where)


def parse_device(device: object) -> Device:
    """From one of JAX's devices, or from a name such as "h100" or "NVIDIA A100-SXM4-80GB"."""
    if isinstance(device, jax.Device):
        return _describe(device)
    if not isinstance(device, str):
        raise TypeError(f"device must be a name such as 'H100', or a jax.Device, got {device!r}")
    if re.match(r"cpu$|tpu", device, re.I):
        return Device(device[:3].lower(), device)
    words = re.sub(r"[\s_-]+", " ", device.upper())
    words = re.sub(r"(RTX ?|^)(?=A?\d{4})", "RTX ", words)
    cards = [x for x in _CORES if set(x.upper().split()) <= set(words.split())]
    if not (cards or _capability_of(words)):
        raise ValueError(
            f"device must be 'cpu', 'tpu', a jax.Device, or a card such as {', '.join(_CORES)}, "
            f"got {device!r}"
        )
    cores = _CORES[max(cards, key=len)] if cards else ANY_HOPPER.cores
    return Device("gpu", device, _capability_of(words), cores, is_hypothetical=True)


def _of_target(target: Target) -> Device:
    if target.platform != "cuda":
        kind = target.available[0].device_kind if target.available else target.platform
        return Device(device_platform(target.platform), kind)
    found = set(map(_describe, target.assigned or target.available))
    is_for_these = target.assigned and not target.is_exported
    if target.model is not None and not is_for_these:
        return _of_model(target.model, target.available)
    if len({each.capability for each in found}) > 1:
        kinds = " and ".join(sorted({each.kind for each in found}))
        return Undecided("gpu", f"it may run on {kinds}")
    nothing = Undecided("gpu", "it is lowered for CUDA on a machine without a GPU", is_absent=True)
    return min(found, key=lambda each: (each.cores, each.kind), default=nothing)


def _of_arrays(arrays: Sequence[Any]) -> Device:
    """The device that they are committed to, else that of their mesh, else JAX's default."""
    for x in arrays:
        if isinstance(x, internals.Tracer) or not getattr(x, "committed", True):
            continue
        sharding = getattr(x, "sharding", None)
        if sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            return _describe(min(sharding.device_set, key=lambda device: device.id))
    default = get_default_device()
    meshes = [*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()]
    model = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    return _describe(default) if model is None else _of_model(model, [default])


def _of_model(model: AbstractDevice, devices: Sequence[Any]) -> Device:
    """A mesh may name a model that is not among these devices, to compile for another machine."""
    kind = model.device_kind
    if same := [each for each in devices if each.device_kind == kind]:
        return _describe(same[0])
    platform = "gpu" if "NVIDIA" in kind else device_platform(model.platform)
    return Device(platform, kind, _capability_of(kind), model.num_cores or ANY_HOPPER.cores)


def _describe(device: internals.JaxDevice) -> Device:
    # AMD's GPUs give a name such as "gfx942", and those of a mere topology may give nothing.
    kind = device.device_kind
    digits = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    capability = int("".join(digits.groups())) if digits else _capability_of(kind)
    cores = getattr(device, "core_count", ANY_HOPPER.cores if capability else 1)
    return Device(device.platform, kind, capability, cores)


def _capability_of(kind: str) -> int:
    return next((x for x, models in _MODELS.items() if re.search(models, kind, re.I)), 0)
