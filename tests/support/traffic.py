"""Reads from a compiled program how many bytes one device sends."""

import collections
import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
#: A collective that is cut in two has its result in the second half.
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-done)?\(")
_CALLED = re.compile(r"\b(?:body|calls|to_apply|branch_computations)=\{?((?:%[\w.-]+(?:, )?)+)")


def bytes_sent(compiled, devices):
    """By kind of collective, for groups of this many devices. A loop counts at each step."""
    found = _COMPUTATION.findall(compiled.as_text())
    bodies = {name: body for _, name, body in found}
    others = devices - 1
    #: What a device sends for each byte of its result.
    shares = {
        "collective-permute": 1,
        "all-gather": others / devices,
        "all-to-all": others / devices,
        "reduce-scatter": others,
        "all-reduce": 2 * others / devices,
    }

    def of(name):
        sent = collections.Counter()
        for line in bodies[name].splitlines():
            if collective := _COLLECTIVE.search(line):
                types, kind = collective.groups()
                sent[kind] += shares[kind] * _bytes_of(types)
            elif not re.search(r" async-(done|update)\(", line):
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(line))):
                    sent.update({kind: x * _steps(line) for kind, x in of(called).items()})
        return sent

    return dict(of(next(name for is_entry, name, _ in found if is_entry)))


def _steps(line):
    if " while(" not in line:
        return 1
    return int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])


def _bytes_of(types):
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    )
