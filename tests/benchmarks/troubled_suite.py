"""Cases whose contenders misbehave, for the runner's processes. They meet in a folder."""

import os
import pathlib
import subprocess
import time

import numpy as np

from benchmarks.case import Call, Case, Contender, Expected


def _until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def _file(name):
    return pathlib.Path(os.environ["MEETING_PLACE"], name)


def _ones():
    return [np.ones(3)]


def _notes_the_builders_state(which):
    """It is built once the other case has begun to build, and is timed before that ends."""
    _until(_file("builder").exists)

    def is_stopped():
        command = "ps", "-o", "state=", "-p", _file("builder").read_text()
        return subprocess.check_output(command, text=True).startswith("T")

    def timed():
        _until(is_stopped)
        _file("seen stopped").touch()
        return _ones()

    return Call(timed, results=_ones)


def _builds_until_it_was_stopped(which):
    _file("pid").write_text(str(os.getpid()))
    _file("pid").replace(_file("builder"))
    _until(_file("seen stopped").exists)
    return Call(lambda: [np.zeros(3)])


def _refuses_capture():
    raise RuntimeError("no capture")


def _case(name, **builds):
    contenders = {
        each: Contender(build, "jflash" if each == "jflash" else "peer")
        for each, build in builds.items()
    }
    contenders["absent"] = Contender(lambda _: Call(_ones), packages=("no-such-distribution",))
    expected = [Expected((), np.ones(3))]
    return Case(name, "3", contenders, lambda: lambda: expected, passes=("forward",), clock="once")


def cases():
    return [
        _case("right", jflash=_notes_the_builders_state, crashing=lambda _: os._exit(1)),
        _case(
            "wrong",
            jflash=_builds_until_it_was_stopped,
            eager=lambda _: Call(_ones, capture=_refuses_capture),
        ),
    ]
