"""Times masked attention on a GPU, beside FlexAttention if torch is installed."""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, harness, report
from benchmarks.harness import PASSES
from benchmarks.mask_cases import CASES, MASK_SET, UNMASKED, VIDEO
from jflash._selfcheck.timing import forward_and_backward

_FLEX = "FlexAttention"


class Cell(NamedTuple):
    name: str
    B: int
    T: int
    N: int
    K: int
    H: int
    dtype: str = "bfloat16"

    def exact(self, inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        case = CASES[self.name]
        return harness.plain_formula(
            inputs, self, lambda *at: case.sees(*at, jnp.asarray(case.data()))
        )

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared:
        """A call runs all layers, and returns the last one's results. `name` may be a back end."""
        case = CASES[self.name]
        data = jnp.asarray(case.data())
        if name == _FLEX:
            table = importlib.import_module("torch").from_dlpack(data)
            one = contenders.flex_attention(
                inputs, lambda b, n, i, j: case.sees(b, n, i, j, table), by_row=self.B > 1
            )
            return contenders.Prepared(*(_repeated(call, case.layers) for call in one))

        way = case.ways.get(name) or functools.partial(
            case.ways["jflash"], implementation=name.lower()
        )

        def compiled(transform: Callable[..., Any], operands: Sequence[jax.Array]) -> Any:
            def model(layers: list[Any], data: jax.Array) -> list[Any]:
                layer = transform(lambda *qkv: way(*qkv, data))
                return [layer(*each) for each in layers]

            arguments = [operands] * case.layers, data
            function = jax.jit(model).lower(*arguments).compile()
            return lambda: function(*arguments)[-1]

        return contenders.Prepared(
            compiled(lambda attend: attend, inputs[:3]), compiled(forward_and_backward, inputs)
        )


def _repeated(call: Any, count: int) -> Callable[[], Any]:
    return lambda: [call() for _ in range(count)][-1]


def milliseconds(record: Any, name: str, which: str) -> float | None:
    """A layer's time, or None unless the contender ran and was right."""
    entry = record["contenders"].get(name, {}).get(which)
    layers = CASES[record["cell"]["name"]].layers
    return (
        1e3 * entry["seconds"] / layers
        if entry and (entry["correct"] or name == UNMASKED)
        else None
    )


def _ratio(record: Any, slower: str, faster: str, which: str) -> float | None:
    a, b = (milliseconds(record, name, which) for name in (slower, faster))
    return a / b if a and b else None


def markdown(records: list[Any]) -> str:
    def times(record: Any, name: str) -> str:
        return report.both_passes(lambda which: milliseconds(record, name, which), 3)

    def ratios(record: Any, slower: str, faster: str) -> str:
        return report.both_passes(lambda which: _ratio(record, slower, faster, which), 2)

    lines = report.table(
        ["Mask", "jflash, ms", "FlexAttention, ms", "jflash's speed"],
        [
            [r["cell"]["name"], times(r, "jflash"), times(r, _FLEX), ratios(r, _FLEX, "jflash")]
            for r in records
        ],
    )
    lines += [""] + [
        f"{report.TITLES[which]} on the mask set, geometric mean (worst cell): "
        + report.summary(
            [_ratio(r, _FLEX, "jflash", which) for r in records if r["cell"]["name"] in MASK_SET]
        )
        for which in PASSES
    ]
    lines.append("")
    lines += report.table(
        ["Mask", "Given as", "ms", "Times as long"],
        [
            [r["cell"]["name"], name, times(r, name), ratios(r, name, "jflash")]
            for r in records
            for name in r["contenders"]
            if name not in ("jflash", _FLEX)
        ],
    )
    lines += ["", f"The video layout has a density of {VIDEO.data().mean():.4f}."]
    return "\n".join(lines + report.faults(records))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.masks", description=__doc__)
    parser.add_argument("--masks", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--at-once", type=int, default=5, help="cells in GPU memory together")
    parser.add_argument("--no-peer", action="store_true", help="leaves FlexAttention out")
    options, device = parser.parse_args(), jax.devices()[0]
    if min(options.rounds, options.at_once) < 1:
        parser.error("--rounds and --at-once must be at least 1")
    if device.platform != "gpu":
        parser.error("these sizes need a GPU")
    peers = [_FLEX] * (_FLEX in contenders.installed("gpu") and not options.no_peer)
    cells = [
        (Cell(name, *case.shape), [*case.ways, *peers * (case is not VIDEO)])
        for name, case in CASES.items()
        if name in options.masks
    ]
    records = list(harness.measure(cells, options.rounds, options.at_once))
    print(f"{device.device_kind}, JAX {jax.__version__}. Forward / forward + backward.\n")
    print(markdown(records))
    return int(not all(milliseconds(r, "jflash", which) for r in records for which in PASSES))


if __name__ == "__main__":
    sys.exit(main())
