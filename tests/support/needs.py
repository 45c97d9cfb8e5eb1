"""A pytest plugin that leaves out the tests which this machine cannot run, and says so in a line.

A test needs whatever its `needs` marks name. The fixtures that give a back end add such a mark.
"""

import collections
import os

import pytest

from tests.support import machine

_LEFT_OUT = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail unless a GPU and its back ends work"
    )


def pytest_sessionstart(session):
    if session.config.getoption("require_gpu") and (reason := machine.why_not_ready()):
        raise pytest.UsageError(reason)


def _unmet(item):
    needs = [need for mark in item.iter_markers("needs") for need in mark.args]
    return [need for need in needs if machine.lacks(need)]


def _is_required(need):
    return need in machine.TOOLS and os.environ.get("JFLASH_REQUIRE_GPU_TOOLS")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    reasons = {
        item: machine.lacks(excused[0])
        for item in items
        if (excused := [need for need in _unmet(item) if not _is_required(need)])
    }
    config.hook.pytest_deselected(items=list(reasons))
    items[:] = [item for item in items if item not in reasons]
    config.stash[_LEFT_OUT] = dict(collections.Counter(reasons.values()).most_common())
    if hasattr(config, "workeroutput"):  # Under xdist, only the workers collect.
        config.workeroutput["left_out"] = config.stash[_LEFT_OUT]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if "left_out" in getattr(node, "workeroutput", {}):
        node.config.stash[_LEFT_OUT] = node.workeroutput["left_out"]


def pytest_runtest_setup(item):
    for need in _unmet(item):
        pytest.fail(f"needs the {need}, from {machine.lacks(need)}", pytrace=False)


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash.get(_LEFT_OUT, None):
        counts = "; ".join(f"{count} need {what}" for what, count in left_out.items())
        terminalreporter.write_line(f"Left out on this machine: {counts}.")
