"""Shapes drawn at random, which show whether the rules for tiles hold beyond the cases at hand.

`BENCHMARK_SEED` in the environment draws others.
"""

import dataclasses
import math
import os
import random

from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites.common import HOPPER_PEERS, attention_case

#: The rules were tuned on seed 0.
SEED = int(os.environ.get("BENCHMARK_SEED", "1"))
_CASES = 40
_HEAD_SIZES = (32, 40, 64, 72, 80, 96, 128, 160, 192, 256)
_GROUPS = (1, 2, 3, 4, 6, 8, 12, 16)
#: A call with fewer operations runs several layers, or it would time the host's dispatch.
_LEAST_FLOP = 2e11
_MOST_LAYERS = 8


def _draw(generator: random.Random) -> Attention:
    def between(least: int, most: int) -> int:
        """Uniform in the logarithm."""
        return round(math.exp(generator.uniform(math.log(least), math.log(most))))

    T = between(128, 32767)
    T += T.bit_count() == 1
    H = generator.choice(_HEAD_SIZES)
    group = generator.choice(_GROUPS) if generator.random() < 0.6 else 1
    K = max(between(512, 4096) // (group * H), 1)
    B = max(between(1024, 32768) // T, 1)
    shape, causal = Shape.of(B, T, group * K, H, K=K), generator.random() < 0.5
    layers = math.ceil(_LEAST_FLOP / Attention(shape, causal).flop("forward"))
    return Attention(shape, causal, layers=min(layers, _MOST_LAYERS))


def shapes(seed: int) -> list[Attention]:
    generator = random.Random(seed)
    drawn = [_draw(generator) for _ in range(_CASES)]
    return sorted(drawn, key=lambda x: (x.shape.H, x.shape.T))


def _case(attention: Attention) -> Case:
    """The host may bound even the most layers, so those get their device time too."""
    case = attention_case(
        str(attention.shape) + ", causal" * attention.causal, attention, HOPPER_PEERS
    )
    return dataclasses.replace(case, is_profiled=attention.layers == _MOST_LAYERS)


def cases() -> list[Case]:
    return [_case(each) for each in shapes(SEED)]
