"""Measures one case in a process of its own, in three stages that the runner starts in turn.

It builds the contenders, checks them, and times them. Before each step that could take the process
down, it tells the runner whose step that is, so that the runner can start again without it.
"""

import dataclasses
import importlib
import math
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from benchmarks import arrays
from benchmarks.case import Call, Case, Expected, Pass, Unsupported
from benchmarks.results import Outcome, rounded
from jflash._selfcheck.timing import take_turns

#: A contender's name, and a pass.
Key: TypeAlias = tuple[str, Pass]
#: How many of the reference's results a pass gives, if not all.
_RESULTS: dict[Pass, int] = {"forward": 1, "jvp": 2}


@dataclasses.dataclass
class Order:
    """What a worker is to measure.

    Attributes:
      module, name: The module whose `cases()` has the case, and its name.
      failed, uncaptured: What earlier attempts found must not run, or not as a graph, and why.
    """

    module: str
    name: str
    contenders: list[str]
    rounds: int
    failed: dict[Key, str] = dataclasses.field(default_factory=dict)
    uncaptured: dict[Key, str] = dataclasses.field(default_factory=dict)


class Progress(NamedTuple):
    """What a worker is about to do, or what it has reached.

    Attributes:
      key: Whose step it is, if anyone's.
      reason: The error, if it is about to exit because of that step.
    """

    step: Literal["run", "capture", "built", "checked"]
    key: Key | None = None
    reason: str = ""


class Measurement:
    """The stages of one case. `outcomes` holds what they have found."""

    def __init__(self, case: Case, order: Order, tell: Callable[[Progress], None]) -> None:
        self.outcomes: dict[Key, Outcome] = {}
        self._case = case
        self._order = order
        self._tell = tell
        self._calls: dict[Key, Call] = {}
        self._reference: Callable[[], Sequence[Expected]] | None = None
        self._expected: Sequence[Expected] = ()
        self._progress = Progress("run")

    def build(self) -> None:
        if callable(self._case.reference):
            self._reference = self._case.reference()
        for name in self._order.contenders:
            for which in self._case.passes:
                key = name, which
                if reason := self._order.failed.get(key):
                    self.outcomes[key] = {"status": "failed", "reason": reason}
                else:
                    self._attempt(self._build_one, key)

    def check(self) -> None:
        if self._reference:
            self._expected = self._reference()
        # A contender that serves as the reference goes first.
        for key in sorted(self._calls, key=lambda key: key[0] != self._case.reference):
            self._capture(key)
            self._attempt(self._check_one, key)

    def time(self) -> None:
        case = self._case
        for which in case.passes:
            runs = {key: call.run for key, call in self._calls.items() if key[1] == which}
            if case.clock == "turns":
                rounds = min(self._order.rounds, case.most_rounds or self._order.rounds)
                times = take_turns(runs, rounds, arrays.wait, case.turn)
            else:
                times = {key: _once(self._calls[key]) for key in runs if case.clock == "once"}
            for key, seconds in times.items():
                self.outcomes[key]["seconds"] = rounded(seconds / self._calls[key].layers)
        # The profiler comes last, as it slows the launches that follow it.
        for key, call in self._calls.items():
            if call.figures:
                self.outcomes[key]["figures"] = call.figures
            if case.is_profiled:
                self._profile_one(key)

    def report_crash(self, error: Exception) -> None:
        self._tell(self._progress._replace(reason=_first_line(error)))

    def _build_one(self, key: Key) -> None:
        name, which = key
        self._calls[key] = self._case.contenders[name].build(which)
        self.outcomes[key] = {"status": "unchecked"}

    def _capture(self, key: Key) -> None:
        """A failure ends the process: it can leave torch's allocator and stream mid-capture."""
        capture = self._calls[key].capture
        if capture and key not in self._order.uncaptured:
            self._announce(Progress("capture", key))
            self._calls[key] = capture()
            self.outcomes[key]["is_graph"] = True
        elif capture:
            self.outcomes[key]["uncaptured"] = self._order.uncaptured[key]

    def _check_one(self, key: Key) -> None:
        name, which = key
        case = self._case
        call = self._calls[key]
        outcome = self.outcomes[key]
        if case.reference is None and case.clock != "turns":
            return  # It is not to run at all, or its first call is the one to time.
        results = (call.results or call.run)()
        arrays.wait(results)
        if name == case.reference:
            self._expected = [Expected((), arrays.to_numpy(x)) for x in results]
        elif self._expected and case.contenders[name].role != "baseline":
            expected = self._expected[: _RESULTS.get(which)]
            error = arrays.relative_error(results, expected)
            tolerance = case.contenders[name].tolerance or case.tolerance
            outcome["status"] = "right" if error < tolerance else "wrong"
            if math.isfinite(error):  # JSON has no NaN.
                outcome["error"] = float(f"{error:.2g}")

    def _profile_one(self, key: Key) -> None:
        call = self._calls[key]
        if call.device_seconds:
            try:
                self.outcomes[key]["device_seconds"] = rounded(call.device_seconds() / call.layers)
            except Exception as error:  # Some machines allow no profiler. The other time stands.
                print(f"{self._case.name}: {key[0]} has no device time: {error}", file=sys.stderr)

    def _attempt(self, step: Callable[[Key], None], key: Key) -> None:
        """A contender's failure is a result, unless it leaves the device unusable."""
        self._announce(Progress("run", key))
        try:
            step(key)
        except Unsupported as refusal:
            self.outcomes[key] = {"status": "unsupported", "reason": str(refusal)}
        except Exception as error:
            print(f"{self._case.name}: {key[0]}, {key[1]}:", file=sys.stderr)
            traceback.print_exception(error, limit=-3, chain=False)
            if not _is_device_usable():
                raise
            self._calls.pop(key, None)
            self.outcomes[key] = {"status": "failed", "reason": _first_line(error)}
        self._announce(Progress("run"))

    def _announce(self, progress: Progress) -> None:
        self._progress = progress
        self._tell(progress)


def _once(call: Call) -> float:
    start = time.perf_counter()
    arrays.wait(call.run())
    return time.perf_counter() - start


def _is_device_usable() -> bool:
    """After an illegal memory access, every later use of the GPU fails."""
    try:
        return bool(jax.device_put(np.ones(())) + 1 == 2)
    except Exception:
        return False


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def main(pipe: Connection) -> None:
    order: Order = pipe.recv()
    cases = importlib.import_module(order.module).cases()
    (case,) = (case for case in cases if case.name == order.name)
    measurement = Measurement(case, order, pipe.send)
    try:
        measurement.build()
        pipe.send(Progress("built"))
        pipe.recv()
        measurement.check()
        pipe.send(Progress("checked"))
        pipe.recv()
        measurement.time()
    except Exception as error:
        traceback.print_exception(error, limit=-5, chain=False)
        measurement.report_crash(error)
    else:
        pipe.send(measurement.outcomes)
