"""The one format in which measurements are stored: a JSON file for each run of a suite."""

import json
import pathlib
from typing import Literal, NotRequired, TypeAlias, TypedDict

from benchmarks.case import Figures, Pass, Role

Status: TypeAlias = Literal["right", "unchecked", "wrong", "unsupported", "failed"]


class Outcome(TypedDict):
    """One pass of one contender. Times are those of one layer."""

    status: Status
    #: Why it is unsupported, or failed.
    reason: NotRequired[str]
    error: NotRequired[float]
    seconds: NotRequired[float]
    device_seconds: NotRequired[float]
    is_graph: NotRequired[bool]
    #: Why it was not timed as a CUDA graph, though it should have been.
    uncaptured: NotRequired[str]
    figures: NotRequired[Figures]


class Entry(TypedDict):
    """One contender."""

    role: Role
    passes: dict[Pass, Outcome]


class Record(TypedDict):
    """One case. `benchmarks.case.Case` explains the fields."""

    name: str
    group: str
    shape: str
    options: str
    flop: dict[Pass, float]
    bytes: int
    contenders: dict[str, Entry]


class Run(TypedDict):
    """One suite on one machine."""

    suite: str
    hardware: str
    versions: dict[str, str]
    rounds: int
    #: How many cases the suite has. A run that was stopped or narrowed has fewer records.
    cases: int
    records: list[Record]


def load(path: pathlib.Path) -> Run:
    return json.loads(path.read_text())


def load_all(folder: pathlib.Path) -> list[Run]:
    return [load(path) for path in sorted(folder.glob("*.json"))]


def save(run: Run, path: pathlib.Path) -> None:
    """Writes a case a line. The file is replaced in one step, so a killed run leaves it whole."""
    head = json.dumps({**run, "records": []}).removesuffix("]}")
    lines = [json.dumps(record, separators=(",", ":")) for record in run["records"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(".tmp")
    scratch.write_text(head + "\n" + ",\n".join(lines) + "\n]}\n")
    scratch.replace(path)


def rounded(x: float) -> float:
    """To five digits, which is more than any measurement here has."""
    return float(f"{x:.5g}")


def is_jflash_right(record: Record) -> bool:
    """Whether jflash ran, and was not wrong, in every way in which the case uses it."""
    return all(
        outcome["status"] in ("right", "unchecked")
        for entry in record["contenders"].values()
        if entry["role"] in ("jflash", "variant")
        for outcome in entry["passes"].values()
    )
