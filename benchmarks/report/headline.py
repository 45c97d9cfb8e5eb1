"""The one table that sums up the runs, for the README and the top of the performance page."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.case import PASSES
from benchmarks.report import figures, tables
from benchmarks.results import Run


class _Row(NamedTuple):
    """Which cases a row sums up, and against which peer, if not the fastest."""

    suite: str
    anchor: str
    label: str
    group: str = ""
    peer: str | None = None


_ROWS = [
    _Row("dense", "dense-attention", "dense shapes"),
    _Row("dense", "dense-attention", "dense shapes", peer="cuDNN"),
    _Row("models", "models", "shapes of real models"),
    _Row("drawn", "drawn-shapes", "shapes drawn at random"),
    _Row("wide", "head-size-512", "shapes of head size 512"),
    _Row("decoding", "decoding", "shapes of decoding"),
    _Row("paged", "paged-decoding", "shapes of paged decoding"),
    _Row("fp8", "decoding-from-fp8", "shapes of decoding from fp8"),
    _Row("mixed", "mixed-batches", "mixed batches"),
    _Row("mla", "mla-decoding", "shapes of MLA decoding"),
    _Row("masks", "masks", "masks", group="set"),
    _Row("masks", "masks", "masks", group="set", peer="FlexAttention"),
    _Row("cpu", "on-a-cpu", "shapes on a CPU", peer="jax.nn"),
    _Row("cpu", "on-a-cpu", "shapes on a CPU", peer="torch"),
]


def of_runs(runs: Sequence[Run], page: str) -> str:
    """`page` is the path of the performance page, from the page that shows the table."""
    rows = []
    machines: dict[str, None] = {}
    for row in _ROWS:
        # Of a suite's runs, the one with the newest JAX.
        run = max((x for x in runs if x["suite"] == row.suite), key=_release, default=None)
        records = figures.group(run, row.group) if run else []
        peers = [x for x in figures.contenders(records, "peer") if row.peer in (x, None)]
        if run and peers:
            cases = f"[{len(records)} {row.label}]({page}#{row.anchor})"
            against = peers[0] if len(peers) == 1 else f"The fastest of {_listed(peers)}"
            rows.append([cases, against, *(tables.mean_lead(records, peers, x) for x in PASSES)])
            machines[f"{run['hardware']} with JAX {run['versions']['jax']}"] = None
    if not rows:
        return ""
    header = ["Cases", "Against", *(tables.TITLES[which] for which in PASSES)]
    caption = (
        "Each entry is jflash's speed over the peer's, as a geometric mean, with the worst case in "
        f"brackets. They were measured on {_listed(list(machines))}."
    )
    return f"{tables.table(header, rows)}\n\n{caption}"


def _release(run: Run) -> list[int]:
    return [int(part) for part in run["versions"]["jax"].split(".") if part.isdigit()]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
