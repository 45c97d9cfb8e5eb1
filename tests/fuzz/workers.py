"""Runs seeds in several processes, and outlives those that crash or hang."""

import multiprocessing
import multiprocessing.connection
import time
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.


class Outcome(NamedTuple):
    """`kind` is "passed", "wrong", "raised", "crashed" or "hung"."""

    seed: int
    kind: str
    detail: str


def _serve(work, connection):
    for seed in iter(connection.recv, None):
        connection.send(work(seed))


class _Worker:
    def __init__(self, work):
        self.connection, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, seed, patience):
        self.seed, self.deadline = seed, time.monotonic() + patience
        self.connection.send(seed)

    def outcome(self):
        """None while it works."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(10)
                return Outcome(self.seed, "crashed", f"Exit status {self.process.exitcode}.")
        if time.monotonic() > self.deadline:
            return Outcome(self.seed, "hung", "Its process was ended.")
        return None

    def end(self):
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def outcomes(work, seeds, processes, patience):
    """Yields `work(seed)` for each seed, as they finish. A seed may take `patience` seconds."""
    seeds, busy = iter(seeds), []

    def employ(worker=None):
        if (seed := next(seeds, None)) is not None:
            busy.append(worker or _Worker(work))
            busy[-1].begin(seed, patience)
        elif worker:
            worker.end()

    try:
        for _ in range(processes):
            employ()
        while busy:
            multiprocessing.connection.wait([x.connection for x in busy], timeout=0.5)
            for worker in list(busy):
                if outcome := worker.outcome():
                    busy.remove(worker)
                    # After a fault on the GPU, every later call in that process would fail too.
                    if outcome.kind in ("passed", "wrong"):
                        employ(worker)
                    else:
                        worker.end()
                        employ()
                    yield outcome
    finally:
        for worker in busy:
            worker.end()
