"""Holds tangents and second derivatives to the accuracy guarantee.

The truth is JAX's derivative of the plain formula in float64, which shares no code with the back
ends. tests/suite compares it with differences of the NumPy reference.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import oracle, slow_back_end, varlen
from tests.support.derivatives import ways
from tests.support.derivatives.leeway import leeway
from tests.support.oracle import Inputs

TENSORS = "query", "key", "value"


class Sample(NamedTuple):
    """A call, and one derivative of it.

    Attributes:
      tangents: By name, for some of the inputs and of the terms' arrays.
      by: The arrays that the gradients are taken by. The other terms are constants.
      packing: For a call of `attention_varlen`, its options. `options` states them as a mask.
    """

    way: Callable
    inputs: Inputs
    options: dict
    tangents: dict
    by: tuple[str, ...]
    packing: dict | None = None

    @property
    def attend(self):
        return oracle.attend if self.packing is None else varlen.attend

    def operands(self):
        """What `way` takes after the function."""
        arrays = _arrays(self.inputs, self.options)
        return {name: arrays[name] for name in self.by}, tuple(self.inputs[3:]), self.tangents

    def constants(self):
        return {name: x for name, x in _terms(self.options).items() if name not in self.by}

    def with_padding(self, filler):
        """With `filler` in all idle tokens, and in their tangents."""
        options = self.options
        given = Inputs(*(self.tangents.get(x, y) for x, y in self.inputs._asdict().items()))
        filled = self.tangents | oracle.with_padding(given, filler, **options)._asdict()
        return self._replace(
            inputs=oracle.with_padding(self.inputs, filler, **options),
            tangents={name: filled[name] for name in self.tangents},
        )

    def with_means(self, **means):
        """Adds these to the tangents."""
        given = self.tangents
        moved = {x: (given[x] + means[x]).astype(given[x].dtype) for x in means if x in given}
        return self._replace(tangents=given | moved)


def _terms(options):
    return dict(*oracle.learned(options))


def _arrays(inputs, options):
    return inputs._asdict() | _terms(options)


def sample(way, inputs, options, along=None, by=None, seed=0):
    """With normal tangents for the names in `along`. By default, for all that the kernels take."""
    arrays = _arrays(inputs, options)
    if along is None:
        more = ways.COTANGENTS if way in ways.SECOND_ORDER else ("bias", "alibi_slopes")
        along = [name for name in (*TENSORS, "sinks", *more) if name in arrays]
    if by is None:
        by = *TENSORS, *(name for name in _terms(options) if name in along or way is ways.meanflow)
    normal = np.random.default_rng([seed, 1]).standard_normal

    def tangent(name):  # ALiBi multiplies its slopes' by distances.
        x = arrays[name]
        return np.asarray(normal(x.shape) / (64 if "slope" in name else 1)).astype(x.dtype)

    tangents, packing = {name: tangent(name) for name in along}, None
    if "cu_seqlens_q" in options:
        (_, T, N, _), S = inputs.query.shape, inputs.key.shape[1]
        options, packing = varlen.as_a_mask(dict(T=T, S=S, N=N), options), options
    return Sample(way, inputs, options, tangents, tuple(by), packing)


def function(attend, constants, **options):
    """Of a dict of arrays, from one like `oracle.attend`."""

    def of_arrays(arrays):
        terms = constants | {name: x for name, x in arrays.items() if name not in TENSORS}
        return tuple(attend(*(arrays[name] for name in TENSORS), terms, **options))

    return of_arrays


def as_given(sample, **more):
    """The call's options, and apart from them those that are traced, as in `oracle.run`."""
    options = sample.options if sample.packing is None else sample.packing
    options = {"forward_mode": sample.way in ways.IN_FORWARD_MODE} | options | more
    options |= {"mask": options["mask"].mask} if "mask" in options else {}
    traced = {
        name: x
        for name, x in options.items()
        if isinstance(x, np.ndarray) or name in ("mask", "segment_ids")
    }
    return options, traced


def program(sample, **more):
    """A jitted function that returns jflash's `Derivatives`, and its arguments."""
    options, traced = as_given(sample, **more)

    @jax.jit
    def everything(operands, constants, traced):
        return sample.way(function(sample.attend, constants, **(options | traced)), *operands)

    return everything, (sample.operands(), sample.constants(), traced)


def run(sample, **more):
    everything, arguments = program(sample, **more)
    return everything(*arguments)


@functools.partial(jax.jit, static_argnames=("way", "cap", "mod"))
def _of_the_formula(way, operands, constants, **options):
    found = way(function(oracle.plain_formula, constants, **options), *operands)
    return dict(zip(("out", "lse"), found.tangents, strict=True)) | (found.curvature or {})


def of_the_formula(sample, cast=lambda x: x):
    """The plain formula's tangents and curvature by name, on a CPU. No input may hold NaN."""
    way = sample.way if sample.way in ways.SECOND_ORDER else ways.jvp
    _, options = oracle.meaning(sample.inputs, **sample.options)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        given = jax.tree.map(cast, (sample.operands(), sample.constants()))
        found = _of_the_formula(way, *given, **options)
    return {name: np.asarray(x).astype(np.float64) for name, x in found.items()}


