"""Trains the example's GPU-sized model with jflash and with cuDNN, from the same start."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

import jflash
from benchmarks.case import GIB, Call, Case, Contender, Pass
from examples.language_model import SIZES, Size, Trainer, Transformer, batches, default_text

Attend = Callable[..., jax.Array]


def _trained(size: Size, attend: Attend, which: Pass) -> Call:
    """The whole curve of losses is checked, and one more step is timed."""
    trainer = Trainer(Transformer(size, attend), size.steps)
    data = jax.device_put(list(batches(default_text(), size, size.steps)))
    # Waiting for each step keeps the device's queue short, in case another case is timed now.
    losses = [round(float(trainer.step(batch)), 4) for batch in data]
    return Call(
        lambda: [trainer.step(data[0])], lambda: [np.array(losses)], figures={"losses": losses}
    )


def training_case(size: Size, functions: Mapping[str, Attend]) -> Case:
    """The curve with jflash must agree with that of the last function."""
    contenders = {
        name: Contender(
            functools.partial(_trained, size, attend), "jflash" if name == "jflash" else "peer"
        )
        for name, attend in functions.items()
    }
    return Case(
        f"{size.layers} layers",
        f"{size.batch} x {size.context:,}, {size.heads} x {size.head_size}",
        contenders,
        reference=list(functions)[-1],
        passes=("both",),
        # Neither run is reproducible, and two with cuDNN alone can end 2% apart.
        tolerance=0.03,
        turn=0.1,
        memory=12 * GIB,
        scratch=16 * GIB,
    )


def cases() -> list[Case]:
    functions: dict[str, Attend] = {
        "jflash": functools.partial(jflash.attention, implementation="hopper"),
        "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    }
    return [training_case(SIZES["gpu"], functions)]
