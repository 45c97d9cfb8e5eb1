"""Checks and times jflash beside every peer that is installed, and stores the results as JSON."""

import argparse
import os
import pathlib
import re
import signal
import sys
import time
from collections.abc import Sequence

from benchmarks import machine, results
from benchmarks.case import Case
from benchmarks.report import sections, tables
from benchmarks.results import Record, Run
from benchmarks.runner import Job, Runner
from benchmarks.suites import SUITES
from benchmarks.worker import Order


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: all that can run"
    )
    add("--out", type=pathlib.Path, default="benchmarks/results", help="default: %(default)s")
    add("--match", type=_pattern, metavar="REGEX", help='only cases whose "SUITE: name" matches')
    add("--first", type=_positive, metavar="N", help="only the first N cases of each suite")
    add("--without", nargs="+", default=[], metavar="PEER", help="leaves these peers out")
    add("--only", nargs="+", metavar="CONTENDER", help="runs only these, such as jflash")
    add("--resume", action="store_true", help="keeps the stored cases, unless --match names them")
    add("--rounds", type=_positive, default=7, help="turns of each contender; default: 7")
    add("--at-once", type=_positive, default=machine.cores(), help="default: a case for each core")
    return parser


class _SuiteRun:
    """The jobs of one suite, and the file that their records go into."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        suite = SUITES[name]
        cases = suite.cases()
        contenders = _contenders(name, cases, options.without, options.only)
        packages = [
            package
            for case in cases
            for contender in contenders[case.name]
            for package in case.contenders[contender].packages
        ]
        self.path = options.out / f"{suite.file_stem(name)}.json"
        self.run: Run = {
            "suite": name,
            "hardware": machine.hardware(),
            "versions": machine.versions(packages),
            "rounds": options.rounds,
            "cases": len(cases),
            "records": [],
        }
        self._names = [case.name for case in cases]
        if options.resume and self.path.exists():
            self._keep(results.load(self.path))
        if options.match:
            cases = [case for case in cases if options.match.search(f"{name}: {case.name}")]
        else:
            stored = {record["name"] for record in self.run["records"]}
            cases = [case for case in cases if case.name not in stored]
        cases = [case for case in cases if contenders[case.name]]
        self.jobs = [
            Job(case, Order(suite.module, case.name, contenders[case.name], options.rounds))
            for case in cases[: options.first]
        ]

    def add(self, record: Record) -> None:
        by_name = {each["name"]: each for each in [*self.run["records"], record]}
        self.run["records"] = [by_name[name] for name in self._names if name in by_name]
        results.save(self.run, self.path)

    def _keep(self, stored: Run) -> None:
        for field in ("hardware", "versions", "rounds"):
            if stored[field] != self.run[field]:
                sys.exit(f"Cannot resume {self.path}, with {field} {stored[field]}.")
        self.run["records"] = stored["records"]


def _contenders(
    suite: str, cases: list[Case], without: list[str], only: list[str] | None
) -> dict[str, list[str]]:
    """Those of each case that are installed and wanted."""
    chosen: dict[str, list[str]] = {case.name: [] for case in cases}
    absent = {}
    for case in cases:
        for name, contender in case.contenders.items():
            if only and name not in (*only, case.reference):
                continue
            if lacking := machine.missing(contender.packages):
                absent[name] = lacking
            elif name not in without or contender.role != "peer":
                chosen[case.name].append(name)
    for name, lacking in absent.items():
        print(f"{suite}: {name} is left out, as it needs {' and '.join(lacking)}.")
    return chosen


def main(arguments: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = _parser()
    options = parser.parse_args(arguments)
    for name in options.suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name}; choose from {', '.join(SUITES)}")
        if reason := SUITES[name].why_not_here():
            parser.error(f"{name} {reason}")
    names = options.suites or [name for name in SUITES if not SUITES[name].why_not_here()]
    suites = [_SuiteRun(name, options) for name in dict.fromkeys(names)]
    owners = {job: suite for suite in suites for job in suite.jobs}
    if options.match and not owners:
        parser.error("--match names no case")
    if options.only and not owners and not options.resume:
        parser.error("--only names no contender")

    runner = Runner(options.at_once, machine.device_memory())
    for count, (job, record) in enumerate(runner.measure(list(owners)), 1):
        suite = owners[job]
        suite.add(record)
        clock = f"{time.monotonic() - start:.0f} s, {runner.timing_seconds:.0f} s of it timing"
        name = f"{suite.run['suite']}: {record['name']}"
        print(f"[{count}/{len(owners)}, {clock}] {name}: {tables.verdict(record)}", flush=True)

    for suite in suites:
        if suite.run["records"]:
            suite.path.with_suffix(".md").write_text(sections.of_run(suite.run) + "\n")
            print(f"\nWrote {suite.path} and its tables, {suite.path.with_suffix('.md')}.")
            print("\n".join(tables.faults(suite.run["records"])))
    building = time.monotonic() - start - runner.timing_seconds
    print(f"Building and checking took {building:.0f} s, and timing {runner.timing_seconds:.0f} s.")
    records = [record for suite in suites for record in suite.run["records"]]
    if faulty := [record["name"] for record in records if not results.is_jflash_right(record)]:
        print(f"jflash failed or was wrong in: {'; '.join(faulty)}")
    return int(bool(faulty))


if __name__ == "__main__":
    # The processes share the device. This one may see all of it, and gives each worker its share.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.98"
    os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
    # Unwinding ends the workers, which are out of reach of a signal to this process's group.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
