"""The options of a call, as the user gave them. `call.parse` checks them, once.

`attention`'s docstring says what each means. The record is made of groups, because other functions
and the layers take only some, and type checkers learn of those from `**options: Unpack[...]`.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from jflash._checks import Integers
from jflash._masks import Mask

Function = TypeVar("Function", bound=Callable[..., Any])


class Variable(Protocol):
    """What an nnx layer takes in place of an array, such as an `nnx.Param`."""

    def get_value(self) -> Any: ...


#: An array of floats, or lists of them.
Floats: TypeAlias = ArrayLike | Variable | Sequence[Any]
MaskLike: TypeAlias = Mask | ArrayLike | Sequence[Any]
#: (left, right), or one int for both.
WindowSize: TypeAlias = ArrayLike | Sequence[ArrayLike | None]
#: From the scalars (score, b, n, i, j) to a new score.
ScoreMod: TypeAlias = Callable[..., ArrayLike]


class CommonOptions(TypedDict, total=False):
    """Every function and layer takes these."""

    scale: ArrayLike | Variable | None
    local_window_size: WindowSize | None
    implementation: str | None
    head_offset: ArrayLike | None
    logits_soft_cap: float | None
    alibi_slopes: Floats | None
    sinks: Floats | None
    score_mod: ScoreMod | None


class RowOptions(TypedDict, total=False):
    """They refer to batch rows, which packed sequences do not have."""

    query_seq_lengths: Integers | None
    key_value_seq_lengths: Integers | None
    segment_ids: Integers | None
    batch_offset: ArrayLike | None


class VarlenOptions(CommonOptions, total=False):
    """The keywords of `attention_varlen`, apart from `mask` and `return_residual`."""

    is_causal: bool
    query_offset: Integers
    dropout_rate: float
    dropout_key: jax.Array | None
    precision: lax.PrecisionLike
    reproducible: bool
    forward_mode: bool


class AttentionOptions(VarlenOptions, RowOptions, total=False):
    """The keywords of `attention`, apart from `bias`, `mask` and `return_residual`."""


class Options(AttentionOptions, total=False):
    """All of `attention`'s arguments after the value. One that is absent has its default."""

    bias: Floats | None
    mask: MaskLike | None
    return_residual: bool


NAMES = tuple(Options.__annotations__)
#: The defaults that are not None.
DEFAULTS: Options = {
    "is_causal": False,
    "query_offset": 0,
    "dropout_rate": 0.0,
    "reproducible": False,
    "forward_mode": False,
    "return_residual": False,
}


def check_names(function: str, given: Iterable[str]) -> None:
    """Python's own check, for a function that takes `**options`."""
    for name in given:
        if name not in NAMES:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def spelled_out(function: Function) -> Function:
    """Lists the `**options: Unpack[...]` in its signature, for `help` and for notebooks."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (record,) = typing.get_args(options.annotation)
    named += [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=DEFAULTS.get(name), annotation=kind)
        for name, kind in record.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function
