"""Turns the dense grid's records into a Markdown table and a chart."""

import math
import pathlib
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.dense import Cell
from benchmarks.harness import PASSES

TITLES = {"forward": "Forward", "both": "Forward + backward"}
#: The peers that the summary takes together.
_IN_JAX = ("cuDNN", "tokamax")


def rate(record: Any, name: str, which: str) -> float | None:
    """FLOP/s, or None unless the contender ran and was right."""
    entry = record["contenders"][name].get(which)
    return (
        Cell(**record["cell"]).flops(which) / entry["seconds"]
        if entry and entry["correct"]
        else None
    )


def lead(record: Any, peers: tuple[str, ...], which: str) -> float | None:
    """jflash's speed over that of the fastest of these peers."""
    rates = [rate(record, name, which) for name in peers if name in record["contenders"]]
    ours, best = rate(record, "jflash", which), max(filter(None, rates), default=None)
    return ours / best if ours and best else None


def both_passes(figure: Callable[..., float | None], digits: int) -> str:
    return " / ".join(f"{x:.{digits}f}" if (x := figure(which)) else "-" for which in PASSES)


def faults(records: list[Any]) -> list[str]:
    """Which contenders failed in cells that have a name, and why."""
    return [
        f"{name} failed on {record['cell']['name']}: {entry['failure']}"
        for record in records
        for name, entry in record["contenders"].items()
        if "failure" in entry
    ]


def markdown(run: Any) -> str:
    records, (unit, size) = run["records"], _unit(run)
    names = list(records[0]["contenders"])
    peers = tuple(names[1:])
    lines = [f"{run['device']}, {records[0]['cell']['dtype']}, {run['versions']}.", ""]

    groups: list[tuple[str, ...]] = [(name,) for name in peers]
    if set(_IN_JAX) <= set(peers):
        groups.insert(0, _IN_JAX)
    lines += table(
        [
            "jflash's speed against",
            *(f"{TITLES[which]}: geometric mean (worst cell)" for which in PASSES),
        ],
        [
            ["the faster of " * (len(group) > 1) + " and ".join(group)]
            + [summary([lead(record, group, which) for record in records]) for which in PASSES]
            for group in groups
        ],
    )
    for which in PASSES:
        rows = [
            [_label(record)]
            + [_entry(record, name, which, size) for name in names]
            + [f"{ratio:.2f}" if (ratio := lead(record, peers, which)) else "-"]
            for record in records
        ]
        lines += ["", f"{TITLES[which]}, {unit}:", ""]
        lines += table(["Head size, length", *names, "jflash / best peer"], rows)
    failures = {
        f"- {name}: {entry['failure']}"
        for record in records
        for name, entry in record["contenders"].items()
        if "failure" in entry
    }
    if failures:
        lines += ["", "Cells marked - did not run:", "", *sorted(failures)]
    return "\n".join(lines) + "\n"


def chart(run: Any, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    records, (unit, size) = run["records"], _unit(run)
    names = list(records[0]["contenders"])
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    width = 0.8 / len(names)
    for axes, which in zip(figure.subplots(2, sharex=True), PASSES, strict=True):
        for index, name in enumerate(names):
            heights = [(rate(record, name, which) or math.nan) / size for record in records]
            places = [place - 0.4 + width * (index + 0.5) for place in range(len(records))]
            axes.bar(places, heights, width, label=name)
        axes.set(title=TITLES[which], ylabel=unit, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
        labels = [_label(record).replace(", ", "\n") for record in records]
        axes.set_xticks(range(len(records)), labels, fontsize=9)
    axes.set_xlabel("Head size and length. A missing bar did not run or was wrong.")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.suptitle(f"Attention in {records[0]['cell']['dtype']} on {run['device']}")
    figure.savefig(path, dpi=100)


def _unit(run: Any) -> tuple[str, float]:
    return ("GFLOP/s", 1e9) if run["platform"] == "cpu" else ("TFLOP/s", 1e12)


def _label(record: Any) -> str:
    cell = Cell(**record["cell"])
    return f"{cell.H}, {cell.T // 1024}k" + ", causal" * cell.causal


def _entry(record: Any, name: str, which: str, size: float) -> str:
    if speed := rate(record, name, which):
        return f"{speed / size:.0f}"
    return "wrong" if which in record["contenders"][name] else "-"


def summary(leads: list[float | None]) -> str:
    known = [ratio for ratio in leads if ratio]
    if not known:
        return "-"
    note = f", {len(known)} cells" if len(known) < len(leads) else ""
    return f"{statistics.geometric_mean(known):.2f}x ({min(known):.2f}x){note}"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    return ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
