"""The kinds of Markdown table that the sections are made of."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from benchmarks.case import Pass, Role
from benchmarks.report import figures
from benchmarks.results import Record

TITLES: dict[Pass, str] = {
    "forward": "Forward",
    "both": "Forward + backward",
    "backward": "Backward",
    "jvp": "A jvp",
    "meanflow": "A MeanFlow step",
    "hvp": "A Hessian-vector product",
}
#: A heading, and what stands under it for a record.
Column = tuple[str, Callable[[Record], str]]
#: A figure of a record, or None where it is not known.
Measure = Callable[[Record], float | None]
_EVERY_ROLE: tuple[Role, ...] = ("jflash", "variant", "baseline", "peer")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if rows else ""


def by_case(title: str, records: Sequence[Record], columns: Sequence[Column]) -> str:
    header = [title, *(heading for heading, _ in columns)]
    return table(header, [[x["name"], *(cell(x) for _, cell in columns)] for x in records])


def number(x: float | None, unit: float = 1) -> str:
    """With three significant digits, or all before the point."""
    if not x:
        return "-"
    return f"{x / unit:,.{max(0, 2 - math.floor(math.log10(x / unit)))}f}"


def factor(x: float | None) -> str:
    return f"{x:.2f}" if x else "-"


def share(part: float | None, whole: float | None) -> str:
    return f"{part / whole:.0%}" if part and whole else "-"


def measured(record: Record, name: str, which: Pass, x: float | None, unit: float) -> str:
    """A contender's figure, or what became of it."""
    found = figures.outcome(record, name, which)
    if found and found["status"] in ("wrong", "failed"):
        return found["status"]
    return number(x, unit)


def shape_column() -> Column:
    return "Shape", lambda record: record["shape"]


def options_column() -> Column:
    return "Options", lambda record: record["options"]


def time_columns(
    records: Sequence[Record], unit: float = 1e-3, roles: Sequence[Role] = _EVERY_ROLE
) -> list[Column]:
    """Each contender's time in each pass."""
    passes = figures.passes(records)

    def column(name: str) -> Column:
        def cell(record: Record) -> str:
            times = [(which, figures.seconds(record, name, which)) for which in passes]
            return _each_pass([measured(record, name, *time, unit) for time in times])

        return name, cell

    return [column(name) for name in figures.contenders(records, *roles)]


def rate_columns(records: Sequence[Record], which: Pass) -> list[Column]:
    """Each contender's TFLOP/s in one pass."""

    def column(name: str) -> Column:
        return name, lambda x: measured(x, name, which, figures.flop_rate(x, name, which), 1e12)

    return [column(name) for name in figures.contenders(records, *_EVERY_ROLE)]


def lead_column(
    heading: str, others: Sequence[str], passes: Sequence[Pass], on_device: bool = False
) -> Column:
    def cell(record: Record) -> str:
        return _each_pass([factor(figures.lead(record, others, x, on_device)) for x in passes])

    return heading, cell


def best_peer_column(records: Sequence[Record], *passes: Pass, on_device: bool = False) -> Column:
    peers = figures.contenders(records, "peer")
    heading = f"Speed over {peers[0] if len(peers) == 1 else 'the fastest peer'}"
    return lead_column(heading, peers, passes or figures.passes(records), on_device)


def mean_lead(
    records: Sequence[Record], others: Sequence[str], which: Pass, on_device: bool = False
) -> str:
    found = figures.mean_and_worst(figures.lead(x, others, which, on_device) for x in records)
    if found is None:
        return "-"
    mean, worst, count = found
    text = f"{mean:.2f}x ({worst:.2f}x)" if count > 1 else f"{mean:.2f}x"
    return text if count == len(records) else f"{text}, {count} of {len(records)} cases"


def summary(records: Sequence[Record]) -> str:
    """jflash's speed over the fastest peer of each case, and over each peer."""
    peers = figures.contenders(records, "peer")
    passes = figures.passes(records)
    groups = {"The fastest peer of each case": peers} if len(peers) > 1 else {}
    groups |= {name: [name] for name in peers}
    return table(
        ["jflash's speed over", *(f"{TITLES[which]} (worst case)" for which in passes)],
        [
            [label, *(mean_lead(records, x, which) for which in passes)]
            for label, x in groups.items()
        ],
    )


def ratios(
    title: str,
    records: Sequence[Record],
    measures: Mapping[str, Measure],
    worst: Callable[[list[float]], float],
    form: str = "{:.2f}",
) -> str:
    """Each record's ratios, then their geometric mean and the worst of them."""
    columns = []
    for measure in measures.values():
        found = [measure(record) for record in records]
        known = list(filter(None, found))
        found += [statistics.geometric_mean(known), worst(known)] if known else [None, None]
        columns.append([form.format(x) if x else "-" for x in found])
    names = [*(record["name"] for record in records), "**Geometric mean**", "**Worst**"]
    return table([title, *measures], list(zip(names, *columns, strict=True)) if records else [])


def faults(records: Sequence[Record]) -> list[str]:
    """A line for each way in which a contender failed, was wrong, or was timed without a graph."""
    places: dict[str, dict[str, None]] = {}
    for record in records:
        for name, entry in record["contenders"].items():
            for which, outcome in entry["passes"].items():
                if outcome["status"] == "wrong":
                    title = TITLES[which]
                    fault = f"{name} was wrong in {title[0].lower()}{title[1:]}"
                elif outcome["status"] == "failed":
                    fault = f"{name} failed with {_quoted(outcome['reason'])}"
                elif "uncaptured" in outcome:
                    fault = f"{name} had no CUDA graph, after {_quoted(outcome['uncaptured'])}"
                else:
                    continue
                places.setdefault(fault, {})[record["name"]] = None
    return [f"- {fault}. Cases: {'; '.join(names)}." for fault, names in places.items()]


def verdict(record: Record) -> str:
    """A case's times in one line."""
    return ", ".join(f"{name} {cell(record)}" for name, cell in time_columns([record])) + " ms"


def _each_pass(cells: list[str]) -> str:
    return "-" if set(cells) == {"-"} else " / ".join(cells)


def _quoted(message: str) -> str:
    return "`" + message.replace("`", "'") + "`"
