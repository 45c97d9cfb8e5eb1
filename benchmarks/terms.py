"""Times the score terms, dropout and reproducible gradients on a GPU, beside their peers."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, harness, report
from benchmarks.harness import PASSES
from benchmarks.term_cases import CASES, WITHOUT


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
        found = harness.plain_formula(inputs, self, case.sees, case.logit, case.sinks)
        return found if case.bias is None else [*found, self._bias_gradient(inputs, case.bias())]

    def _bias_gradient(self, inputs: Sequence[jax.Array], bias: jax.Array) -> np.ndarray:
        """The last head's, from the plain formula in float32."""
        query, key, value, d_out = (x[:, :, -1:].astype(jnp.float32) for x in inputs)
        seen = CASES[self.name].sees(*jnp.ogrid[: self.B, :1, :1, : self.T])

        def loss(bias: jax.Array, query: Any, key: Any, value: Any, d_out: Any) -> jax.Array:
            out = jax.nn.dot_product_attention(query, key, value, bias, seen)
            return jnp.where(seen.any(-1, keepdims=True), out * d_out, 0).sum()

        gradient = jax.jit(jax.grad(loss), compiler_options={"xla_gpu_autotune_level": 0})
        with jax.default_matmul_precision("highest"):
            return np.asarray(gradient(bias[:, -1:].astype(jnp.float32), query, key, value, d_out))

    def prepare(self, name: str, inputs: Sequence[jax.Array]) -> contenders.Prepared:
        return CASES[self.name].ways[name](inputs)


def milliseconds(record: Any, name: str, which: str) -> float | None:
    """None unless the contender ran, and was right where that can be checked."""
    entry = record["contenders"][name].get(which)
    is_unchecked = name == WITHOUT or CASES[record["cell"]["name"]].logit is None
    return 1e3 * entry["seconds"] if entry and (entry["correct"] or is_unchecked) else None


def markdown(records: list[Any]) -> str:
    def row(record: Any, name: str) -> list[str]:
        def ratio(which: str) -> float | None:
            theirs, ours = (milliseconds(record, each, which) for each in (name, "jflash"))
            return theirs / ours if theirs and ours else None

        ours, theirs = (
            report.both_passes(lambda which, each=each: milliseconds(record, each, which), 3)
            for each in ("jflash", name)
        )
        return [record["cell"]["name"], ours, name, theirs, report.both_passes(ratio, 2)]

    rows = [row(r, name) for r in records for name in r["contenders"] if name != "jflash"]
    lines = report.table(["Case", "jflash, ms", "Beside", "ms", "jflash's speed"], rows)
    return "\n".join([*lines, "", *report.faults(records)])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.terms", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--at-once", type=int, default=5, help="cells in GPU memory together")
    options, device = parser.parse_args(), jax.devices()[0]
    if min(options.rounds, options.at_once) < 1:
        parser.error("--rounds and --at-once must be at least 1")
    if not contenders.has_hopper():
        parser.error("this needs the Hopper kernels")
    cells = [(Cell(name, *CASES[name].shape), list(CASES[name].ways)) for name in options.cases]
    records = list(harness.measure(cells, options.rounds, options.at_once))
    print(f"{device.device_kind}, JAX {jax.__version__}. Forward / forward + backward.\n")
    print(markdown(records))
    return int(not all(milliseconds(r, "jflash", which) for r in records for which in PASSES))


if __name__ == "__main__":
    sys.exit(main())
