"""Checks the arguments of `attention` that change its logits or drop its weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jflash import _checks
from jflash._api.options import Options
from jflash._functions.closures import Hoisted
from jflash._jax.debugging import unchecked
from jflash._jax.numbers import accumulator_dtype
from jflash._masks.rules import Scope
from jflash._problem.dropout import Dropout
from jflash._problem.spoiling import with_nan
from jflash._problem.terms import Terms
from jflash._sizes import Sizes
from jflash._static import StaticFloat


def parse_terms(options: Options, scope: Scope, dtype: DTypeLike) -> Terms:
    N = scope.sizes.N
    return Terms(
        soft_cap=_soft_cap(options.get("logits_soft_cap")),
        bias=_bias(options.get("bias"), scope.batch, scope.sizes),
        slopes=_per_head("alibi_slopes", options.get("alibi_slopes"), N),
        score_mod=parse_score_mod(options.get("score_mod"), dtype),
        sinks=_per_head("sinks", options.get("sinks"), N, may_hide=True),
        dropout=parse_dropout("dropout_rate", options["dropout_rate"], options.get("dropout_key")),
    )


def _soft_cap(cap: object) -> StaticFloat | None:
    if cap is None:
        return None
    cap = _checks.static_float("logits_soft_cap", cap)
    if not 1e-30 <= cap <= 1e30:
        raise ValueError(f"logits_soft_cap must be positive and finite (None is no cap), got {cap}")
    return cap


def _bias(bias: Any, batch: tuple[int, ...], sizes: Sizes) -> Any:
    if bias is None:
        return None
    what = "a floating-point array (booleans go in mask)"
    bias = np.asarray(bias) if isinstance(bias, float) else bias
    bias = _checks.array_of("bias", bias, what, jnp.floating)
    _checks.check_broadcasts("bias", bias.shape, batch, (sizes.N, sizes.T, sizes.S))
    return bias


def _per_head(name: str, x: Any, N: int, may_hide: bool = False) -> Any:
    if x is None:
        return None
    x = _checks.array_of(name, x, "a floating-point array", jnp.floating)
    if x.shape != (N,):
        raise ValueError(f"{name} must have one value for each of {N} heads, got shape {x.shape}")
    if _checks.is_concrete(x):
        values = np.asarray(x, np.float64)
        if (bad := values[~np.isfinite(values) & ~(may_hide & (values == -np.inf))]).size:
            raise ValueError(f"{name} must be finite{' or -inf' * may_hide}, got {bad[0]}")
    elif isinstance(x, jax.Array):
        with unchecked():
            return with_nan(x, x == np.inf if may_hide else jnp.isinf(x))
    return x


def parse_score_mod(function: object, dtype: DTypeLike) -> Hoisted | None:
    if function is None:
        return None
    wanted = "a JAX function from the scalars (score, b, n, i, j) to a float"
    takes = [accumulator_dtype(jax.dtypes.canonicalize_dtype(dtype)), *[jnp.int32] * 4]
    return _checks.function("score_mod", function, wanted, takes, jnp.floating)


def parse_dropout(name: str, rate: Any, key: Any) -> Dropout | None:
    rate = _checks.static_float(name, rate)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, got {rate}")
    if key is None:
        if rate:
            raise ValueError(f"{name}={rate} needs a dropout_key")
        return None
    what = "one key from jax.random.key or jax.random.PRNGKey"
    key = _checks.array_of("dropout_key", key, what, jax.dtypes.prng_key, jnp.uint32)
    if key.shape not in ([(2,), (4,)] if key.dtype == jnp.uint32 else [()]):
        raise ValueError(f"dropout_key must be {what}, got {_checks.brief(key)}")
    return Dropout(rate, key) if rate else None
