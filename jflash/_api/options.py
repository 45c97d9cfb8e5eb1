"""The options of a call, as the user gave them. `call.parse` checks them, once.

`attention`'s docstring says what each means. The record is made of groups, because other functions
and the layers take only some, and type checkers learn of those from `**options: Unpack[...]`.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jflash._api.names import Function, suggesting
from jflash._checks import Flag, Integers, Real, StandIn
from jflash._masks import Mask

#: An array of floats, or lists of them.
Floats: TypeAlias = ArrayLike | StandIn | Sequence[Any]
MaskLike: TypeAlias = Mask | ArrayLike | StandIn | Sequence[Any]
#: (left, right), or one int for both.
WindowSize: TypeAlias = ArrayLike | Sequence[ArrayLike | None]
#: Editors offer these names. A `str` from a configuration passes too, and is checked in the call.
Implementation: TypeAlias = Literal["hopper", "triton", "xla", "cudnn"] | str
#: From the scalars (score, b, n, i, j) to a new score.
ScoreMod: TypeAlias = Callable[..., ArrayLike]


class CommonOptions(TypedDict, total=False):
    """Every function and layer takes these."""

    scale: ArrayLike | StandIn | None
    local_window_size: WindowSize | None
    implementation: Implementation | None
    head_offset: ArrayLike | None
    logits_soft_cap: Real | None
    alibi_slopes: Floats | None
    sinks: Floats | None
    score_mod: ScoreMod | None


class RowOptions(TypedDict, total=False):
    """They refer to batch rows, which packed sequences do not have."""

    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    segment_ids: Integers | None
    batch_offset: ArrayLike | None


class FunctionOptions(CommonOptions, total=False):
    """Every function takes these. Layers take some of them, and None for any."""

    is_causal: Flag
    query_offset: Integers
    dropout_rate: Real
    dropout_key: jax.Array | None
    precision: lax.PrecisionLike
    reproducible: Flag


class LocalOptions(FunctionOptions, total=False):
    """The functions take these, except in a ring."""

    key_scale: Floats | None
    value_scale: Floats | None
    value_size: int | np.integer | None
    batch_invariant: Flag
    forward_mode: Flag


class AttentionOptions(LocalOptions, RowOptions, total=False):
    """The keywords of `attention`, apart from `bias`, `mask` and the `return_` flags."""


class VarlenOptions(LocalOptions, total=False):
    """The keywords of `attention_varlen` and `paged_attention`, apart from the `return_` flags."""

    mask: MaskLike | None


class RingOptions(FunctionOptions, RowOptions, total=False):
    """The options of attention on sharded tokens, apart from those that ask for more results."""

    mask: MaskLike | None


class WeightsOptions(AttentionOptions, total=False):
    """The keywords of `weights`."""

    bias: Floats | None
    mask: MaskLike | None


class Options(WeightsOptions, total=False):
    """All of `attention`'s arguments after the value. One that is absent has its default."""

    return_residual: bool
    return_max_logits: bool


NAMES = tuple(Options.__annotations__)
#: The defaults that are not None.
DEFAULTS: Options = {
    "is_causal": False,
    "query_offset": 0,
    "dropout_rate": 0.0,
    "reproducible": False,
    "batch_invariant": False,
    "forward_mode": False,
    "return_residual": False,
    "return_max_logits": False,
}
#: Flax's linen layer passes its own value for each of these that its `attention_fn` names, and so
#: replaces one that `functools.partial` bound. Only `attention` names them, as it has to.
PASSED_BY_LINEN = ("mask", "dropout_rate", "precision")


def check_names(function: str, given: Iterable[str]) -> None:
    """Python's own check, for a function that takes `**options`."""
    for name in given:
        if name not in NAMES:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def spelled_out(function: Function, defaults: Options = DEFAULTS) -> Function:
    """Lists the `**options: Unpack[...]` in its signature, for `help` and for notebooks.

    It also adds advice to the error of `check_names`.
    """
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    (record,) = typing.get_args(rest.annotation)
    named += [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults.get(name), annotation=kind)
        for name, kind in record.__annotations__.items()
        if name not in PASSED_BY_LINEN
    ]
    function.__signature__ = signature.replace(parameters=[*named, rest])  # type: ignore[attr-defined]
    return suggesting(function, record.__annotations__)
