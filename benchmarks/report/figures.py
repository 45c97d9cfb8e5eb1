"""The figures that a record gives. Each is None where a contender did not run, or was wrong."""

import statistics
from collections.abc import Iterable, Sequence
from typing import get_args

from benchmarks.case import Pass, Role
from benchmarks.results import Outcome, Record, Run


def group(run: Run, *names: str) -> list[Record]:
    return [record for record in run["records"] if record["group"] in (names or [""])]


def contenders(records: Sequence[Record], *roles: Role) -> list[str]:
    """Those with one of these roles that serve at least one case, by role."""
    entries = [item for record in records for item in record["contenders"].items()]
    names = [
        name
        for role in roles
        for name, entry in entries
        if entry["role"] == role
        and any(each["status"] != "unsupported" for each in entry["passes"].values())
    ]
    return list(dict.fromkeys(names))


def passes(records: Sequence[Record]) -> list[Pass]:
    entries = [entry for record in records for entry in record["contenders"].values()]
    return [which for which in get_args(Pass) if any(which in entry["passes"] for entry in entries)]


def outcome(record: Record, name: str, which: Pass) -> Outcome | None:
    entry = record["contenders"].get(name)
    return entry["passes"].get(which) if entry else None


def seconds(record: Record, name: str, which: Pass, on_device: bool = False) -> float | None:
    found = outcome(record, name, which)
    if found is None or found["status"] not in ("right", "unchecked"):
        return None
    # The host does not bound a CUDA graph, so its wall clock stands for its device time.
    if on_device and not found.get("is_graph"):
        return found.get("device_seconds")
    return found.get("seconds")


def figure(record: Record, name: str, which: Pass, key: str) -> float | list[float] | None:
    found = outcome(record, name, which)
    return found.get("figures", {}).get(key) if found else None


def flop_rate(record: Record, name: str, which: Pass) -> float | None:
    """A contender that does other work than its case states its own count."""
    own = figure(record, name, which, "flop")
    flop = own if isinstance(own, float) else record["flop"].get(which)
    return ratio(flop, seconds(record, name, which))


def byte_rate(record: Record, name: str, on_device: bool = False) -> float | None:
    return ratio(record["bytes"], seconds(record, name, "forward", on_device))


def lead(
    record: Record, others: Iterable[str], which: Pass, on_device: bool = False
) -> float | None:
    """jflash's speed over that of the fastest of the others."""
    times = filter(None, (seconds(record, name, which, on_device) for name in others))
    return ratio(min(times, default=None), seconds(record, "jflash", which, on_device))


def mean_and_worst(leads: Iterable[float | None]) -> tuple[float, float, int] | None:
    """The geometric mean, the least, and how many are known."""
    known = list(filter(None, leads))
    return (statistics.geometric_mean(known), min(known), len(known)) if known else None


def matmul_rate(run: Run) -> float | None:
    rates = (flop_rate(record, "XLA", "forward") for record in group(run, "card"))
    return next(filter(None, rates), None)


def copy_rate(run: Run) -> float | None:
    rates = (byte_rate(record, "XLA", on_device=True) for record in group(run, "card"))
    return next(filter(None, rates), None)


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None
