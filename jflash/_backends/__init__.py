"""Chooses the back end that serves a call."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

from jflash._backends.base import Backend, Device, SparseBackend
from jflash._backends.hopper import Hopper
from jflash._backends.triton import Triton, missing_package
from jflash._backends.xla import Xla, warn_of_xla
from jflash._problem import Sizes
from jflash._terms import Terms

#: The models of each compute capability. The first that matches counts.
_MODELS = {
    120: r"RTX 50[5-9]0|RTX PRO \w+ Blackwell",
    103: r"\bG?B300\b",
    100: r"\bG?B[12]00\b",
    90: r"\bG?H(100|200|800|20)\b",
    89: r"\bL(4|20|40S?)\b|RTX 40[5-9]0|\bAda\b",
    86: r"\bA(2|10G?|16|40)\b|RTX (30[5-9]0|A\d+)",
    80: r"\bA(30|100|800)\b",
}


class Choice(NamedTuple):
    """The back end that serves, and why each that comes before it does not."""

    backend: Backend
    rejected: dict[str, str]
    device: Device


def choose(implementation: str | None, query: Any, key: Any, value: Any, terms: Terms) -> Choice:
    device, sizes = device_of((query, key, value)), Sizes.of(query, key, value)
    is_named = implementation is not None
    hopper, triton, xla = Hopper(device, is_named), Triton(device, is_named), Xla(device)

    def why_not(backend: Backend) -> str | None:
        return backend.unsupported(sizes, query.dtype, terms)

    if is_named:
        backends: list[Backend] = [hopper, triton, xla]
        names = [each.name for each in backends]
        if implementation not in names:
            raise ValueError(
                f"implementation must be None or one of {names}, got {implementation!r}"
            )
        named = backends[names.index(implementation)]
        if reason := why_not(named):
            raise ValueError(f"implementation={implementation!r} cannot serve this call: {reason}")
        return Choice(named, {}, device)
    not_hopper = why_not(hopper)
    if not_hopper is None and (not _is_short(sizes) or why_not(triton)):
        return Choice(hopper, {}, device)
    rejected = {"hopper": not_hopper or "Triton is faster on sequences this short"}
    if not_triton := why_not(triton):
        return Choice(xla, rejected | {"triton": not_triton}, device)
    return Choice(Triton(device, False, for_export=xla if not_hopper else hopper), rejected, device)


def choose_sparse(arrays: Sequence[Any], dtype: Any) -> SparseBackend:
    device = device_of(arrays)
    triton = Triton(device, False, for_export=Xla(device))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    reason = triton.cannot_compile(dtype, "the data") or missing_package()
    if reason and device.platform == "gpu":
        warn_of_xla(f"triton cannot serve: {reason}")
    return Xla(device) if reason else triton


def _is_short(sizes: Sizes) -> bool:
    """Whether most of the Hopper kernels' larger tiles would be empty."""
    return max(sizes.T, sizes.S) <= 64 and max(sizes.H, sizes.Hv) <= 32


def device_of(arrays: Sequence[Any]) -> Device:
    """The device that the arrays are committed to, else that of their mesh, else JAX's default."""
    for x in arrays:
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            return _describe(next(iter(x.devices())))
    default = _describe(get_default_device())
    meshes = [*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()]
    abstract = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), None)
    if abstract is None or abstract.device_kind == default.kind:
        return default
    # A mesh tells only the model, as when compiling ahead of time for another machine.
    kind = abstract.device_kind
    capability = next((x for x, models in _MODELS.items() if re.search(models, kind)), 0)
    platform = "gpu" if "NVIDIA" in kind else abstract.platform
    return Device(platform, kind, capability, abstract.num_cores or 132)


def _describe(device: Any) -> Device:
    # AMD's GPUs give a name such as "gfx942".
    digits = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    capability = int("".join(digits.groups())) if digits else 0
    return Device(device.platform, device.device_kind, capability, getattr(device, "core_count", 1))
