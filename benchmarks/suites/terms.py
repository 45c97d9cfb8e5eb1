"""Score terms, dropout and reproducible gradients, beside their peers and jflash without them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

import jflash
from benchmarks import ours, peers
from benchmarks.attention import Attention, Shape
from benchmarks.case import GIB, Case, Contender
from benchmarks.suites.common import attention_case

_FA4 = "FlashAttention-4"
_FRONT_END = "cuDNN front end"
_FLEX = "FlexAttention"
SLOPES = 2 ** -np.linspace(0.5, 8, 16, dtype=np.float32)
_SINKS = np.linspace(0, 6, 64, dtype=np.float32)


def _term(
    name: str,
    attention: Attention,
    peer_names: Sequence[str],
    others: Mapping[str, Contender] | None = None,
    group: str = "terms",
) -> Case:
    plain = attention.but(
        dropout=0, soft_cap=0, slopes=None, learned_slopes=False, sinks=None, reproducible=False
    )
    contenders = {**(others or {}), "without the term": ours.contender(plain, "hopper", "baseline")}
    return attention_case(
        name, attention, peer_names, contenders, implementation="hopper", group=group
    )


def alibi_as_score_mod(attention: Attention, implementation: str) -> Contender:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, data: jax.Array) -> jax.Array:
        return jflash.attention(
            query,
            key,
            value,
            is_causal=attention.causal,
            score_mod=lambda score, b, n, i, j: score - data[n] * abs(i - j),
            implementation=implementation,
        )

    assert attention.slopes is not None
    return ours.variant(attention, attend, attention.slopes)._replace(role="jflash")


def _in_a_causal_row() -> list[Case]:
    row = Attention(Shape.of(B=1, T=16384, N=16, H=128), causal=True)
    alibi = dataclasses.replace(row, slopes=SLOPES)
    as_score_mod = alibi_as_score_mod(alibi, "hopper")
    return [
        _term("soft cap of 50", dataclasses.replace(row, soft_cap=50), [_FA4, _FLEX]),
        _term("dropout at 0.1", dataclasses.replace(row, dropout=0.1), ["cuDNN"]),
        _term("ALiBi", alibi, [_FA4, _FLEX]),
        _term("ALiBi as a `score_mod`", alibi, [_FA4, _FLEX], {"jflash": as_score_mod}),
        _term("ALiBi, learned", dataclasses.replace(alibi, learned_slopes=True), []),
        _term("sinks", dataclasses.replace(row, sinks=_SINKS[:16]), [_FA4, _FRONT_END]),
        _term("reproducible", dataclasses.replace(row, reproducible=True), [_FA4, _FRONT_END]),
    ]


def _in_packed_layers() -> list[Case]:
    """Twelve documents and a padded tail, in layers with a window."""
    T = 8192
    ends = np.sort(np.random.default_rng(0).integers(0, T, 12))
    ids = np.searchsorted(ends, np.arange(T), "right").astype(np.int32)[None]
    ids[ids == 12] = -1
    gpt_oss = Attention(Shape.of(1, T, 64, 64, K=8), window=(127, 0), documents=ids, sinks=_SINKS)
    gemma = Attention(Shape.of(1, T, 16, 256, K=8), window=(4095, 0), documents=ids, soft_cap=50)
    return [
        _term("gpt-oss", gpt_oss, [_FA4, _FRONT_END], group="packed"),
        _term("Gemma-2", gemma, [_FA4], group="packed"),
    ]


def _triangle(residues: int, real: int) -> Case:
    """Each row of a pair representation attends along itself. The last residues are padding."""
    row, key = np.ogrid[:residues, :residues]
    # The check reads the last row, so the rows of padding come first.
    key_mask = (row >= residues - real) & (key < real)
    attention = Attention(Shape.of(residues, residues, 4, 32), key_mask=key_mask, bias=True)
    tokamax = {
        "tokamax, Mosaic GPU": peers.contender("tokamax", attention),
        "tokamax, Triton": peers.contender("tokamax", attention, implementation="triton"),
    }
    case = attention_case(
        "triangle attention", attention, ["cuDNN"], tokamax, implementation="hopper"
    )
    # Some peers make the bias's gradient for every batch row, and then sum it.
    return dataclasses.replace(case, group="triangle", scratch=28 * GIB)


def cases() -> list[Case]:
    return [*_in_a_causal_row(), *_in_packed_layers(), _triangle(768, real=750)]
