"""Times contenders against each other, for `python -m jflash` and the benchmarks."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name")


def forward_and_backward(attend: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, ...]]:
    """A function of q, k, v and dO that returns the output, dQ, dK and dV."""

    def both(query: Any, key: Any, value: Any, d_out: Any) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(attend, query, key, value)
        return out, *pull_back(d_out)

    return both


def take_turns(
    contenders: Mapping[Name, Callable[[], Any]],
    rounds: int,
    wait: Callable[[Any], Any] = jax.block_until_ready,
    window: float = 0.02,
) -> dict[Name, float]:
    """Each contender's seconds a call: the median over rounds of about `window` seconds each.

    A GPU's clock follows its recent power draw, so only short turns make a fair comparison. Each
    round has another order, or one contender would always follow the one that draws least.
    """

    def seconds(call: Callable[[], Any], repeats: int) -> float:
        wait(call())  # Not timed: the previous contender may still be freeing its memory.
        start = time.perf_counter()
        for _ in range(repeats):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / repeats

    repeats = dict.fromkeys(contenders, 1)
    for _ in range(2):  # These also warm up the allocator and the device.
        for name, call in contenders.items():
            repeats[name] = math.ceil(window / seconds(call, repeats[name]))
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    generator = random.Random(0)
    for _ in range(rounds):
        generator.shuffle(order)
        for name in order:
            samples[name].append(seconds(contenders[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
