"""Checks and times contenders: one process a cell, which compile together and then run in turn."""

import functools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders
from jflash._selfcheck.timing import forward_and_backward, take_turns

PASSES = ("forward", "both")
#: The share of JAX's memory that the inputs of cells may take together. Its pool grows by doubling.
_ROOM = 0.45


class Cell(Protocol):
    """A named tuple with B, T, N, K, H and dtype among its fields, and precision for float32.

    S and Hv are T and H unless it has them too.
    """

    def exact(self, inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        """What `plain_formula` gives, and then the last head's dBias if the cell has one.

        NaN marks what is not to be checked.
        """

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared: ...


def measure(cells: Sequence[tuple[Cell, list[str]]], rounds: int, at_once: int) -> Iterator[Any]:
    """Yields a record for each cell and its contenders.

    No process compiles or exits while another is being timed.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    for group in _groups(cells, at_once):
        workers = []
        try:
            for cell, names in group:
                ours, theirs = context.Pipe()
                process = context.Process(target=_worker, args=(theirs, cell, names, rounds))
                process.start()
                theirs.close()
                workers.append((process, ours))
            for _, pipe in workers:
                pipe.poll(None)
            for (cell, names), (_, pipe) in zip(group, workers, strict=True):
                yield _record(pipe, cell, names)
        finally:
            for process, _ in workers:
                process.kill()
                process.join()


def _record(pipe: Connection, cell: Any, names: list[str]) -> Any:
    try:
        pipe.recv()
        pipe.send("time")
        return pipe.recv()
    except (EOFError, OSError):  # One contender's crash must not cost the other cells.
        failure = {"failure": "the process of this cell ended early"}
        return {"cell": cell._asdict(), "contenders": dict.fromkeys(names, failure)}


def _groups(cells: Sequence[tuple[Any, list[str]]], most: int) -> Iterator[list[Any]]:
    """Up to `most` neighbours that fit onto the device together."""
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf) * _ROOM
    group: list[Any] = []
    used = 0
    for cell, names in cells:
        size = jnp.dtype(cell.dtype).itemsize * cell.B * sum(map(math.prod, _shapes(cell)))
        if group and (len(group) == most or used + size > room):
            yield group
            group, used = [], 0
        group.append((cell, names))
        used += size
    yield group


def _worker(pipe: Connection, cell: Any, names: list[str], rounds: int) -> None:
    inputs = random_inputs(cell)
    exact = cell.exact(inputs)
    limit = 0.01 if cell.dtype == "bfloat16" else 1e-5 if cell.precision == "highest" else 1e-3
    entries: dict[str, dict[str, Any]] = {}
    calls = {}
    for name in names:
        try:
            prepared = cell.prepare(name, inputs)
            errors = errors_of(prepared, exact, cell.K)
        except Exception as failure:  # A peer's failure is a result, and goes in the table.
            entries[name] = {
                "failure": f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
            }
            continue
        entries[name] = {}
        for which, error in errors.items():
            entries[name][which] = {"error": error, "correct": error < limit}
            calls[name, which] = getattr(prepared, which)
    alone = None
    if getattr(cell, "is_decoding", False):
        alone = cell._replace(layers=1).prepare("jflash", inputs).forward
    pipe.send("compiled")
    pipe.recv()
    for which in PASSES:
        turn = {name: call for (name, its_pass), call in calls.items() if its_pass == which}
        for name, seconds in take_turns(turn, rounds, contenders.wait).items():
            entries[name][which]["seconds"] = seconds
    record = {"cell": cell._asdict(), "contenders": entries}
    if alone is not None:
        record["alone"] = _device_seconds(alone)
        for (name, which), call in calls.items():
            entries[name][which]["on_device"] = _device_seconds(call)
    pipe.send(record)
    pipe.recv()


def random_inputs(cell: Any) -> list[jax.Array]:
    """q, k, v and dO. They are made row by row, as a cache may fill half of the card."""
    return [_normal(seed, cell.B, shape, cell.dtype) for seed, shape in enumerate(_shapes(cell))]


def _shapes(cell: Any) -> list[tuple[int, ...]]:
    S, Hv = getattr(cell, "S", cell.T), getattr(cell, "Hv", cell.H)
    return [(cell.T, cell.N, cell.H), (S, cell.K, cell.H), (S, cell.K, Hv), (cell.T, cell.N, Hv)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(seed: int, B: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    keys = jax.random.split(jax.random.key(seed), B)
    return jax.lax.map(lambda key: jax.random.normal(key, shape).astype(dtype), keys)


def _device_seconds(call: Any) -> float:
    """The sum of the times of all kernels that a compiled call launches, as CUPTI has them."""
    from jax.experimental.mosaic.gpu import profiler

    _, times = profiler.Cupti(finalize=False).measure(call.func, iterations=5)(*call.args)
    return statistics.median(times) / 1e3


def card_limits(rounds: int) -> dict[str, float]:
    """The FLOP/s of a large product, and the bytes a second that a large copy reads and writes."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # It gives its memory back.
        return pool.apply(_card_limits, (rounds,))


def _card_limits(rounds: int) -> dict[str, float]:
    def seconds(function: Any, *arrays: jax.Array) -> float:
        return take_turns({0: functools.partial(jax.jit(function), *arrays)}, rounds)[0]

    a, b = (_normal(seed, 8192, (8192,), "bfloat16") for seed in range(2))
    large = _normal(2, 2**8, (2**21,), "float32")
    # By device time, as for the caches. `jnp.copy` would launch no kernel that CUPTI times.
    copy = _device_seconds(functools.partial(jax.jit(jnp.negative), large))
    return {"matmul": 2 * 8192**3 / seconds(jnp.matmul, a, b), "copy": 2 * large.nbytes / copy}


def plain_formula(
    inputs: Sequence[jax.Array],
    cell: Any,
    sees: Callable[..., Any],
    logit: Callable[..., Any] | None = None,
    sinks: np.ndarray | None = None,
) -> list[np.ndarray]:
    """out, dQ, dK and dV of the last group of heads, in float32, and in strips to save memory."""
    heads = jnp.arange(cell.N - cell.N // cell.K, cell.N)
    queries, keys = (jnp.arange(x.shape[1]) for x in inputs[:2])

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        @jax.checkpoint
        def strip(rows: jax.Array) -> jax.Array:
            at = cell.B - 1, heads[:, None, None], rows[:, None], keys
            logits = jnp.einsum("tnh,sh->nts", query[0, rows], key[0, :, 0]) * cell.H**-0.5
            logits = jnp.where(sees(*at), logit(logits, *at) if logit else logits, -1e30)
            weights = jnp.where(sees(*at), jax.nn.softmax(logits), 0)
            if sinks is not None:
                lse = jax.nn.logsumexp(logits, -1, keepdims=True)
                weights *= jax.nn.sigmoid(lse - jnp.asarray(sinks)[at[1]])
            return jnp.einsum("nts,sh->tnh", weights, value[0, :, 0])

        strips = jax.lax.map(strip, queries.reshape(-1, math.gcd(1024, cell.T)))
        return strips.reshape(*query.shape[:3], -1)

    with jax.default_matmul_precision("highest"):
        function = jax.jit(
            forward_and_backward(attend), compiler_options={"xla_gpu_autotune_level": 0}
        )
        return list(map(np.asarray, function(*(contenders.last_heads(x, cell.K) for x in inputs))))


def errors_of(prepared: contenders.Prepared, exact: list[np.ndarray], K: int) -> dict[str, float]:
    """The largest relative error among the results of each pass."""

    def error(got: np.ndarray, want: np.ndarray) -> float:
        checked = ~np.isnan(want)
        return float(np.linalg.norm((got - want)[checked]) / np.linalg.norm(want[checked]))

    out, *_ = jax.tree.leaves(prepared.forward())
    errors = {"forward": error(contenders.last_heads(out, K), exact[0])}
    if prepared.both is not None:
        results = prepared.both()
        parts = [contenders.last_heads(x, K) for x in results[:4]]
        parts += [np.asarray(x[:, -1:], np.float32) for x in results[4 : len(exact)]]
        errors["both"] = float(np.max([error(*pair) for pair in zip(parts, exact, strict=True)]))
    return errors
