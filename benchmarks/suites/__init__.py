"""The suites. Each is a module whose `cases()` lists its cases without making their arrays."""

import importlib
from typing import Literal, NamedTuple

import jax

from benchmarks import machine
from benchmarks.case import Case


class Suite(NamedTuple):
    """A module, the device that its sizes are for, and the distributions that it imports."""

    module: str
    device: Literal["cpu", "gpu", "hopper"]
    packages: tuple[str, ...] = ()

    def cases(self) -> list[Case]:
        return importlib.import_module(self.module).cases()

    def why_not_here(self) -> str | None:
        if lacking := machine.missing(self.packages):
            return f"needs {' and '.join(lacking)}"
        if self.device == "cpu":
            return None if jax.default_backend() == "cpu" else "needs JAX_PLATFORMS=cpu"
        if jax.default_backend() != "gpu":
            return "needs a GPU"
        if self.device == "hopper" and not machine.has_hopper():
            return "needs the Hopper kernels, on an H100 or H200"
        return None

    def file_stem(self, name: str) -> str:
        """XLA's code for CPUs changes much between releases, so each has results of its own."""
        return f"{name}-jax-{jax.__version__}" if self.device == "cpu" else name


_MODELS = ("flax", "optax", "tqdm")

SUITES = {
    "dense": Suite(f"{__name__}.dense", "gpu"),
    "models": Suite(f"{__name__}.models", "hopper"),
    "drawn": Suite(f"{__name__}.drawn", "hopper"),
    "wide": Suite(f"{__name__}.wide", "hopper"),
    "decoding": Suite(f"{__name__}.decoding", "hopper"),
    "paged": Suite(f"{__name__}.paged", "hopper"),
    "fp8": Suite(f"{__name__}.fp8", "hopper"),
    "mixed": Suite(f"{__name__}.mixed", "hopper"),
    "prefill": Suite(f"{__name__}.prefill", "hopper"),
    "mla": Suite(f"{__name__}.mla", "hopper"),
    "masks": Suite(f"{__name__}.masks", "gpu"),
    "selected": Suite(f"{__name__}.selected", "hopper"),
    "single_keys": Suite(f"{__name__}.single_keys", "hopper"),
    "neighborhood": Suite(f"{__name__}.neighborhood", "hopper"),
    "additive": Suite(f"{__name__}.additive", "hopper"),
    "terms": Suite(f"{__name__}.terms", "hopper"),
    "relative": Suite(f"{__name__}.relative", "hopper"),
    "max_logits": Suite(f"{__name__}.max_logits", "hopper"),
    "tangents": Suite(f"{__name__}.tangents", "gpu"),
    "hvp": Suite(f"{__name__}.hvp", "gpu"),
    "triton": Suite(f"{__name__}.triton", "gpu"),
    "sparse": Suite(f"{__name__}.sparse", "gpu"),
    "llama": Suite(f"{__name__}.llama", "hopper", _MODELS),
    "ring": Suite(f"{__name__}.ring", "gpu"),
    "training": Suite(f"{__name__}.training", "hopper", _MODELS),
    "scaling": Suite(f"{__name__}.scaling", "gpu"),
    "cpu": Suite(f"{__name__}.cpu", "cpu"),
}
