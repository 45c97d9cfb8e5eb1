"""Learns what a forward pass would launch, by tracing all that leads up to its kernel."""

import dataclasses

import jax

from jflash._backends import gathered
from jflash._backends.base import Backend, ForwardLaunch
from jflash._dispatch import per_device
from jflash._dispatch.evaluation import with_tables
from jflash._dispatch.stand_in import StandIn
from jflash._problem.problem import Problem, Result
from jflash._schedule.walks import TileShape


def rehearse(backend: Backend, problem: Problem) -> tuple[ForwardLaunch, TileShape]:
    """For a problem of only shapes and dtypes, of which no size is zero, on one device."""
    listener = _Listener(backend.device, inner=backend)
    jax.eval_shape(lambda x: per_device.forward_in_line(listener, with_tables(x)), problem)
    (found,) = listener.found
    return found


@dataclasses.dataclass(frozen=True)
class _Listener(StandIn):
    """It stands in for `inner`, and asks that for its launch where it would run."""

    found: list[tuple[ForwardLaunch, TileShape]] = dataclasses.field(default_factory=list)

    def spoils_in_forward(self, problem: Problem) -> bool:
        return self.inner.spoils_in_forward(problem)

    def forward(self, problem: Problem) -> Result:
        self.found.append((self.inner.forward_launch(problem), self.inner.tile(problem)))
        return gathered.no_result(problem)
