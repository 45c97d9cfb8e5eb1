"""Runs cases in parallel processes, and pauses all the others while one is timed.

Building takes far longer than timing, and is mostly Python, so each case gets a process. The
runner serves one built case at a time: it has it checked, stops the rest by signal, has it timed,
and lets the rest go on. So no core waits for the slowest build, and nothing disturbs a timing.
"""

import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from benchmarks.case import GIB, Case
from benchmarks.results import Outcome, Record
from benchmarks.worker import Key, Order, Progress

#: What a process holds of a GPU for its context and the libraries' code.
_CONTEXT = 3 * GIB // 2
#: From so many bytes on, a case counts as large.
_LARGE = 4 * GIB
#: After so many seconds without a message, a worker is taken to hang. Pauses do not count.
_PATIENCE = 240
_WORKER = (
    "import sys; from multiprocessing.connection import Connection; "
    "from benchmarks.worker import main; main(Connection(int(sys.argv[1])))"
)


@dataclasses.dataclass(eq=False)
class Job:
    case: Case
    order: Order


class _Worker:
    """A job's process, in a group of its own, so that signals reach its compilers too."""

    def __init__(self, job: Job, device_memory: int | None) -> None:
        self.job = job
        self.progress = Progress("run")
        self.outcomes: dict[Key, Outcome] | None = None
        self.deadline = time.monotonic() + _PATIENCE
        paths = [str(pathlib.Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        if device_memory:
            # JAX's pool grows by doubling, and without a limit would take the others' room.
            share = (job.case.memory + job.case.scratch) / device_memory
            environment["XLA_CLIENT_MEM_FRACTION"] = f"{min(share, 0.95):.3f}"
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pipe.send(job.order)

    @property
    def is_waiting(self) -> bool:
        return self.progress.step in ("built", "checked")

    @property
    def has_ended(self) -> bool:
        return self.outcomes is not None or bool(self.progress.reason)

    def listen(self) -> None:
        """Takes in the messages that have come."""
        try:
            while not self.has_ended and self.pipe.poll():
                message = self.pipe.recv()
                self.deadline = time.monotonic() + _PATIENCE
                if isinstance(message, Progress):
                    self.progress = message
                else:
                    self.outcomes = message
        except (EOFError, OSError):
            self._give_up("its process ended early")
        if not (self.has_ended or self.is_waiting) and time.monotonic() > self.deadline:
            self._give_up(f"it did not end in {_PATIENCE} s")

    def run_next_stage(self) -> None:
        self.progress = Progress("run")
        self.deadline = time.monotonic() + _PATIENCE
        with contextlib.suppress(OSError):  # `listen` finds that it has ended.
            self.pipe.send("go on")
        while not (self.has_ended or self.is_waiting):
            self.pipe.poll(1)
            self.listen()

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # It has ended.
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()
        self.pipe.close()

    def _give_up(self, reason: str) -> None:
        self.progress = self.progress._replace(reason=reason)


class Runner:
    """Measures jobs, up to `at_once` at a time, as far as they fit into the device's memory."""

    def __init__(self, at_once: int, device_memory: int | None) -> None:
        self.timing_seconds = 0.0
        self._at_once = at_once
        self._device_memory = device_memory
        self._pending: list[Job] = []
        self._workers: list[_Worker] = []

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Record]]:
        """Yields each job as it ends. The largest start first, so that small ones fill the gaps."""
        self._pending = sorted(jobs, key=_size_class, reverse=True)
        try:
            while self._pending or self._workers:
                self._start_what_fits()
                worker = self._next_to_end()
                worker.close()
                self._workers.remove(worker)
                if worker.outcomes is None and worker.progress.key:
                    self._retry(worker.job, worker.progress)
                else:
                    yield worker.job, _record(worker)
        finally:
            while self._workers:
                self._workers.pop().close()

    def _start_what_fits(self) -> None:
        # A case that has the device to itself needs no limit.
        limit = self._device_memory if self._at_once > 1 else None
        for job in list(self._pending):
            cases = [job.case, *(worker.job.case for worker in self._workers)]
            if len(cases) <= self._at_once and can_start(cases, self._device_memory or math.inf):
                self._pending.remove(job)
                self._workers.append(_Worker(job, limit))

    def _next_to_end(self) -> _Worker:
        while True:
            for worker in self._workers:
                worker.listen()
                if worker.has_ended:
                    return worker
            if built := [worker for worker in self._workers if worker.is_waiting]:
                self._serve(built[0])
                return built[0]
            multiprocessing.connection.wait([worker.pipe for worker in self._workers], 1)

    def _serve(self, worker: _Worker) -> None:
        worker.run_next_stage()
        if worker.has_ended:
            return
        others = [other for other in self._workers if other is not worker]
        start = time.monotonic()
        for other in others:
            other.send(signal.SIGSTOP)
        worker.run_next_stage()
        pause = time.monotonic() - start
        self.timing_seconds += pause
        for other in others:
            other.deadline += pause
            other.send(signal.SIGCONT)

    def _retry(self, job: Job, crash: Progress) -> None:
        """Starts again without the step that ended the process."""
        assert crash.key
        name, which = crash.key
        print(f"{job.case.name}: starting again after {name}, {which}: {crash.reason}", flush=True)
        spared = job.order.uncaptured if crash.step == "capture" else job.order.failed
        spared[crash.key] = crash.reason
        self._pending.insert(0, job)


def _size_class(job: Job) -> int:
    """It is coarse, so that small cases keep their order and their suites end one by one."""
    return (job.case.memory + job.case.scratch) // _LARGE


def can_start(cases: Sequence[Case], device_memory: float) -> bool:
    """Whether the first case can be built beside the others."""
    new, *running = cases
    # Only the one that is being served takes its scratch.
    need = sum(_CONTEXT + x.memory for x in cases) + max(x.scratch for x in cases)
    # Large cases leave half of the device to small ones, or a few would keep the cores idle.
    large = [x.memory for x in cases if x.memory >= _LARGE]
    is_crowding = new.memory >= _LARGE and len(large) > 1 and sum(large) > device_memory / 2
    return not running or (need <= device_memory and not is_crowding)


def _record(worker: _Worker) -> Record:
    case = worker.job.case
    outcomes = worker.outcomes or {}
    lost: Outcome = {"status": "failed", "reason": worker.progress.reason}
    return {
        "name": case.name,
        "group": case.group,
        "shape": case.shape,
        "options": case.options,
        "flop": dict(case.flop),
        "bytes": case.bytes,
        "contenders": {
            name: {
                "role": case.contenders[name].role,
                "passes": {which: outcomes.get((name, which), lost) for which in case.passes},
            }
            for name in worker.job.order.contenders
        },
    }
