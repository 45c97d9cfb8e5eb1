"""Measures the dense grid: one process a cell, which compile together and then run in turn."""

import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders
from jflash._timing import forward_and_backward, take_turns

PASSES = ("forward", "both")


class Cell(NamedTuple):
    B: int
    T: int
    N: int
    H: int
    causal: bool
    dtype: str

    def flops(self, which: str) -> float:
        forward = 4 * self.B * self.N * self.T**2 * self.H / (2 if self.causal else 1)
        return forward if which == "forward" else 3.5 * forward


def grid(platform: str) -> list[Cell]:
    both = (False, True)
    if platform == "cpu":
        return [Cell(1, T, 4, 64, causal, "float32") for T in (1024, 4096) for causal in both]
    return [
        Cell(16384 // T, T, 2048 // H, H, causal, "bfloat16")
        for H in (64, 128, 256)
        for T in (1024, 4096, 16384)
        for causal in both
    ]


def measure(cells: list[Cell], names: list[str], rounds: int, at_once: int) -> Iterator[Any]:
    """Yields each cell's record. No process compiles or exits while another is being timed."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cells), at_once):
        workers = []
        try:
            for cell in cells[first : first + at_once]:
                ours, theirs = context.Pipe()
                process = context.Process(target=_worker, args=(theirs, cell, names, rounds))
                process.start()
                theirs.close()
                workers.append((process, ours))
            for _, pipe in workers:
                pipe.recv()
            for _, pipe in workers:
                pipe.send("time")
                yield pipe.recv()
        finally:
            for process, _ in workers:
                process.kill()
                process.join()


def _worker(pipe: Connection, cell: Cell, names: list[str], rounds: int) -> None:
    random = np.random.default_rng(0)
    inputs = [
        jnp.asarray(random.standard_normal(cell[:4], np.float32), cell.dtype) for _ in range(4)
    ]
    exact = _exact(inputs, cell.causal)
    entries: dict[str, dict[str, Any]] = {}
    calls = {}
    for name in names:
        try:
            prepared = contenders.CONTENDERS[name].prepare(inputs, cell.causal)
            errors = _errors([prepared.forward(), *prepared.both()], [exact[0], *exact])
        except Exception as failure:  # A peer's failure is a result, and goes in the table.
            entries[name] = {
                "failure": f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
            }
            continue
        limit = 0.01 if cell.dtype == "bfloat16" else 1e-5
        entries[name] = {}
        for which, error in zip(PASSES, (errors[0], np.max(errors[1:])), strict=True):
            entries[name][which] = {"error": float(error), "correct": bool(error < limit)}
            calls[name, which] = getattr(prepared, which)
    pipe.send("compiled")
    pipe.recv()
    for which in PASSES:
        turn = {name: call for (name, its_pass), call in calls.items() if its_pass == which}
        for name, seconds in take_turns(turn, rounds, contenders.wait).items():
            entries[name][which]["seconds"] = seconds
    pipe.send({"cell": cell._asdict(), "contenders": entries})
    pipe.recv()


def _exact(inputs: list[jax.Array], causal: bool) -> list[np.ndarray]:
    """The plain formula on the last head, in full float32, and in strips to save memory."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        tokens = jnp.arange(query.shape[1])

        @jax.checkpoint
        def strip(rows: jax.Array) -> jax.Array:
            mask = rows[:, None] >= tokens if causal else None
            return jax.nn.dot_product_attention(query[:, rows], key, value, mask=mask)

        return jax.lax.map(strip, tokens.reshape(-1, min(1024, len(tokens)))).reshape(query.shape)

    with jax.default_matmul_precision("highest"):
        function = jax.jit(
            forward_and_backward(attend), compiler_options={"xla_gpu_autotune_level": 0}
        )
        return list(map(np.asarray, function(*map(contenders.last_head, inputs))))


def _errors(results: list[Any], exact: list[np.ndarray]) -> list[Any]:
    pairs = zip(map(contenders.last_head, results), exact, strict=True)
    return [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]
