"""What this machine has: its devices and its packages."""

import functools
import importlib.metadata
import os
import pathlib
import platform
import re
from collections.abc import Iterable

import jax

import jflash


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def hardware() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{jax.device_count()} x {device.device_kind}"
    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{cores()} cores of {model[1] if model else platform.machine()}"


def device_memory() -> int | None:
    """How many bytes JAX may take of a GPU."""
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit")


def has_hopper() -> bool:
    x = jax.ShapeDtypeStruct((1, 4096, 1, 64), "bfloat16")
    return jflash.explain(x, x, x).implementation == "hopper"


@functools.cache
def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def missing(packages: Iterable[str]) -> list[str]:
    return [package for package in packages if version(package) is None]


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Those of jflash, JAX and these packages, and of the libraries under them on a GPU."""
    names = ["jax", *sorted(set(packages))]
    if jax.default_backend() == "gpu":
        names += ["nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "triton"]
    found = {name: number for name in names if (number := version(name))}
    return {"jflash": jflash.__version__} | found
