"""Checks random calls in random programs against the float64 reference."""

import argparse
import collections
import itertools
import os
import secrets
import shutil
import time
import traceback

import jax

import tests.conftest  # noqa: F401  For the suite's settings.
from tests.fuzz import by_index, calls, derivatives, serving, trials
from tests.fuzz.workers import Outcome, outcomes
from tests.support import machine


def _with_numbers(error):
    """The assertion that failed, and the floats of its function, such as the bound."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    numbers = (f"{name}={x:.3g}" for name, x in frame.f_locals.items() if isinstance(x, float))
    return "".join(traceback.format_exception(error, limit=-1)) + ", ".join(numbers) + "\n"


def kind_of(seed):
    """The module that draws this seed's trial, and checks it."""
    if derivatives.is_chosen(seed):
        return derivatives
    return serving if seed % 4 == 3 else trials


def attempt(seed):
    kind = kind_of(seed)
    try:
        with by_index.routes(seed):
            return Outcome(seed, "passed", kind.check(kind.draw(seed)))
    except AssertionError as error:
        return Outcome(seed, "wrong", _with_numbers(error))
    except Exception as error:
        return Outcome(seed, "raised", "".join(traceback.format_exception(error, limit=-3)))
    finally:
        jax.clear_caches()


def seeds_for(seconds, first, only=None):
    end = time.monotonic() + seconds
    seeds = (x for x in itertools.count(first) if only is None or only(x))
    return itertools.takewhile(lambda _: time.monotonic() < end, seeds)


def report(found):
    """Prints each failure, and then the counts. Returns whether there were only passes."""
    passed, failed = collections.Counter(), collections.defaultdict(list)
    for seed, kind, detail in found:
        if kind == "passed":
            passed[detail] += 1
        else:
            failed[kind].append(seed)
            print(f"Seed {seed}, {kind}: {kind_of(seed).draw(seed)}\n{detail}", flush=True)
    by_back_end = ", ".join(f"{name} {count}" for name, count in passed.most_common())
    print(f"{passed.total()} passed ({by_back_end}), {sum(map(len, failed.values()))} failed")
    for kind, seeds in failed.items():
        print(f"{len(seeds)} {kind}:", *sorted(seeds))
    return bool(passed) and not failed


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=300, help="for how long to start new seeds")
    add("--first", type=int, default=secrets.randbelow(10**9), help="the first seed")
    add("--seed", type=int, nargs="+", help="replays these seeds, and no others")
    subsets = parser.add_mutually_exclusive_group()
    for flag, test, which in [
        ("--wide", calls.is_wide, "head sizes past 256"),
        ("--derivatives", derivatives.is_chosen, "tangents or second derivatives"),
    ]:
        told = f"starts only the seeds with {which}"
        subsets.add_argument(flag, action="store_const", const=test, dest="only", help=told)
    add("--processes", type=int, default=min(os.cpu_count(), 16))
    add("--patience", type=float, default=150, help="seconds after which a seed counts as hung")
    given = parser.parse_args(arguments)
    if shutil.which("nvidia-smi") and (reason := machine.why_not_ready()):
        parser.error(reason)
    if not given.seed:
        device = jax.devices()[0].device_kind
        print(f"Seeds from {given.first}, for {given.seconds:g} s, on {device}", flush=True)
    seeds = given.seed or seeds_for(given.seconds, given.first, given.only)
    return 0 if report(outcomes(attempt, seeds, given.processes, given.patience)) else 1
