"""What a measurement makes of each thing that a contender can do."""

import dataclasses

import numpy as np
import pytest

from benchmarks.case import Call, Case, Contender, Expected, Unsupported
from tests.benchmarks.in_process import measured

TRUE = np.array([1.0, 2.0, 3.0])


def case_of(build, role="peer"):
    expected = [Expected((), TRUE), Expected((slice(1, None),), np.array([np.nan, 3.0]))]
    return Case("case", "3", {"it": Contender(build, role)}, lambda: lambda: expected, turn=1e-4)


def giving(*results, **fields):
    return lambda which: Call(lambda: [np.array(x) for x in results], **fields)


def raising(error):
    def build(which):
        raise error

    return build


@pytest.mark.parametrize(
    ("build", "forward", "both"),
    [
        (giving(TRUE, TRUE), "right", "right"),
        (giving(TRUE, [9, np.nan, 3]), "right", "right"),
        (giving(TRUE, [1, 2, 3.1]), "right", "wrong"),
        (giving(TRUE, [1, 2, np.nan]), "right", "wrong"),
        (giving(TRUE * 1.02, TRUE), "wrong", "wrong"),
        (giving(TRUE), "right", "failed"),
        (giving(TRUE[None], TRUE), "failed", "failed"),
        (raising(Unsupported("no")), "unsupported", "unsupported"),
        (raising(ValueError("no")), "failed", "failed"),
    ],
)
def test_statuses(build, forward, both):
    outcomes = measured(case_of(build), timed=True)
    assert [outcome["status"] for outcome in outcomes.values()] == [forward, both]
    for outcome in outcomes.values():
        assert ("seconds" in outcome) == (outcome["status"] in ("right", "wrong"))


def test_a_baseline_is_not_checked():
    outcomes = measured(case_of(giving(-TRUE), "baseline"))
    assert outcomes["it", "forward"] == {"status": "unchecked"}


def test_it_is_the_graph_that_is_checked():
    build = giving(TRUE, TRUE, capture=lambda: giving(-TRUE, TRUE)("both"))
    outcome = measured(case_of(build))["it", "both"]
    assert outcome == {"status": "wrong", "is_graph": True, "error": 2.0}


def test_times_are_those_of_a_layer():
    case = case_of(giving(TRUE, TRUE, layers=8, device_seconds=lambda: 4.0))
    outcomes = measured(dataclasses.replace(case, is_profiled=True), timed=True)
    assert outcomes["it", "forward"]["device_seconds"] == 0.5


def test_a_call_that_is_timed_cold_runs_once():
    calls = []
    case = case_of(lambda which: Call(lambda: calls.append(which) or [TRUE]))
    measured(dataclasses.replace(case, reference=None, clock="once"), timed=True)
    assert calls == ["forward", "both"]