def truth(sample):
    """With every tangent given, and in one order, so that few programs serve all samples."""
    names = *sample.by, *(ways.COTANGENTS if sample.way in ways.SECOND_ORDER else ())
    way = ways.forward_over_reverse if sample.way in ways.SECOND_ORDER else ways.jvp
    tangents = _with_zeros(sample)
    sample = sample._replace(way=way, tangents={name: tangents[name] for name in names})
    with jax.enable_x64():
        return of_the_formula(sample, lambda x: np.asarray(x).astype(np.float64))


def _with_zeros(sample):
    return jax.tree.map(np.zeros_like, _arrays(sample.inputs, sample.options)) | sample.tangents


def _in_tf32(sample):
    def rounded(name, x):
        is_multiplied = name in (*TENSORS, "d_out")
        return np.asarray(jax.lax.reduce_precision(x, 8, 10)) if is_multiplied else x

    return sample._replace(
        inputs=Inputs(*map(rounded, Inputs._fields, sample.inputs)),
        tangents={name: rounded(name, x) for name, x in sample.tangents.items()},
    )


def assert_accurate(found, sample, precision=None, rounds_ds=False):
    """The guarantee for all of the `Derivatives`. The options are `oracle.assert_accurate`'s."""
    first_order = list(found.results)
    if found.gradients is not None:
        first_order += [found.gradients.get(name) for name in TENSORS]
        of_terms = {name: x for name, x in found.gradients.items() if name not in TENSORS}
        first_order += [of_terms] * bool(_terms(sample.options))
    how = {"precision": precision, "rounds_ds": rounds_ds}
    oracle.assert_accurate(first_order, sample.inputs, **how, **sample.options)

    sample = sample.with_padding(0)
    inputs, dtype = sample.inputs, sample.inputs.query.dtype
    options, plain_options = oracle.meaning(inputs, **sample.options)
    epsilon, exact = oracle.epsilon_of(dtype, precision), truth(sample)
    rows, keys = oracle.seen_tokens(inputs, plain_options["seen"])
    takes_part = {"out": rows, "query": rows, "key": keys, "value": keys}
    takes_part["lse"] = np.asarray(found.results[1]) > -np.inf  # This has been checked.
    alike = _arrays(inputs, sample.options) | {"out": inputs.d_out, "lse": inputs.d_lse}
    results = dict(zip(("out", "lse"), found.tangents, strict=True)) | (found.curvature or {})
    assert results.keys() == exact.keys()

    @functools.cache
    def plain():
        return of_the_formula(_in_tf32(sample) if precision == "default" else sample)

    @functools.cache
    def allowed():
        errors = oracle.allowed_errors(dtype, epsilon, rounds_ds)
        return leeway(inputs, _with_zeros(sample), options, plain_options, **errors)

    for name, got in results.items():
        what = f"the tangent of {name}" if name in ("out", "lse") else f"the curvature by {name}"
        assert (got.shape, got.dtype) == (alike[name].shape, alike[name].dtype), what
        own, got, want = jnp.finfo(got.dtype), np.asarray(got).astype(np.float64), exact[name]
        part = takes_part.get(name, np.ones(want.shape, bool))
        np.testing.assert_array_equal(got[~part], 0, err_msg=what)
        errors, size = np.abs(got[part] - want[part]), np.abs(want[part]).max(initial=0)
        # The bound has three parts. The later two are costly, and most results need neither.
        bound = max(epsilon, float(own.eps)) * size + float(own.smallest_subnormal)
        if not errors.max(initial=0) <= bound:
            bound += 2 * np.abs(plain()[name][part] - want[part]).max(initial=0)
        if not errors.max(initial=0) <= bound:
            excess = (errors - allowed()[name][part]).max()
            assert excess <= bound, f"{what}, whose largest true value is {size}"


def check(sample, implementation, **how):
    """Runs jflash with NaN in all idle tokens and their tangents, and holds it to the contract."""
    check_each({"the inputs": sample}, implementation, **how)


def check_each(
    samples, implementation, *, stays_on_xla=False, rounds_ds=False, within=nullcontext, **more
):
    """For named samples that differ only in their arrays. It names all that fail.

    `stays_on_xla` says that no kernel takes this derivative. jflash runs `within()`, with the
    further options in `more`.
    """
    compiled, failures = None, []
    for name, sample in samples.items():
        sample = sample.with_padding(np.nan)
        function, arguments = program(sample, implementation=implementation, **more)
        with slow_back_end.expected(stays_on_xla and not compiled, implementation), within():
            compiled = compiled or function
            found = jax.block_until_ready(compiled(*arguments))
        try:
            assert_accurate(found, sample, more.get("precision"), rounds_ds)
        except AssertionError as error:
            failures.append(f"On {name}: {error}")
    if failures:
        raise AssertionError("\n".join(failures))
