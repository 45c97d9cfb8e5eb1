"""Times the Triton back end: dense, masked, in float32, and beside the Hopper back end."""

import argparse
import importlib.util
import os
import sys
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

from benchmarks import contenders, harness, masks, report, shapes
from benchmarks.mask_cases import MASK_SET

_OURS = "Triton"


def _sets() -> dict[str, tuple[str, list[Any]]]:
    """Each one's peer, and its cells."""
    wide = [
        shapes.Cell.of(x, 4, 4096, 16, 64, causal=True, dtype="float32", precision=x)
        for x in ("default", "highest")
    ]
    small = [
        shapes.Cell.of(f"{B} x {T}, {N} heads of {H}", B, T, N, H)
        for B, T, N in [(4, 4096, 16), (64, 256, 16), (256, 128, 16), (512, 64, 16), (2048, 16, 16)]
        for H in (16, 32, 64, 128)
    ]
    return {
        "dense": ("FlashAttention-2", [x for x in shapes.dense() if x.H <= 128]),
        "masks": ("FlexAttention", [masks.Cell(x, *MASK_SET[x].shape) for x in MASK_SET]),
        "float32": ("jax.nn", wide),
        "small": ("Hopper", small),
    }


def _milliseconds(record: Any, name: str, which: str) -> float | None:
    if record["cell"]["name"] in MASK_SET:
        return masks.milliseconds(record, name, which)
    entry = record["contenders"].get(name, {}).get(which)
    return 1e3 * entry["seconds"] if entry and entry["correct"] else None


def markdown(title: str, peer: str, records: list[Any]) -> str:
    def lead(record: Any, which: str) -> float | None:
        ours, theirs = (_milliseconds(record, name, which) for name in (_OURS, peer))
        return theirs / ours if ours and theirs else None

    def times(record: Any, name: str) -> str:
        return report.both_passes(lambda which: _milliseconds(record, name, which), 3)

    def row(record: Any) -> list[str]:
        ratios = report.both_passes(lambda which: lead(record, which), 2)
        return [record["cell"]["name"], times(record, _OURS), times(record, peer), ratios]

    header = [title, f"{_OURS}, ms", f"{peer}, ms", f"{_OURS}'s speed"]
    means = (report.summary([lead(x, which) for x in records]) for which in harness.PASSES)
    rows = [
        *map(row, records),
        ["Geometric mean (worst)", "", "", " / ".join(means)],
    ]
    return "\n".join([*report.table(header, rows), *report.faults(records), ""])


def main() -> int:
    sets, device = _sets(), jax.devices()[0]
    parser = argparse.ArgumentParser("python -m benchmarks.triton", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(sets), default=list(sets))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--at-once", type=int, default=2, help="cells in GPU memory together")
    options = parser.parse_args()
    if min(options.rounds, options.at_once) < 1:
        parser.error("--rounds and --at-once must be at least 1")
    if device.platform != "gpu":
        parser.error("these sizes need a GPU")
    has_torch = importlib.util.find_spec("torch") is not None
    present = {"jax.nn": True, "Hopper": contenders.has_hopper()}
    chosen = {title: sets[title] for title in options.sets}
    cells = [
        (cell, [_OURS, *[peer] * present.get(peer, has_torch)])
        for peer, own in chosen.values()
        for cell in own
    ]
    records = list(harness.measure(cells, options.rounds, options.at_once))
    print(f"{device.device_kind}, JAX {jax.__version__}. Forward / forward + backward.\n")
    remaining = iter(records)
    for title, (peer, own) in chosen.items():
        print(markdown(title.capitalize(), peer, [next(remaining) for _ in own]))
    return int(not all(_milliseconds(x, _OURS, which) for x in records for which in harness.PASSES))


if __name__ == "__main__":
    sys.exit(main())
