"""Chooses the back end that serves a call, once its program is lowered."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax

from jflash._backends.base import Backend, Device, Pass
from jflash._backends.hopper import Hopper
from jflash._backends.triton import Triton
from jflash._backends.xla import Xla
from jflash._dispatch import devices
from jflash._dispatch.devices import ANY_HOPPER, Undecided
from jflash._jax import internals
from jflash._jax.numbers import is_symbolic
from jflash._jax.target import Target
from jflash._problem.problem import Problem

#: The first that can run all of a program's passes serves it. The last can run any.
BACKENDS: tuple[type[Backend], ...] = (Hopper, Triton, Xla)

TRAINING = Pass.FORWARD, Pass.BACKWARD

Tree = TypeVar("Tree")

_warned_about: set[str] = set()


class Request(NamedTuple):
    """What a back end is chosen for.

    Attributes:
      implementation: The name of the back end that the user asked for, if any.
      problem: With only shapes and dtypes. See `abstract`.
      passes: All that it must run.
    """

    implementation: str | None
    problem: Problem
    passes: tuple[Pass, ...] = (Pass.FORWARD,)


class Choice(NamedTuple):
    """The back end that serves, and why each that comes before it does not."""

    backend: Backend
    rejected: dict[str, str]


class Pairing(NamedTuple):
    """The back end that makes a derivative, and the one that runs the `TRAINING` passes."""

    backend: Backend
    usual: Backend

    @property
    def device(self) -> Device:
        return self.usual.device


@dataclasses.dataclass(frozen=True)
class Deferred:
    """A choice that waits for the device, which is known only when the program is lowered.

    Attributes:
      decide: Gives the back end, from `request`, the device, and whether it is for export.
      request: Describes the call.
      refusal: Why the call has only types, and cannot be lowered.
      locate: Finds the device.
      has_x64: The caller's setting, which may have ended by then.
    """

    decide: Callable[..., Any]
    request: Hashable = None
    refusal: str | None = None
    locate: Callable[[Target], Device] = dataclasses.field(
        default_factory=lambda: devices.device_of
    )
    has_x64: bool = dataclasses.field(default_factory=lambda: internals.setting(jax.enable_x64))

    def __call__(self, target: Target) -> Hashable:
        if self.refusal is not None:
            raise ValueError(self.refusal)
        return self.decide(self.request, self.locate(target), target.is_exported)


def abstract(tree: Tree) -> Tree:
    """With only shapes and dtypes. A symbolic batch runs a few rows at once, and counts as 1."""

    def described(x: jax.Array) -> jax.ShapeDtypeStruct:
        shape = [1 if is_symbolic(size) else size for size in x.shape]
        return jax.ShapeDtypeStruct(shape, jax.typeof(x).dtype)

    return jax.tree.map(described, tree)


def parse_implementation(implementation: object) -> str | None:
    """A back end's name, or None for the fastest. That is what callers of `jax.nn` mean by "cudnn".

    It cannot raise where no kernel serves, as `jax.nn` does: callers catch that error while they
    trace, and the choice is made later.
    """
    names = [*(backend.name for backend in BACKENDS), "cudnn"]
    if implementation is None or (isinstance(implementation, str) and implementation in names):
        return None if implementation == "cudnn" else implementation
    raise ValueError(f"implementation must be None or one of {names}, got {implementation!r}")


def choose(request: Request, device: Device, is_exported: bool = False) -> Choice:
    """Raises if the back end that the request names cannot serve."""
    if isinstance(device, Undecided) and request.implementation != Xla.name:
        return _for_any_card(request, device, is_exported)
    backends = {kind.name: kind(device) for kind in BACKENDS}
    if (name := request.implementation) is not None:
        if reason := _why_not(backends[name], request):
            raise ValueError(f"implementation={name!r} cannot serve this call: {reason}")
        return Choice(backends[name], {})

    def why_not(backend: Backend) -> str | None:
        return _why_not(backend, request) or cannot_export(type(backend), is_exported)

    *kernels, fallback = backends.values()
    is_training = Pass.BACKWARD in request.passes
    rejected: dict[str, str] = {}
    for place, backend in enumerate(kernels):
        reason = why_not(backend)
        later = next((each for each in kernels[place + 1 :] if why_not(each) is None), None)
        if reason is None and later is not None:
            reason = backend.slower(request.problem, is_training)
            backend = backend.with_partner(later)
        if reason is None:
            return Choice(backend, rejected)
        rejected[backend.name] = reason
    return Choice(fallback, rejected)


def backend_for(request: Request, device: Device, is_exported: bool) -> Backend:
    """`choose`, with a warning if that leaves a GPU to XLA."""
    backend, rejected = choose(request, device, is_exported)
    if device.platform == "gpu" and backend.name == Xla.name and rejected:
        warn_of_xla("; ".join(f"{name} cannot serve: {why}" for name, why in rejected.items()))
    return backend


def backends_for_derivative(request: Request, device: Device, is_exported: bool) -> Pairing:
    """For a request with one of the passes after `Pass.BACKWARD`.

    The back end of the forward and the backward pass runs that too, if it can. If not, the others
    are asked, even where the user named the first.
    """
    usual = backend_for(request._replace(passes=TRAINING), device, is_exported)
    if _why_not(usual, request) is None:
        return Pairing(usual, usual)
    unnamed = request._replace(implementation=None)
    return Pairing(backend_for(unnamed, usual.device, is_exported), usual)


def fallback_for(request: Request, device: Device, is_exported: bool) -> Backend:
    """The back end of the derivatives that no kernel makes, for any pass that is a part of one."""
    higher = request._replace(passes=(Pass.HIGHER,))
    return backends_for_derivative(higher, device, is_exported).backend


def cannot_export(backend: type[Backend], is_exported: bool) -> str | None:
    if is_exported and not backend.is_exportable:
        return f"jax.export refuses the {backend.name} kernels"
    return None


def warn_of_xla(reason: str) -> None:
    """Tells whoever has JAX compile a program, once for each reason, that a GPU runs XLA."""
    if reason in _warned_about:
        return
    _warned_about.add(reason)
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("jflash.", "jax.")):
        frame = frame.f_back
        level += 1
    advice = "To accept that, filter this warning, or give attention implementation='xla'."
    warnings.warn(f"jflash runs its slow XLA back end, as {reason}. {advice}", stacklevel=level)


def cannot_tell(device: Undecided, or_else: str = "") -> ValueError:
    return ValueError(
        f"jflash cannot tell which GPU this program is for, as {device.kind}. Put it on GPUs of "
        "one kind, or name the model as the abstract_device of a jax.sharding.AbstractMesh"
        f"{or_else}"
    )


def _why_not(backend: Backend, request: Request) -> str | None:
    if unknown := request.problem.terms.names() - backend.score_terms:
        return f"it takes no {min(unknown)}"
    reasons = (backend.unsupported(request.problem, which) for which in request.passes)
    return next(filter(None, reasons), None)


def _for_any_card(request: Request, device: Undecided, is_exported: bool) -> Choice:
    """What XLA must serve on an H100, it must serve on all. Kernels need to know their card."""
    choice = choose(request, ANY_HOPPER, is_exported)
    is_named_hopper = request.implementation == Hopper.name and device.is_absent
    if choice.backend.name == Xla.name or is_named_hopper:
        return choice
    names = "'hopper' or 'xla'" if device.is_absent else "'xla'"
    raise cannot_tell(device, f", or give attention implementation={names}")
