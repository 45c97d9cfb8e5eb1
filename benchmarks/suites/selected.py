"""Blocks of keys that are selected by index, as in NSA and MoBA."""

import dataclasses
from collections.abc import Sequence

from benchmarks import ours
from benchmarks.attention import Attention, Shape
from benchmarks.case import GIB, Case
from benchmarks.selection import Selection
from benchmarks.suites.common import attention_case

_T = 32768
_NSA = Selection(count=16, height=1, width=64)


def selected_case(
    name: str,
    shape: Shape,
    selection: Selection,
    peer_names: Sequence[str] = (),
    implementation: str | None = None,
) -> Case:
    attention = Attention(shape, causal=True, selection=selection)
    causal = ours.contender(attention.but(selection=None), implementation, "baseline")
    case = attention_case(
        name,
        attention,
        peer_names,
        {"all causal keys": causal},
        implementation=implementation,
        options=str(selection),
    )
    return dataclasses.replace(case, most_rounds=5)


def _nsa_shape(T: int) -> Shape:
    return Shape.of(B=1, T=T, N=32, K=2, H=128)


def _long_row(T: int) -> Case:
    attention = Attention(_nsa_shape(T), causal=True, selection=_NSA)
    case = attention_case(f"{T // 1024}k", attention, group="lengths")
    # A turn holds the results of two calls, beside one call's temporary memory.
    return dataclasses.replace(case, most_rounds=3, scratch=max(case.scratch, 2 * T * GIB // _T))


def cases() -> list[Case]:
    ungrouped = Shape.of(B=1, T=_T, N=16, H=128)
    return [
        selected_case("NSA", _nsa_shape(_T), _NSA, ["fla-core"]),
        selected_case("NSA on Triton", _nsa_shape(_T), _NSA, implementation="triton"),
        selected_case("MoBA", ungrouped, Selection(count=8, height=1, width=512)),
        selected_case("whole tiles", ungrouped, Selection(16, 128, 128), ["FlexAttention"]),
        *(_long_row(times * _T) for times in (1, 4, 10)),
    ]
