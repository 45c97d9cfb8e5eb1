"""Checks and times contenders: one process a cell, which compile together and then run in turn."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders
from jflash._timing import forward_and_backward, take_turns

PASSES = ("forward", "both")


class Cell(Protocol):
    """A named tuple with B, T, N, K, H and dtype among its fields, and precision for float32."""

    def exact(self, inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        """What `plain_formula` gives, and then the last head's dBias if the cell has one."""

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared: ...


def measure(cells: Sequence[tuple[Cell, list[str]]], rounds: int, at_once: int) -> Iterator[Any]:
    """Yields a record for each cell and its contenders.

    No process compiles or exits while another is being timed.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cells), at_once):
        workers = []
        try:
            for cell, names in cells[first : first + at_once]:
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


def _worker(pipe: Connection, cell: Any, names: list[str], rounds: int) -> None:
    random, dtype = np.random.default_rng(0), cell.dtype
    inputs = [
        jnp.asarray(random.standard_normal((cell.B, cell.T, heads, cell.H), np.float32), dtype)
        for heads in (cell.N, cell.K, cell.K, cell.N)
    ]
    exact = cell.exact(inputs)
    limit = 0.01 if dtype == "bfloat16" else 1e-5 if cell.precision == "highest" else 1e-3
    entries: dict[str, dict[str, Any]] = {}
    calls = {}
    for name in names:
        try:
            prepared = cell.prepare(name, inputs)
            errors = _errors([prepared.forward(), *prepared.both()], [exact[0], *exact], cell.K)
        except Exception as failure:  # A peer's failure is a result, and goes in the table.
            entries[name] = {
                "failure": f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
            }
            continue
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


def plain_formula(
    inputs: Sequence[jax.Array],
    cell: Any,
    sees: Callable[..., Any],
    logit: Callable[..., Any] | None = None,
    sinks: np.ndarray | None = None,
) -> list[np.ndarray]:
    """out, dQ, dK and dV of the last group of heads, in float32, and in strips to save memory."""
    heads, tokens = jnp.arange(cell.N - cell.N // cell.K, cell.N), jnp.arange(cell.T)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        @jax.checkpoint
        def strip(rows: jax.Array) -> jax.Array:
            at = cell.B - 1, heads[:, None, None], rows[:, None], tokens
            logits = jnp.einsum("tnh,sh->nts", query[0, rows], key[0, :, 0]) * cell.H**-0.5
            logits = jnp.where(sees(*at), logit(logits, *at) if logit else logits, -1e30)
            weights = jnp.where(sees(*at), jax.nn.softmax(logits), 0)
            if sinks is not None:
                lse = jax.nn.logsumexp(logits, -1, keepdims=True)
                weights *= jax.nn.sigmoid(lse - jnp.asarray(sinks)[at[1]])
            return jnp.einsum("nts,sh->tnh", weights, value[0, :, 0])

        return jax.lax.map(strip, tokens.reshape(-1, math.gcd(1024, cell.T))).reshape(query.shape)

    with jax.default_matmul_precision("highest"):
        function = jax.jit(
            forward_and_backward(attend), compiler_options={"xla_gpu_autotune_level": 0}
        )
        return list(map(np.asarray, function(*(contenders.last_heads(x, cell.K) for x in inputs))))


def _errors(results: list[Any], exact: list[np.ndarray], K: int) -> list[Any]:
    parts = [contenders.last_heads(x, K) for x in results[:5]]
    parts += [np.asarray(x[:, -1:], np.float32) for x in results[5 : len(exact)]]
    pairs = zip(parts, exact, strict=True)
    return [np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs]
