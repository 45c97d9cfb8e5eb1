"""Finds which launch plans and tunings a program reaches on an H200, and builds no kernel."""

import contextlib
import functools
import inspect
import math
import sys
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper import backward, backward_plan, forward, legs, reduction, tuning
from jflash._backends.mosaic import split_queue, stream_k
from jflash._backends.mosaic.folded_walks import FoldedWalks
from jflash._backends.triton import backward as triton_backward
from jflash._backends.triton import derivative_tuning
from jflash._backends.triton import launch as triton_launch
from jflash._backends.triton import tuning as triton_tuning
from tests.support import h200

_TUNERS = [x.__code__ for x in vars(tuning).values() if inspect.isfunction(x)]
_TUNERS = [code for code in _TUNERS if code.co_filename == tuning.__file__]
#: Each line of the functions of hopper/tuning.py.
TUNING_LINES = {
    f"tuning.py:{line}"
    for code in _TUNERS
    for _, _, line in code.co_lines()
    if line and line > code.co_firstlineno
}
#: Each row of Triton's table for the H200.
TRITON_TILES = {f"tiles for {kind}, {width}" for kind, width in triton_tuning.TABLES[90]}
DERIVATIVE_TILES = {f"derivatives for {kind}, {width}" for kind, width in derivative_tuning._HOPPER}


def _sharing(scheduler):
    if isinstance(scheduler, stream_k.StreamK):
        return "by Stream-K"
    if isinstance(scheduler, split_queue.SplitQueue):
        return "from a list"
    if isinstance(scheduler, FoldedWalks) and scheduler.is_dynamic:
        return "folded"
    if scheduler.is_dynamic:
        return "on demand" if scheduler.heavy is not None else "on demand, traced"
    return "round-robin" if math.prod(scheduler.shape) > scheduler.blocks else "in whole rows"


def _forward(_, problem, config, scheduler, *rest):
    yield f"forward {_sharing(scheduler)}"
    if (pack_gqa := tuning.pack(problem)) and pack_gqa.heads > 1:
        yield "PackGqa"


def _groups(_, kernels):
    *_, N, K, _, _ = kernels.problem.sizes
    if N > K:
        yield {K: "whole groups", N: "split groups"}.get(kernels.key_heads, "partly split groups")


def _groups_and_atomics(_, kernels):
    yield from _groups(_, kernels)
    if not kernels.reduces_d_query:
        yield "dQ by atomics"


def _backward(found, plan):
    scheduler, _ = found
    yield f"backward {_sharing(scheduler)}"
    yield f"dQ {plan.dq_sum.name}"
    if plan.zeroed.finished is not None:
        yield "dQ with unvisited tiles"


def _sweep(_, kernels, side, by_tile, *rest):
    yield "sweep of the bias" if by_tile else "sweep of keys" if side else "sweep of queries"


def _reduction(_, kernels, side, by_tile, schedule, scheduler, *rest):
    yield f"reduction {_sharing(scheduler)}"


def _triton_tiles(_, problem, device):
    yield f"tiles for {triton_tuning.products(problem)}, {triton_tuning.widest(problem)}"


def _derivative_tiles(_, problem, device):
    yield f"derivatives for {triton_tuning.products(problem)}, {triton_tuning.widest(problem)}"


#: A function, and what its result and its arguments tell.
_WATCHED = [
    (forward, "_launch", _forward),
    (legs, "scratch_shape", lambda shape, *_: ["legs"] if shape else []),
    (backward.HopperBackward, "along_keys", _groups),
    (backward_plan.BackwardPlan, "scheduler", _backward),
    (backward._WithReduction, "reduction", _sweep),
    (reduction, "launch_reduction", _reduction),
    (triton_backward.TritonBackward, "along_keys", _groups_and_atomics),
    (triton_backward.TritonBackward, "reduction", _sweep),
    (triton_tuning, "of", _triton_tiles),
    (derivative_tuning, "of", _derivative_tiles),
]


def _watch(owner, name, note):
    usual = getattr(owner, name)

    def watched(*arguments):
        result = usual(*arguments)
        note(result, *arguments)
        return result

    return mock.patch.object(owner, name, watched)


@contextlib.contextmanager
def _lines_of_the_tuning(found):
    monitoring, tool = sys.monitoring, 4  # Python reserves no tool of this number.
    monitoring.use_tool_id(tool, "survey")
    line = monitoring.events.LINE
    monitoring.register_callback(tool, line, lambda _, number: found.add(f"tuning.py:{number}"))
    for code in _TUNERS:
        monitoring.set_local_events(tool, code, line)
    try:
        yield
    finally:
        for code in _TUNERS:
            monitoring.set_local_events(tool, code, 0)
        monitoring.free_tool_id(tool)


def reached(function, arguments):
    """The names of the plans, kernels, tiles and lines of tuning."""
    found = set()

    def zeros(shapes):
        return jax.tree.map(jnp.zeros_like, shapes)

    def mosaic(_, out_type, kernel_name, **options):
        found.add(kernel_name)
        return lambda *_: zeros(out_type)

    def triton(*_, out_shape, name, **options):
        found.add(name)
        return zeros(out_shape)

    def note(tell, *given):
        found.update(tell(*given))

    with contextlib.ExitStack() as stack:
        for context in (
            *(_watch(owner, name, functools.partial(note, tell)) for owner, name, tell in _WATCHED),
            _lines_of_the_tuning(found),
            mock.patch.object(plgpu, "kernel", mosaic),
            mock.patch.object(triton_launch.bridge(), "triton_call", triton),
        ):
            stack.enter_context(context)
        h200.forget_kernels()
        stack.callback(h200.forget_kernels)
        h200.lower(function, arguments)
    return found
