"""Times jflash beside every peer that is installed, and writes a table and a chart."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import sys

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

from benchmarks import contenders, dense, harness, report

_PACKAGES = ("jax", "nvidia-cudnn-cu13", "tokamax", "flash-attn3-jax", "torch")


def main() -> int:
    device = jax.devices()[0]
    peers = contenders.installed(device.platform)[1:]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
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

    cells, records = dense.grid(device.platform), []
    print(f"Compiling {len(cells)} cells for jflash, {', '.join(options.peers)}", file=sys.stderr)
    entrants = [(cell, ["jflash", *options.peers]) for cell in cells]
    for record in harness.measure(entrants, options.rounds, options.at_once):
        records.append(record)
        print(f"\rTimed {len(records)} of {len(cells)}", end="", file=sys.stderr)
    print(file=sys.stderr)

    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    run = {
        "device": device.device_kind,
        "platform": device.platform,
        "versions": ", ".join(f"{name} {found[name]}" for name in _PACKAGES if name in found),
        "records": records,
    }
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "dense.json").write_text(json.dumps(run))
    (options.out / "dense.md").write_text(table := report.markdown(run))
    report.chart(run, options.out / "dense.png")
    print(f"{table}\nWrote dense.md, dense.png and dense.json to {options.out}")
    return int(
        not all(report.rate(r, "jflash", which) for r in records for which in harness.PASSES)
    )


if __name__ == "__main__":
    sys.exit(main())
