"""Trains the example's GPU-sized model with jflash and with cuDNN, from the same start."""

import functools

import jax
import numpy as np

import jflash
from examples.language_model import SIZES, Trainer, Transformer, batches, default_text
from jflash._selfcheck.timing import take_turns


def main() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs an H100 or H200.")
    size = SIZES["gpu"]
    functions = {
        "jflash": functools.partial(jflash.attention, implementation="hopper"),
        "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    }
    trainers = {name: Trainer(Transformer(size, f), size.steps) for name, f in functions.items()}
    data = jax.device_put(list(batches(default_text(), size, size.steps)))
    losses = np.array([[trainer.step(batch) for batch in data] for trainer in trainers.values()])
    seconds = take_turns({n: functools.partial(t.step, data[0]) for n, t in trainers.items()}, 15)

    print(f"{jax.devices()[0].device_kind}, {size}")
    marks = [1, *range(size.steps // 8, size.steps + 1, size.steps // 8)]
    print(f"{'step':8}" + "".join(f"{mark:8}" for mark in marks))
    for name, curve in zip(trainers, losses, strict=True):
        row = "".join(f"{curve[mark - 1]:8.3f}" for mark in marks)
        print(f"{name:8}{row}   {1e3 * seconds[name]:.2f} ms a step")
    gaps = np.abs(losses[0] / losses[1] - 1)
    print(f"The losses differ by {gaps.mean():.2%} on average, and by {gaps.max():.2%} at most.")


if __name__ == "__main__":
    main()
