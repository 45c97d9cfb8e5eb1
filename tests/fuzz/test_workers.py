"""The fuzzer's processes. They import this file, which leaves out JAX so that they start fast."""

import multiprocessing
import os
import signal
import threading

from tests.fuzz.workers import Outcome, outcomes


def misbehave(seed):
    if seed == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if seed == 5:
        threading.Event().wait()
    return Outcome(seed, {2: "wrong", 3: "raised"}.get(seed, "passed"), str(os.getpid()))


def test_a_new_process_follows_a_crash_or_an_exception():
    found = list(outcomes(misbehave, range(5), processes=1, patience=200))
    assert [x.kind for x in found] == ["passed", "crashed", "wrong", "raised", "passed"]
    assert found[1].detail == "Exit status -9."
    assert found[0].detail != found[2].detail == found[3].detail != found[4].detail


def test_a_hung_process_is_ended():
    before = multiprocessing.active_children()
    assert [x.kind for x in outcomes(misbehave, [5, 5], 1, patience=0.1)] == ["hung", "hung"]
    assert set(multiprocessing.active_children()) <= set(before)


def test_processes_share_the_seeds():
    found = list(outcomes(misbehave, range(6, 30), processes=3, patience=200))
    assert sorted(x.seed for x in found) == list(range(6, 30))
    assert len({x.detail for x in found}) == 3
