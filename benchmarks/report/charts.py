"""Bar charts of a run: each case's rate, for jflash and every peer."""

import math
import pathlib
import textwrap

from benchmarks.case import Pass
from benchmarks.report import figures
from benchmarks.report.tables import TITLES
from benchmarks.results import Record, Run

#: The suites that have a chart, and its title.
CHARTS = {"dense": "Dense attention", "models": "The shapes of real models", "decoding": "Decoding"}


def _label(record: Record) -> str:
    """A case's name, in lines as narrow as its bars."""
    return "\n".join(
        textwrap.fill(part, 9, break_long_words=False) for part in record["name"].split(", ")
    )


def draw(run: Run, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    records = figures.group(run)
    names = figures.contenders(records, "jflash", "peer")
    passes = figures.passes(records)
    is_bound_by_memory = any(record["bytes"] for record in records)

    def height(record: Record, name: str, which: Pass) -> float:
        if is_bound_by_memory:
            return (figures.byte_rate(record, name) or math.nan) / 1e12
        return (figures.flop_rate(record, name, which) or math.nan) / 1e12

    figure = Figure(figsize=(12, 1.5 + 2.5 * len(passes)), layout="constrained")
    panels = figure.subplots(len(passes), sharex=True, squeeze=False)[:, 0]
    width = 0.8 / len(names)
    labels = [_label(record) for record in records]
    for panel, which in zip(panels, passes, strict=True):
        for index, name in enumerate(names):
            places = [place - 0.4 + width * (index + 0.5) for place in range(len(records))]
            panel.bar(places, [height(x, name, which) for x in records], width, label=name)
        unit = "TB/s of the cache" if is_bound_by_memory else "TFLOP/s"
        panel.set(title=TITLES[which], ylabel=unit, axisbelow=True)
        panel.grid(axis="y", alpha=0.3)
        panel.set_xticks(range(len(records)), labels, fontsize=9)
    panel.set_xlabel("A missing bar did not run, or was wrong.")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.suptitle(f"{CHARTS[run['suite']]} in bf16, on {run['hardware']}")
    figure.savefig(path, dpi=100)
