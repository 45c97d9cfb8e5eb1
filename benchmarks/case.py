"""What a benchmark is made of: a case, its contenders, and their calls."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

if TYPE_CHECKING:
    import torch

GIB = 2**30

Array: TypeAlias = "jax.Array | np.ndarray | torch.Tensor"
#: "both" is forward + backward. Its first result is that of "forward". "backward" starts from
#: what a forward pass has stored, and is checked like "both". "jvp" gives the output and its
#: tangent, "meanflow" adds the output's gradients, and "hvp" is a Hessian-vector product.
Pass: TypeAlias = Literal["forward", "both", "backward", "jvp", "meanflow", "hvp"]
#: "jflash" is the contender that a case is about, and a "variant" is jflash used in another way.
#: A "baseline" does other work for comparison, so its results are not checked.
Role: TypeAlias = Literal["jflash", "variant", "peer", "baseline"]
#: What a contender reports beside its time, such as its temporary memory.
Figures: TypeAlias = dict[str, float | list[float]]

#: Those of a case, unless it names others.
PASSES: tuple[Pass, ...] = ("forward", "both")


class Unsupported(Exception):
    """The contender does not offer this case."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One pass of one contender, compiled and bound to its inputs.

    Attributes:
      run: What is timed.
      results: What is checked, if not the results of `run`.
      layers: How many layers `run` runs. Times are stored for one.
      capture: Records the call as a CUDA graph, and gives the call that replays it.
      device_seconds: Measures the sum of the times of the kernels of one `run`.
    """

    run: Callable[[], Sequence[Array]]
    results: Callable[[], Sequence[Array]] | None = None
    layers: int = 1
    capture: Callable[[], "Call"] | None = None
    device_seconds: Callable[[], float] | None = None
    figures: Figures = dataclasses.field(default_factory=dict)


class Contender(NamedTuple):
    """A way to do a case's work.

    Attributes:
      build: Compiles a pass, or raises `Unsupported`. Other cases are timed only while this is
        paused, so it must leave no long work on the device.
      packages: The distributions that it needs, beside jflash and JAX.
      tolerance: In place of the case's, for a peer that computes in a narrower type by design.
    """

    build: Callable[[Pass], Call]
    role: Role = "peer"
    packages: tuple[str, ...] = ()
    tolerance: float | None = None


class Expected(NamedTuple):
    """The true values of `result[where]`. NaN marks those that are not checked."""

    where: tuple[slice, ...]
    values: np.ndarray


#: Compiles, and returns the function that computes one `Expected` for each of the first results.
Reference: TypeAlias = Callable[[], Callable[[], Sequence[Expected]]]


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of a table. Making one touches no device: its arrays are made when it is built.

    Attributes:
      name: Unique in its suite.
      shape, options: What it computes, in words.
      reference: Or the name of the contender that the others must agree with. None if the
        results cannot be checked.
      flop: The operations of one layer in each pass, where they are counted.
      bytes: What one layer must read and write, where that bounds it.
      group: Which of its suite's tables it belongs to.
      tolerance: The relative error, in the Euclidean norm, from which a result is wrong.
      clock: Whether the contenders are timed in turns, by a single call, or not at all.
      turn: About how many seconds a turn takes.
      most_rounds: A limit on the rounds, for calls that take long.
      is_profiled: Whether the kernels' own times are measured too.
      memory: About how many bytes of the device it holds once it is built.
      scratch: How many more it may take while it runs.
    """

    name: str
    shape: str
    contenders: Mapping[str, Contender]
    reference: Reference | str | None
    options: str = ""
    passes: tuple[Pass, ...] = PASSES
    flop: Mapping[Pass, float] = dataclasses.field(default_factory=dict)
    bytes: int = 0
    group: str = ""
    tolerance: float = 0.01
    clock: Literal["turns", "once", "never"] = "turns"
    turn: float = 0.02
    most_rounds: int | None = None
    is_profiled: bool = False
    memory: int = GIB
    scratch: int = 12 * GIB
