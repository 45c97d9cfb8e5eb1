"""Chooses the back end that serves a call, once its program is lowered."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jflash._backends.base import Backend, Device, SparseBackend
from jflash._backends.devices import ANY_HOPPER, Undecided, device_of
from jflash._backends.hopper import Hopper
from jflash._backends.triton import Triton, missing_package
from jflash._backends.xla import Xla, warn_of_xla
from jflash._problem import Sizes
from jflash._target import Target
from jflash._terms import Terms

NAMES = Hopper.name, Triton.name, Xla.name

_NOT_EXPORTED = "jax.export refuses the triton kernels"


class Choice(NamedTuple):
    """The back end that serves, and why each that comes before it does not."""

    backend: Backend
    rejected: dict[str, str]
    device: Device


@dataclasses.dataclass(frozen=True)
class Deferred:
    """A choice that waits for the device.

    Attributes:
      decide: Gives the back end, from the arguments, the device, and whether it is for export.
      arguments: They describe the call.
      refusal: Why the call has only types, and cannot be lowered.
      locate: Finds the device.
      has_x64: The caller's setting, which may have ended by then.
    """

    decide: Callable[..., Any]
    arguments: tuple[Hashable, ...]
    refusal: str | None = None
    locate: Callable[[Target], Device] = dataclasses.field(default_factory=lambda: device_of)
    has_x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    def __call__(self, target: Target) -> Any:
        if self.refusal is not None:
            raise ValueError(self.refusal)
        return self.decide(*self.arguments, self.locate(target), target.is_exported)

    def given(self, *more: Hashable, refusal: str | None) -> "Deferred":
        return dataclasses.replace(self, arguments=self.arguments + more, refusal=refusal)


def check_implementation(implementation: Any) -> None:
    if implementation is not None and not (
        isinstance(implementation, str) and implementation in NAMES
    ):
        raise ValueError(
            f"implementation must be None or one of {list(NAMES)}, got {implementation!r}"
        )


def choose(
    implementation: str | None,
    sizes: Sizes,
    dtype: Any,
    terms: Terms,
    device: Device,
    is_exported: bool = False,
) -> Choice:
    if isinstance(device, Undecided) and implementation != Xla.name:
        # What XLA must serve on this card, it must serve on all.
        choice = choose(implementation, sizes, dtype, terms, ANY_HOPPER, is_exported)
        if choice.backend.name == Xla.name or (implementation == Hopper.name and device.is_absent):
            return choice
        names = "'hopper' or 'xla'" if device.is_absent else "'xla'"
        raise _cannot_tell(device, f", or give attention implementation={names}")
    hopper, triton, xla = Hopper(device), Triton(device), Xla(device)

    def why_not(backend: Backend) -> str | None:
        return backend.unsupported(sizes, dtype, terms)

    if implementation is not None:
        backends: list[Backend] = [hopper, triton, xla]
        named = backends[NAMES.index(implementation)]
        if reason := why_not(named):
            raise ValueError(f"implementation={implementation!r} cannot serve this call: {reason}")
        return Choice(named, {}, device)
    not_hopper = why_not(hopper)
    if not_hopper is None and (not _is_short(sizes) or is_exported or why_not(triton)):
        return Choice(hopper, {}, device)
    rejected = {"hopper": not_hopper or "Triton is faster on sequences this short"}
    if not_triton := why_not(triton) or _NOT_EXPORTED * is_exported:
        return Choice(xla, rejected | {"triton": not_triton}, device)
    return Choice(triton, rejected, device)


def choose_sparse(dtype: Any, device: Device, is_exported: bool) -> SparseBackend:
    is_undecided = isinstance(device, Undecided)
    reason = Triton(ANY_HOPPER if is_undecided else device).cannot_compile(dtype, "the data")
    if not (reason := reason or missing_package() or _NOT_EXPORTED * is_exported):
        if is_undecided:
            raise _cannot_tell(device)
        return Triton(device)
    if device.platform == "gpu":
        warn_of_xla(f"triton cannot serve: {reason}")
    return Xla(device)


def _cannot_tell(device: Device, or_else: str = "") -> ValueError:
    return ValueError(
        f"jflash cannot tell which GPU this program is for, as {device.kind}. Put it on GPUs of "
        "one kind, or name the model as the abstract_device of a jax.sharding.AbstractMesh"
        f"{or_else}"
    )


def _is_short(sizes: Sizes) -> bool:
    """Whether most of the Hopper kernels' larger tiles would be empty."""
    return max(sizes.T, sizes.S) <= 64 and max(sizes.H, sizes.Hv) <= 32
