"""Chooses a part of the suite: a named set, or a third of the GPU kernels' cases."""

import collections
import functools
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
SETS = {path.stem: path for path in (ROOT / "tests/sets").glob("*.txt")}
_THINNED = "tests/backends/hopper/", "tests/backends/triton/"


@functools.cache
def lines(name):
    """Each is a file, a test or one case of it. `*` stands for any text, and `{a,b}` for a or b."""

    def expanded(line):
        if not (choice := re.search(r"\{(.*?)\}", line)):
            return [line]
        return [x for y in choice[1].split(",") for x in expanded(line.replace(choice[0], y, 1))]

    written = (x.strip() for x in SETS[name].read_text().splitlines())
    return [x for line in written if line and not line.startswith("#") for x in expanded(line)]


def files(name):
    return {ROOT / line.split("::")[0] for line in lines(name)}


def pattern(line):
    """Matches the ids of its tests, to which xdist may add "@" and a group."""
    return re.escape(line).replace(r"\*", ".*") + r"($|::|\[|@)"


def members(name, items):
    any_line = re.compile("|".join(map(pattern, lines(name))))
    return [item for item in items if any_line.match(item.nodeid)]


def _a_third(cases):
    """Every third case, and one for each value that this misses of a parameter with up to three."""
    kept = cases[::3]
    for name in cases[0].callspec.params:
        value = {case: id(case.callspec.params[name]) for case in cases}
        if len(set(value.values())) <= 3:
            for case in cases:
                if value[case] not in map(value.get, kept):
                    kept.append(case)
    return kept


def thinned(items):
    """A test of more than four cases that compiles or interprets kernels keeps about a third."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.nodeid.startswith(_THINNED):
            cases[item.path, item.originalname].append(item)
    many = (each for each in cases.values() if len(each) > 4)
    dropped = {x for each in many for x in set(each).difference(_a_third(each))}
    return [item for item in items if item not in dropped]
