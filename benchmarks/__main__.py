"""Times jflash beside every peer that is installed, and writes tables and charts."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import sys
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

from benchmarks import contenders, harness, report, shapes

_PACKAGES = ("jax", "nvidia-cudnn-cu13", "tokamax", "flash-attn3-jax", "torch")


def main() -> int:
    device = jax.devices()[0]
    sets = {"dense": shapes.dense(device.platform)}
    if contenders.has_hopper():
        sets |= {"models": shapes.models(), "decoding": shapes.decoding()}
    peers = contenders.installed(device.platform)[1:]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(sets), default=list(sets))
    parser.add_argument("--out", type=pathlib.Path, default="benchmarks/results", help="a folder")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--at-once",
        type=int,
        default=(os.cpu_count() or 1) + 2,
        help="how many cells to compile together; each holds GPU memory until it is timed",
    )
    options = parser.parse_args()
    if min(options.rounds, options.at_once) < 1:
        parser.error("--rounds and --at-once must be at least 1")

    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    card = {
        "device": device.device_kind,
        "platform": device.platform,
        "versions": ", ".join(f"{name} {found[name]}" for name in _PACKAGES if name in found),
        "limits": harness.card_limits(options.rounds) if device.platform == "gpu" else None,
    }
    options.out.mkdir(parents=True, exist_ok=True)
    is_right = True
    for title in options.sets:
        # FlexAttention is the bar for masks, and the grid shows what it pays for that.
        names = ["jflash", *(x for x in options.peers if title == "dense" or x != "FlexAttention")]
        records = _measured(title, sets[title], names, options)
        run, path = card | {"records": records}, options.out / title
        path.with_suffix(".json").write_text(json.dumps(run))
        path.with_suffix(".md").write_text(table := report.markdown(run))
        report.chart(run, path.with_suffix(".png"))
        print(f"{table}\nWrote {path}.md, .png and .json\n")
        is_right &= all(map(_is_right, records))
    return int(not is_right)


def _measured(title: str, cells: list[shapes.Cell], names: list[str], options: Any) -> list[Any]:
    print(f"Compiling {len(cells)} {title} cells for {', '.join(names)}", file=sys.stderr)
    records = []
    for record in harness.measure([(x, names) for x in cells], options.rounds, options.at_once):
        records.append(record)
        print(f"\rTimed {len(records)} of {len(cells)}", end="", file=sys.stderr)
    print(file=sys.stderr)
    return records


def _is_right(record: Any) -> bool:
    entries = record["contenders"]["jflash"]
    return "failure" not in entries and all(entry["correct"] for entry in entries.values())


if __name__ == "__main__":
    sys.exit(main())
