"""Turns the records of a set of shapes into Markdown tables and a chart."""

import math
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.harness import PASSES
from benchmarks.shapes import Cell

TITLES = {"forward": "Forward", "both": "Forward + backward"}


def seconds(record: Any, name: str, which: str, clock: str = "seconds") -> float | None:
    """One layer's, or None unless the contender ran and was right."""
    entry = record["contenders"].get(name, {}).get(which)
    return entry[clock] / record["cell"]["layers"] if entry and entry["correct"] else None


def rate(record: Any, name: str, which: str) -> float | None:
    """FLOP/s."""
    time = seconds(record, name, which)
    return time and Cell(**record["cell"]).flops(which) / time


def lead(record: Any, peers: list[str], which: str, clock: str = "seconds") -> float | None:
    """jflash's speed over that of the fastest of these peers."""
    ours, *theirs = (seconds(record, name, which, clock) for name in ("jflash", *peers))
    best = min(filter(None, theirs), default=None)
    return best / ours if ours and best else None


def both_passes(figure: Callable[..., float | None], digits: int) -> str:
    return " / ".join(_number(figure(which), digits) for which in PASSES)


def faults(records: list[Any]) -> list[str]:
    """Which contenders failed, where, and why."""
    return [
        f"{name} failed on {record['cell']['name']}: {entry['failure']}"
        for record in records
        for name, entry in record["contenders"].items()
        if "failure" in entry
    ]


def markdown(run: Any) -> str:
    records, limits = run["records"], run["limits"]
    peers, passes = list(records[0]["contenders"])[1:], _passes(run)
    lines = [f"{run['device']}, {records[0]['cell']['dtype']}, {run['versions']}."]
    if limits:
        lines[0] += (
            f" A large product ran at {limits['matmul'] / 1e12:.0f} TFLOP/s,"
            f" and a copy at {limits['copy'] / 1e12:.2f} TB/s."
        )
    groups = {"the fastest in each cell": peers} if len(peers) > 1 else {}
    lines.append("")
    lines += table(
        ["jflash's speed against", *(f"{TITLES[x]}: geometric mean (worst cell)" for x in passes)],
        [
            [label, *(summary([lead(record, group, x) for record in records]) for x in passes)]
            for label, group in (groups | {name: [name] for name in peers}).items()
        ],
    )
    for which in passes:
        lines += ["", *(_bandwidths(run) if _is_decoding(run) else _rates(run, which))]
    failures = {
        f"- {name}: {entry['failure']}"
        for record in records
        for name, entry in record["contenders"].items()
        if "failure" in entry
    }
    if failures:
        lines += ["", "Cells marked - did not run:", "", *sorted(failures)]
    return "\n".join(lines) + "\n"


def _rates(run: Any, which: str) -> list[str]:
    (unit, size), names, limits = _unit(run), list(run["records"][0]["contenders"]), run["limits"]
    rows = [
        [
            record["cell"]["name"],
            *(_entry(record, x, which, rate(record, x, which), 1 / size, 0) for x in names),
            _number(lead(record, names[1:], which), 2),
            _share(rate(record, "jflash", which), limits and limits["matmul"]),
        ]
        for record in run["records"]
    ]
    header = ["Shape", *names, "jflash / best peer", "Of the matmul rate"]
    return [f"{TITLES[which]}, {unit}:", "", *table(header, rows)]


def _bandwidths(run: Any) -> list[str]:
    names, limits = list(run["records"][0]["contenders"]), run["limits"]

    def row(record: Any) -> list[str]:
        size, alone = Cell(**record["cell"]).cache_bytes, record.get("alone")
        return [
            record["cell"]["name"],
            f"{size / 1e6:,.0f}",
            *(_entry(record, x, "forward", seconds(record, x, "forward"), 1e6, 1) for x in names),
            *(_number(lead(record, names[1:], "forward", x), 2) for x in ("seconds", "on_device")),
            _number(alone and 1e6 * alone, 1),
            _share(alone and size / alone, limits["copy"]),
            _share(rate(record, "jflash", "forward"), limits["matmul"]),
        ]

    header = ["Queries x heads, batch, cache", "MB read", *names, "jflash / best peer"]
    header += ["The same by device time", "One call's device time", "Of the copy bandwidth"]
    rows = list(map(row, run["records"]))
    return ["Microseconds a layer:", "", *table([*header, "Of the matmul rate"], rows)]


def chart(run: Any, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    records, (unit, size), passes = run["records"], _unit(run), _passes(run)
    names = list(records[0]["contenders"])

    def height(record: Any, name: str, which: str) -> float:
        time, cell = seconds(record, name, which), Cell(**record["cell"])
        work = cell.cache_bytes if _is_decoding(run) else cell.flops(which)
        return work / time / size if time else math.nan

    figure = Figure(figsize=(12, 1.5 + 2.5 * len(passes)), layout="constrained")
    every, width = figure.subplots(len(passes), sharex=True, squeeze=False)[:, 0], 0.8 / len(names)
    for axes, which in zip(every, passes, strict=True):
        for index, name in enumerate(names):
            places = [place - 0.4 + width * (index + 0.5) for place in range(len(records))]
            axes.bar(places, [height(x, name, which) for x in records], width, label=name)
        axes.set(title=TITLES[which], ylabel=unit, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
        labels = [record["cell"]["name"].replace(", ", "\n") for record in records]
        axes.set_xticks(range(len(records)), labels, fontsize=9)
    axes.set_xlabel("A missing bar did not run or was wrong.")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.suptitle(f"Attention in {records[0]['cell']['dtype']} on {run['device']}")
    figure.savefig(path, dpi=100)


def _is_decoding(run: Any) -> bool:
    return Cell(**run["records"][0]["cell"]).is_decoding


def _passes(run: Any) -> tuple[str, ...]:
    return PASSES[:1] if _is_decoding(run) else PASSES


def _unit(run: Any) -> tuple[str, float]:
    if _is_decoding(run):
        return "TB/s of the cache", 1e12
    return ("GFLOP/s", 1e9) if run["platform"] == "cpu" else ("TFLOP/s", 1e12)


def _entry(record: Any, name: str, which: str, x: float | None, factor: float, digits: int) -> str:
    is_wrong = x is None and which in record["contenders"][name]
    return "wrong" if is_wrong else _number(x and x * factor, digits)


def _number(x: float | None, digits: int) -> str:
    return f"{x:.{digits}f}" if x else "-"


def _share(part: float | None, whole: float | None) -> str:
    return f"{part / whole:.0%}" if part and whole else "-"


def summary(leads: list[float | None]) -> str:
    known = [ratio for ratio in leads if ratio]
    if not known:
        return "-"
    note = f", {len(known)} cells" if len(known) < len(leads) else ""
    return f"{statistics.geometric_mean(known):.2f}x ({min(known):.2f}x){note}"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
