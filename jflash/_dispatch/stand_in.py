"""The base of the back ends that wrap another, and change only how its passes run."""

import dataclasses

from jflash._backends.base import Backend, Pass
from jflash._problem.problem import Problem
from jflash._schedule.walks import TileShape


@dataclasses.dataclass(frozen=True)
class StandIn(Backend):
    """It takes the problems that `inner` takes, in the same form."""

    inner: Backend = dataclasses.field(kw_only=True)

    def unsupported(self, problem: Problem, which: Pass) -> str | None:
        return self.inner.unsupported(problem, which)

    def tile(self, problem: Problem) -> TileShape:
        return self.inner.tile(problem)

    def head_multiple_for(self, problem: Problem) -> int:
        return self.inner.head_multiple_for(problem)
