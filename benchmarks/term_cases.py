"""The score terms that `benchmarks.terms` times, and how each contender takes them."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jflash
from benchmarks import contenders
from benchmarks.contenders import Prepared
from benchmarks.mask_cases import Shape

#: The way that leaves the term out, for comparison.
WITHOUT = "jflash without it"
Way = Callable[[Sequence[jax.Array]], Prepared]


@dataclasses.dataclass(frozen=True)
class Case:
    """Attributes:
    ways: By contender.
    sees: `(b, n, i, j) -> bool`.
    logit: `(score, b, n, i, j) -> logit`. None if the result is random, and so is not checked.
    sinks: One for each head, if any.
    bias: Makes the bias, if its gradient is among the results.
    """

    ways: dict[str, Way]
    shape: Shape = Shape()  # noqa: RUF009
    sees: Callable[..., Any] = lambda b, n, i, j: j <= i
    logit: Callable[..., Any] | None = lambda score, *_: score
    sinks: np.ndarray | None = None
    bias: Callable[[], jax.Array] | None = None


def _in_jax(attend: Callable[..., jax.Array], *arrays: Any, learned: int = 0) -> Way:
    """`attend` takes query, key, value and `arrays`. The first `learned` of those get gradients."""

    def both(inputs: Any, arrays: Any) -> list[jax.Array]:
        def of_learned(*some: jax.Array) -> jax.Array:
            return attend(*some, *arrays[learned:])

        out, pull_back = jax.vjp(of_learned, *inputs[:3], *arrays[:learned])
        return [out, *pull_back(inputs[3])]

    def prepare(inputs: Sequence[jax.Array]) -> Prepared:
        more = [jnp.asarray(x() if callable(x) else x) for x in arrays]
        calls = (attend, (*inputs[:3], *more)), (both, (inputs, more))
        return Prepared(*(functools.partial(jax.jit(f).lower(*x).compile(), *x) for f, x in calls))

    return prepare


def _jflash(options: Callable[..., dict[str, Any]], *arrays: Any, learned: int = 0) -> Way:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, *arrays: Any) -> jax.Array:
        return jflash.attention(query, key, value, implementation="hopper", **options(*arrays))

    return _in_jax(attend, *arrays, learned=learned)


def _causal(options: Callable[..., dict[str, Any]], *arrays: Any, learned: int = 0) -> Any:
    ways = _jflash(lambda *x: options(*x) | {"is_causal": True}, *arrays, learned=learned)
    return {"jflash": ways, WITHOUT: _jflash(lambda: {"is_causal": True})}


def _flex(score_mod: Callable[[Any], Callable[..., Any]]) -> dict[str, Way]:
    def prepare(inputs: Sequence[jax.Array]) -> Prepared:
        function = score_mod(importlib.import_module("torch"))
        return contenders.flex_attention(inputs, lambda b, n, i, j: j <= i, score_mod=function)

    return {"FlexAttention": prepare}


_SLOPES = 2 ** -np.linspace(0.5, 8, 16, dtype=np.float32)
_SINKS = np.linspace(0, 6, 64, dtype=np.float32)


def _alibi(slopes: Any) -> Callable[..., Any]:
    return lambda score, b, n, i, j: score - slopes[n] * abs(i - j)


def _capped(xp: Any) -> Callable[..., Any]:
    return lambda score, b, n, i, j: 50 * xp.tanh(score / 50)


def _alibi_case(options: Callable[..., dict[str, Any]], learned: int = 0) -> Case:
    peer = {} if learned else _flex(lambda torch: _alibi(torch.tensor(_SLOPES, device="cuda")))
    return Case(
        _causal(options, _SLOPES, learned=learned) | peer,
        logit=lambda *at: _alibi(jnp.asarray(_SLOPES))(*at),
    )


def _triangle(residues: int, real: int) -> Case:
    """Each row of a pair representation attends along itself. The last residues are padding."""

    def bias() -> jax.Array:
        return jax.random.normal(jax.random.key(0), (1, 4, residues, residues), jnp.bfloat16)

    # The checks read the last row, so the rows of padding come first.
    def sees(b: Any, n: Any, i: Any, j: Any) -> Any:
        return (b >= residues - real) & (j < real) & (i >= 0)

    def tokamax(implementation: str, *arguments: Any) -> Any:
        return contenders.tokamax_attention(implementation)(*arguments)

    b, j = np.ogrid[:residues, :residues]
    functions: dict[str, Any] = {
        "jflash": functools.partial(jflash.attention, implementation="hopper"),
        "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
        "tokamax, Mosaic": functools.partial(tokamax, "mosaic"),
        "tokamax, Triton": functools.partial(tokamax, "triton"),
    }
    mask = sees(b, 0, 0, j)[:, None, None]

    def way(attend: Callable[..., jax.Array], inputs: Sequence[jax.Array]) -> Prepared:
        # No loss reads the rows of padding, whose outputs differ between the contenders.
        d_out = inputs[3].at[: residues - real].set(0)
        return _in_jax(attend, bias, mask, learned=1)([*inputs[:3], d_out])

    return Case(
        {name: functools.partial(way, attend) for name, attend in functions.items()},
        Shape(residues, residues, 4, 4, 32),
        sees,
        lambda score, b, n, i, j: score + bias()[0, n, i, j],
        bias=bias,
    )


def _packed(shape: Shape, window: int, term: str) -> Case:
    """Twelve documents and a padded tail, in a layer with a window."""
    ends = np.sort(np.random.default_rng(0).integers(0, shape.T, 12))
    ids = np.searchsorted(ends, np.arange(shape.T), "right").astype(np.int32)
    ids[ids == 12] = -1

    def sees(b: Any, n: Any, i: Any, j: Any) -> Any:
        own, other = jnp.asarray(ids)[i], jnp.asarray(ids)[j]
        return (own == other) & (own >= 0) & (j <= i) & (i - j < window)

    def masking(ids: jax.Array) -> dict[str, Any]:
        return {"segment_ids": ids, "local_window_size": (window - 1, 0)}

    without = {WITHOUT: _jflash(masking, ids)}
    if term == "sinks":
        way = _jflash(lambda sinks, ids: masking(ids) | {"sinks": sinks}, _SINKS, ids, learned=1)
        return Case({"jflash": way} | without, shape, sees, sinks=_SINKS)
    way = _jflash(lambda ids: masking(ids) | {"logits_soft_cap": 50}, ids)
    return Case({"jflash": way} | without, shape, sees, _capped(jnp))


CASES = {
    "dropout 0.1": Case(
        _causal(lambda key: {"dropout_rate": 0.1, "dropout_key": key}, lambda: jax.random.key(0))
        | {"cuDNN": functools.partial(contenders.cudnn_with_dropout, rate=0.1)},
        logit=None,
    ),
    "soft cap": Case(_causal(lambda: {"logits_soft_cap": 50}) | _flex(_capped), logit=_capped(jnp)),
    "ALiBi": _alibi_case(lambda slopes: {"alibi_slopes": slopes}),
    "ALiBi as score_mod": _alibi_case(lambda slopes: {"score_mod": _alibi(slopes)}),
    "ALiBi, learned": _alibi_case(lambda slopes: {"alibi_slopes": slopes}, learned=1),
    "sinks": Case(_causal(lambda x: {"sinks": x}, _SINKS[:16], learned=1), sinks=_SINKS[:16]),
    "reproducible": Case(_causal(lambda: {"reproducible": True})),
    "triangle attention": _triangle(768, real=750),
    "gpt-oss": _packed(Shape(1, 8192, 64, 8, 64), 128, "sinks"),
    "Gemma-2": _packed(Shape(1, 8192, 16, 8, 256), 4096, "soft cap"),
}
