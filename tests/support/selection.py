"""A pytest plugin whose option `--set NAME` runs the tests that tests/sets/NAME.txt lists.

A line of a set names a file, a test or a case. `*` stands for any text, and `{a,b}` for a or b.
A line that begins with `-` takes tests out, and `except` after it names cases that stay in.
An indented line continues the one before it.
"""

import functools
import pathlib
import re
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[2]
SETS = {path.stem: path for path in (ROOT / "tests/sets").glob("*.txt")}


class Rule(NamedTuple):
    """Each field but the first is a list of globs, without braces."""

    adds: bool
    tests: list[str]
    exceptions: list[str]

    @classmethod
    def parse(cls, line):
        tests, _, cases = line.removeprefix("- ").partition(" except ")
        exceptions = _expanded(f"{tests}[{cases}]") if cases else []
        return cls(not line.startswith("- "), _expanded(tests), exceptions)

    def covers(self, test):
        return matches(self.tests, test) and not matches(self.exceptions, test)


def _expanded(glob):
    if not (innermost := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    choices = (glob.replace(innermost[0], x, 1) for x in innermost[1].split(","))
    return list(dict.fromkeys(x for choice in choices for x in _expanded(choice)))


@functools.cache
def _pattern(glob):
    """Matches the ids of its tests, to which xdist may add "@" and a group."""
    return re.compile(re.escape(glob).replace(r"\*", ".*") + r"($|::|\[|@)")


def matches(globs, test):
    return any(_pattern(glob).match(test) for glob in globs)


def parse(text):
    lines = re.sub(r"\n +", "", text).splitlines()
    return [Rule.parse(line) for line in lines if line and not line.startswith("#")]


@functools.cache
def rules(name):
    return parse(SETS[name].read_text())


def is_member(test, rules):
    """Whether a rule adds the test with this id, and none takes it out."""
    return {rule.adds for rule in rules if rule.covers(test)} == {True}


def pytest_addoption(parser):
    parser.addoption("--set", choices=SETS, help="run only this list in tests/sets")


def pytest_ignore_collect(collection_path, config):
    """A file outside the set is not even imported, so what it needs may be missing."""
    if (name := config.getoption("set")) and collection_path.match("test_*.py"):
        files = [x.split("::")[0] for rule in rules(name) if rule.adds for x in rule.tests]
        if not matches(files, collection_path.relative_to(ROOT).as_posix()):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    if name := config.getoption("set"):
        kept = [item for item in items if is_member(item.nodeid, rules(name))]
        config.hook.pytest_deselected(items=list(set(items).difference(kept)))
        items[:] = kept
